description: Two seconds of one switch's samples arrive late, and twice.
extends: healthy
faults:
  - {kind: late_batch, start: 14s, end: 16s, spread: 4s}
