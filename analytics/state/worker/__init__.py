"""A worker's half of diagnosis: it follows every port, and tells the correlator only what is out of the ordinary."""
