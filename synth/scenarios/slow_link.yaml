description: A link falls below its load; half of the time its ports do not say so.
extends: healthy
faults:
  - {kind: slow_link, start: 14s, end: 30s, spread: 4s}
