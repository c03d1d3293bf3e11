description: Two training jobs and nothing wrong. The other scenarios extend this one.
topology: leaf-spine
duration: 45s
# Each job's ring crosses the fabric several times, and a quarter of the hosts run no job.
placement: striped
jobs:
  - {name: llm-pretrain, share: 0.375, compute: 320ms, collectives: [{op: all_reduce, at_line_rate: 80ms}]}
  - {name: vision-finetune, share: 0.375, compute: 240ms, collectives: [{op: all_reduce, at_line_rate: 50ms}]}
probes: {pairs: 8}
engine: {tick: 2us}
# Plain hashing would collide by chance, and that is a fault. Blocking designs get the placement that they are built for.
per_preset:
  leaf-spine: {routing: {balance: pinned}}
  three-tier: {routing: {balance: spray}}
  fractal: {placement: packed}
  flattened-butterfly: {placement: packed}
  super-spine: {placement: packed}
