"""What the simulated hosts send: jobs, their collectives and other traffic."""
