description: A link garbles between one packet in 100,000 and one in 1,000.
extends: healthy
faults:
  - {kind: corruption, start: 14s, end: 30s, spread: 4s}
