description: A leaf's hosts send more than all of its uplinks carry.
extends: healthy
presets: [leaf-spine, three-tier, fractal]
topology: {oversubscription: 2}
routing: {balance: spray}
stripe: 4
per_preset:
  leaf-spine: {routing: {balance: spray}}
  three-tier: {stripe: 3}
faults:
  - {kind: overload, start: 14s, end: 30s, spread: 4s}
