description: Healthy all-reduce at line rate, with standing queues and heavy marking.
extends: healthy
presets: [leaf-spine, three-tier, multi-plane, flat-planar, dual-plane, flattened-butterfly, super-spine, scale-up]
transport: {congestion_control: none}
switch: {kmin_bytes: 5000, kmax_bytes: 200000, pmax: 1}
traffic:
  - {kind: inference}
