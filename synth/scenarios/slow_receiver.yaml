description: A NIC drains at a fraction of its link's speed.
extends: healthy
faults:
  - {kind: slow_receiver, start: 14s, end: 30s, spread: 4s}
