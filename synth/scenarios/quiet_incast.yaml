description: An incast of a few milliseconds, every few seconds.
extends: healthy
traffic:
  - {kind: incast}
