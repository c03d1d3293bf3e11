"""What logs have said of each job, and whom that points to."""
