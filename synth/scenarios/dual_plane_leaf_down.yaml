description: A leaf of one plane dies; traffic to its hosts detours over the cross-links.
extends: healthy
presets: [dual-plane]
topology: dual-plane
faults:
  - {kind: switch_down, tier: leaf, start: 14s, end: 30s, spread: 4s}
