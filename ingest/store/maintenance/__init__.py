"""Compaction, roll-ups and retention."""
