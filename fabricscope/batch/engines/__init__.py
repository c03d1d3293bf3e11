"""Where `analyze` does its work: in this process, or on a Ray cluster."""
