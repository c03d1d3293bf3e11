"""What the agent costs a DDP job in CPU time, its own threads included, as a share of a 100 ms step.

`PYTHON_WITH_TORCH -m benchmarks.agent [--buckets 8] [--steps 60]`

One rank on gloo. The steps are nearly all sleep, so that the agent's work is not lost in the model's.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import fabricscope.agent

STEP_S = 0.1
_STEPS_A_ROUND = 10


def training(buckets: int) -> Callable[[], None]:
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(buckets)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(32)

    def step() -> None:
        time.sleep(STEP_S)
        model(batch).sum().backward()
        optimizer.step()

    return step


def cpu_s(step: Callable[[], None], steps: int) -> float:
    """Of one step, in the median round."""
    rounds = []
    for _ in range(1 + steps // _STEPS_A_ROUND):
        before = time.process_time()
        for _ in range(_STEPS_A_ROUND):
            step()
        rounds.append((time.process_time() - before) / _STEPS_A_ROUND)
    return median(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buckets", type=int, default=8, help="collectives in a step")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    step = training(options.buckets)
    without = cpu_s(step, options.steps)
    with tempfile.TemporaryDirectory() as folder:
        fabricscope.agent.start(out=folder)
        added = cpu_s(step, options.steps) - without
        rows = sum(file.read_text().count("\n") for file in Path(folder).rglob("*.jsonl"))
        print(f"PyTorch {torch.__version__}, {options.buckets} collectives a step, {rows} rows written")
        print(f"CPU a step: {without * 1e3:.2f} ms, and {added * 1e3:.2f} ms more with the agent")
        print(f"{added / STEP_S:.2%} of a {STEP_S * 1e3:.0f} ms step; the target is under 1%")
        fabricscope.agent.stop()


if __name__ == "__main__":
    main()
