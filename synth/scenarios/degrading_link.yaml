description: A link's bit errors rise a thousandfold or more, and FEC still corrects them all.
extends: healthy
faults:
  - {kind: degrading_link, start: 14s, end: 30s, spread: 4s}
