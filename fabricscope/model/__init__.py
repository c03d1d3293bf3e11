"""What every part shares, without I/O: tables, topology, routing, settings and errors."""
