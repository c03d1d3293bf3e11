"""An ordinary DDP script that knows nothing of the agent: `ddp.py FOLDER`. Files in the folder make rank 2 misbehave.

It runs under PyTorch's own Python, not under the project's.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_S = 0.2

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.002)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    done, is_culprit = torch.zeros(1), dist.get_rank() == 2
    while not done:
        loss = model(torch.randn(8, 32)).square().mean()
        time.sleep(STEP_S * (2 if is_culprit and (folder / "slow").exists() else 1))
        while is_culprit and (folder / "stuck").exists():
            time.sleep(0.05)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(done.fill_((folder / "done").exists()))
    dist.destroy_process_group()
