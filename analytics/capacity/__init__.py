"""Failure-state load: what each link carries after failures, which failure hurts most, and how much room is left."""
