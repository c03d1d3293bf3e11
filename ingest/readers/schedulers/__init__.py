"""What Slurm and Kubernetes know of jobs and nodes, as rows of `jobs`, `placement` and `devices`."""
