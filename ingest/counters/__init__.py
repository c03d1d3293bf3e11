"""From cumulative counters to rates, series by series."""
