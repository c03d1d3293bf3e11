description: The counters of one switch are cleared, and later those of another.
extends: healthy
faults:
  - {kind: counter_reset, start: 14s, spread: 4s}
  - {kind: counter_reset, start: 26s, spread: 4s}
