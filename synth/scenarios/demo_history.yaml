description: Two unlucky days of the demo's cluster, with polls and steps so slow that they take seconds to diagnose.
extends: demo_cluster
duration: 48h
sample_interval: 10m
cluster: {step: 5m, job_length: 12h, fault_rate: 130, noticed_after: 90m, repair: 2h}
probes: {pairs: 0}
faults: []
wear: {stray_errors: 3, stray_every: 6h, steady_fec: 8, checkpoint_every: 40}
