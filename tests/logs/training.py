"""A small training job for torchrun, in which one rank can be made to fail: `training.py FAULT RANK FOLDER`.

It runs under PyTorch's own Python, not under the project's.
"""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, FAULTY_STEP = 8, 5


def dump(path):
    """Two threads may do so at once."""
    draft = path.with_name(f".{path.name}-{threading.get_ident()}")
    draft.write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    draft.replace(path)


def dump_on_sigterm(path):
    """In a thread, since the main one may be inside a collective."""
    signal.sigwait({signal.SIGTERM})
    dump(path)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)


def train(fault):
    for step in range(STEPS):
        now = fault if step == FAULTY_STEP else None
        if now == "stall":
            time.sleep(120)
        elif now == "raise":
            raise ValueError("bad sample in s3://bucket?token=hunter2")
        elif now == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones({"smaller": 512, "larger": 8192}.get(now, 4096)))
        print(f"step {step} done", flush=True)


if __name__ == "__main__":
    fault, culprit, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    path = folder / f"trace_rank_{os.environ['RANK']}"
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=dump_on_sigterm, args=(path,), daemon=True).start()
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    dist.barrier()
    dist.set_timeout(timedelta(seconds=6))
    try:
        train(fault if dist.get_rank() == culprit else None)
    finally:
        dump(path)
    dist.destroy_process_group()
