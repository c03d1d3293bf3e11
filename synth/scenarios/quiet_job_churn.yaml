description: One job ends and another starts.
extends: healthy
jobs:
  - {name: llm-pretrain, share: 0.375, compute: 320ms, collectives: [{at_line_rate: 80ms}], end: 28s}
  - {name: vision-finetune, share: 0.375, compute: 240ms, collectives: [{at_line_rate: 50ms}], start: 16s}
