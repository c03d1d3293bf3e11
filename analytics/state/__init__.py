"""What detectors see: the present and the recent past of ports, probes and jobs, on the topology."""
