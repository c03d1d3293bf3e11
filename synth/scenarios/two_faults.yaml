description: A slow receiver in one job, and a slow GPU in the other.
extends: healthy
faults:
  - {kind: slow_receiver, job: llm-pretrain, start: 14s, end: 30s, spread: 4s}
  - {kind: straggler, job: vision-finetune, start: 14s, end: 30s, spread: 4s}
