"""The fabric simulator: topologies, workloads, faults and the telemetry that they produce."""
