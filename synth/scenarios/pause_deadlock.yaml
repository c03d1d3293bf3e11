description: A brief routing loop leaves four switches pausing each other for good.
extends: healthy
presets: [leaf-spine, three-tier, fractal, multi-plane, flat-planar, dual-plane, flattened-butterfly, super-spine]
faults:
  - {kind: pause_deadlock, start: 14s, end: 30s, spread: 4s}
