description: A brief routing loop leaves four switches pausing each other for good.
extends: healthy
presets: [leaf-spine, three-tier, fractal, multi-plane, flat-planar, dual-plane, flattened-butterfly, super-spine]
faults:
  - {kind: pause_deadlock, start: 14s, end: 30s, spread: 4s}
# An eighth of one ring's window must be enough to fill the cycle.
per_preset:
  flat-planar: {switch: {buffer_bytes: 4000000}}
  multi-plane: {switch: {buffer_bytes: 12000000}}
