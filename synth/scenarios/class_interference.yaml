description: A storage rebuild shares a port and a buffer with a job.
extends: healthy
classes:
  training: {queue: 3, pool: shared}
  storage: {queue: 4, pool: shared}
faults:
  - {kind: class_interference, start: 14s, end: 30s, spread: 4s}
