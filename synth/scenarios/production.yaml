description: A day of a cluster of 1,024 GPUs on eight rails, with a scheduler, wear, and nodes that fail at a real rate.
topology: {preset: leaf-spine, hosts: 1024, rails: 8, hosts_per_leaf: 32, spines: 16}
presets: [leaf-spine]
duration: 24h
sample_interval: 10s
routing: {balance: spray}
cluster: {step: 10s}
wear:
  profile: everyday
  dead_hosts: 2
  dead_uplinks: 2
  flap_every: 20m
  stray_errors: 16
  stray_every: 10m
  steady_fec: 64
  old_xids: 4
  checkpoint_every: 100
  evaluate_every: 250
engine: {tick: 2us}
