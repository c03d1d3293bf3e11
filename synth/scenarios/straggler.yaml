description: One GPU computes 1.3 to 2.5 times as slowly as its peers.
extends: healthy
faults:
  - {kind: straggler, start: 14s, end: 30s, spread: 4s}
