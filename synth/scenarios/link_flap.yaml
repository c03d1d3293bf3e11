description: A link goes down and up every second or two.
extends: healthy
faults:
  - {kind: link_flap, start: 14s, end: 30s, spread: 4s}
