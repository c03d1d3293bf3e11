description: Several hosts keep sending to one host of a job.
extends: healthy
faults:
  - {kind: incast, start: 14s, end: 30s, spread: 4s}
