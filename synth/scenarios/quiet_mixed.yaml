description: Several collectives beside inference, replication and heartbeats, each in its own class.
extends: healthy
presets: [leaf-spine, three-tier, fractal, multi-plane, flat-planar, dual-plane, super-spine, scale-up]
classes:
  training: {queue: 3, weight: 6}
  storage: {queue: 4}
  inference: {queue: 1, lossless: false, weight: 2}
jobs:
  - name: llm-pretrain
    share: 0.375
    compute: 320ms
    collectives: [{op: reduce_scatter, at_line_rate: 60ms}, {op: all_gather, at_line_rate: 60ms}]
  - {name: vision-finetune, share: 0.375, compute: 240ms, collectives: [{algorithm: tree, at_line_rate: 50ms}]}
traffic:
  - {kind: inference}
  - {kind: replication}
  - {kind: heartbeat, traffic_class: inference}
per_preset:
  leaf-spine: {routing: {balance: spray}}
