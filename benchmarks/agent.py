"""What the agent costs a DDP job in CPU time, its own threads included, as a share of a 100 ms step.

`PYTHON_WITH_TORCH -m benchmarks.agent [--buckets 8] [--steps 200]`

Two jobs of one rank on gloo run side by side, one of them with the agent. Their steps are nearly all sleep, so that the
agent's work is not lost in the model's.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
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


def cpu_s(buckets: int, steps: int, out: str | None) -> float:
    """Of one step, in the median round. With `out`, the agent runs."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if out:
        fabricscope.agent.start(out=out)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    step, rounds = training(buckets), []
    for _ in range(1 + steps // _STEPS_A_ROUND):
        before = time.process_time()
        for _ in range(_STEPS_A_ROUND):
            step()
        rounds.append((time.process_time() - before) / _STEPS_A_ROUND)
    fabricscope.agent.stop()
    dist.destroy_process_group()
    return median(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buckets", type=int, default=8, help="collectives in a step")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        without, watched = pool.map(partial(cpu_s, options.buckets, options.steps), (None, folder))
        rows = sum(file.read_text().count("\n") for file in Path(folder).rglob("*.jsonl"))
    print(f"PyTorch {torch.__version__}, {options.buckets} collectives a step, {rows:,} rows written")
    print(f"CPU a step: {without * 1e3:.2f} ms without the agent, {watched * 1e3:.2f} ms with it")
    print(f"It costs {(watched - without) / STEP_S:.2%} of a {STEP_S * 1e3:.0f} ms step; the target is under 1%")


if __name__ == "__main__":
    main()
