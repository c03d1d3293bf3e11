"""Studies that need both the simulator and the analytics."""
