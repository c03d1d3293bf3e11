"""From other tools' named counters to rows of our tables."""
