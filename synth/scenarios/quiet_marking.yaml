description: Healthy all-reduce at line rate, with standing queues and heavy marking.
extends: healthy
presets: [leaf-spine, three-tier, multi-plane, flat-planar, dual-plane, super-spine, scale-up]
transport: {congestion_control: none}
switch: {kmin_bytes: 5000, kmax_bytes: 200000, pmax: 1}
jobs:
  - {name: llm-pretrain, share: 0.75, compute: 320ms, efficiency: 1, collectives: [{at_line_rate: 80ms}]}
traffic:
  - {kind: data_loading}
