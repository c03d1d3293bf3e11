"""Runs real PyTorch, whose Python has none of the project's dependencies."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import kafka

from fabricscope.ingest.kafka.broker.tether import tethered
from tests.environment import REPOSITORY, free_port, pytorch

_SETTINGS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(REPOSITORY)}


def torchrun(folder, program, ranks, **settings):
    variables = [f"{name}={value}" for name, value in (_SETTINGS | settings).items()]
    launcher = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [pytorch(), "-m", "torch.distributed.run", *launcher, *program]
    return tethered(["env", *variables, *map(str, command)], folder / "job.log")


def run_alone(folder, code, **settings):
    """One rank that starts the agent itself. Returns what it printed."""
    start = """
        import time, torch, torch.distributed as dist, fabricscope.agent as agent
        agent.start()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """
    (folder / "alone.py").write_text(textwrap.dedent(start) + textwrap.dedent(code))
    environment = os.environ | _SETTINGS | {name: str(value) for name, value in settings.items()}
    done = subprocess.run(
        [pytorch(), "alone.py"], cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def with_kafka_python(folder):
    """A PYTHONPATH that adds only that package, which is pure Python."""
    (folder / "packages").mkdir()
    (folder / "packages/kafka").symlink_to(Path(kafka.__file__).parent)
    return f"{REPOSITORY}:{folder / 'packages'}"


def rows_in(folder, op=None):
    lines = [line for file in sorted(folder.rglob("*.jsonl")) for line in file.read_text().split("\n")[:-1]]
    return [row for row in map(json.loads, lines) if op in (None, row.get("op"))]
