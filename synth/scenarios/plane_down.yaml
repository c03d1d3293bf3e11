description: Every switch of one plane dies, and hosts steer off it.
extends: healthy
presets: [multi-plane, flat-planar, dual-plane, scale-up]
topology: multi-plane
faults:
  - {kind: plane_down, start: 14s, end: 30s, spread: 4s}
