description: A GPU overheats and slows its job, or fails with an Xid and hangs it.
extends: healthy
faults:
  - {kind: gpu_fault, start: 14s, end: 30s, spread: 4s}
