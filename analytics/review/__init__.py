"""Looking back on a period: what was lost, to what, and which parts to repair."""
