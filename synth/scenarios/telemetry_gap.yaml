description: A healthy switch stops reporting.
extends: healthy
faults:
  - {kind: telemetry_gap, start: 14s, end: 30s, spread: 4s}
