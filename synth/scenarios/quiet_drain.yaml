description: Routing is moved off a switch for planned work.
extends: healthy
presets: [leaf-spine, multi-plane, flat-planar]
faults:
  - {kind: drain, start: 14s, end: 30s, spread: 4s}
