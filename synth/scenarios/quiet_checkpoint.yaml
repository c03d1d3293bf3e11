description: A job's hosts save a checkpoint every twenty seconds.
extends: healthy
classes:
  training: {queue: 3, weight: 9}
  storage: {queue: 4}
traffic:
  - {kind: checkpoint, senders: 8, start: 14s}
