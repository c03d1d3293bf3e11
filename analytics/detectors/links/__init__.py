"""Detectors of links that are up and yet sick."""
