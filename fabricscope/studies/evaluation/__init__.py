"""Scores the detectors, and three common rules, against the ground truth of simulated faults."""
