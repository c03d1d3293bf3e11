description: The demo's cluster of 128 GPUs. Healthy, then a NIC pause storm and its recovery, and later a failed link.
topology: {preset: leaf-spine, hosts: 128, rails: 8, hosts_per_leaf: 4, spines: 4}
presets: [leaf-spine]
duration: 120s
routing: {balance: spray}
cluster: {step: 500ms, jitter: 0.002, largest_job: 0.5, fault_rate: 0}
probes: {pairs: 8}
faults:
  - {kind: pause_storm, start: 12s, end: 26s}
  - {kind: link_down, start: 75s, end: 100s}
engine: {tick: 2us}
