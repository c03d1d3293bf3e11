"""How much traffic there is, from a file, from jobs or from counters."""
