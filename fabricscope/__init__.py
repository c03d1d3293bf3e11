"""Names the port or rank behind pause storms and tail latency in GPU cluster fabrics."""
