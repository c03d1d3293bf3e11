description: An idle fabric, with only heartbeats and now and then a small burst.
extends: healthy
jobs: []
traffic:
  - {kind: heartbeat}
  - {kind: incast, senders: 3, burst: 100us, every: 8s}
