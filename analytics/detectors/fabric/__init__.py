"""Detectors that judge ports, links, switches and probes."""
