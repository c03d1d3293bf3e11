description: Flows come to hash onto one uplink while its siblings have room.
extends: healthy
presets: [leaf-spine]
faults:
  - {kind: ecmp_collision, start: 14s, end: 30s, spread: 4s}
