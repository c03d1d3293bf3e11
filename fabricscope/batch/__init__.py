"""What `analyze` does so that a store ends the same however its input was cut up, ordered or repeated."""
