description: A NIC takes nothing in and pauses its switch without end.
extends: healthy
faults:
  - {kind: pause_storm, start: 14s, end: 30s, spread: 4s}
