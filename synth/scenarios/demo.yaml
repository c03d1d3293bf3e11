description: Healthy, then a NIC pause storm and its recovery, and later a failed link.
extends: healthy
presets: [leaf-spine]
duration: 120s
faults:
  - {kind: pause_storm, job: llm-pretrain, start: 12s, end: 26s}
  - {kind: link_down, start: 75s, end: 100s}
per_preset:
  leaf-spine: {routing: {balance: spray}}
