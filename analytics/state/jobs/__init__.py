"""Each job's steps, collectives and compute, against its own baseline."""
