description: A host loses its link to one plane; traffic to it detours over the cross-links.
extends: healthy
presets: [dual-plane]
topology: dual-plane
faults:
  - {kind: link_down, tier: host, start: 14s, end: 30s, spread: 4s}
