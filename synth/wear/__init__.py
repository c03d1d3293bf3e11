"""What is always a little wrong with a real cluster, and is not the scenario's fault."""
