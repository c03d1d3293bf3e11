description: A switch dies and stops reporting.
extends: healthy
faults:
  - {kind: switch_down, start: 14s, end: 30s, spread: 4s}
