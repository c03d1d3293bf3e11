description: A link that carries traffic fails, and routing moves off it.
extends: healthy
faults:
  - {kind: link_down, start: 14s, end: 30s, spread: 4s}
