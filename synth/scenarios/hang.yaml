description: One rank never enters the collective.
extends: healthy
faults:
  - {kind: hang, start: 14s, end: 30s, spread: 4s}
