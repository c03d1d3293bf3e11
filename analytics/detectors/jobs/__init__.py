"""Detectors that judge a job's steps and collectives."""
