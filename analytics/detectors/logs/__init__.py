"""Detectors of what logs say about links, queues and jobs. Hangs are in `jobs`, and Xids in `gpus`."""
