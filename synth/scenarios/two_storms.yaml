description: Two NICs storm at once.
extends: healthy
faults:
  - {kind: pause_storm, job: llm-pretrain, start: 14s, end: 30s, spread: 4s}
  - {kind: pause_storm, job: vision-finetune, start: 14s, end: 30s, spread: 4s}
