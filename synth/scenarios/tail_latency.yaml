description: A quarter of one job's collectives stall inside hosts, where no switch sees it.
extends: healthy
duration: 60s
faults:
  - {kind: tail_latency, start: 14s, end: 46s, spread: 4s}
