"""One file a detector: its settings, the signals it needs, and a pure function from a snapshot to findings."""
