description: The hosts' bonds come to favour one plane.
extends: healthy
presets: [dual-plane, flat-planar, scale-up]
topology: dual-plane
faults:
  - {kind: plane_imbalance, start: 14s, end: 30s, spread: 4s}
