description: A port with too little headroom drops whenever a brief incast makes it pause.
extends: healthy
presets: [leaf-spine, three-tier, dual-plane, super-spine]
transport: {congestion_control: none}
traffic:
  - {kind: incast, burst: 500us, every: 400ms}
faults:
  - {kind: lossless_drop, start: 14s, end: 30s, spread: 4s}
