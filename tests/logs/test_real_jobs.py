"""Four ranks of real PyTorch, with gloo on the CPU. Rank 2 is made to fail."""

import os
import subprocess
from pathlib import Path

import pytest

import fabricscope
from tests.environment import free_port, pytorch

pytestmark = pytest.mark.slow


def train(folder, fault):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    program = [f"--master-port={free_port()}", Path(__file__).with_name("training.py"), fault, "2", folder]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000", "PYTHONPATH": ""}
    with (folder / "train.log").open("w") as log:
        return subprocess.run(
            [pytorch(), *launcher, *program],
            stdout=log,
            stderr=log,
            env=os.environ | settings,
            timeout=300,
            check=False,
        ).returncode


def blamed(*paths):
    (incident,) = fabricscope.analyze(paths).incidents
    assert (incident.kind, incident.severity) == ("hang", "page")
    assert "hunter2" not in incident.model_dump_json()
    return incident.root.ranks, incident.layer


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        ("stall", "compute"),
        ("raise", "application"),
        ("kill", "host"),
        ("smaller", "application"),
        ("larger", "application"),
    ],
)
def test_the_rank_that_was_made_to_fail_is_named(tmp_path, fault, layer):
    assert train(tmp_path, fault) != 0
    assert blamed(tmp_path) == ((2,), layer)
    ranks, told = blamed(tmp_path / "train.log")
    # By its log alone, gloo names both ends of the transfer whose size was wrong.
    assert (2 in ranks, told) == (True, layer)
    assert len(ranks) <= (1 if fault in ("raise", "kill") else 2)
    if fault in ("stall", "raise"):
        assert blamed(*tmp_path.glob("trace_rank_*"))[0] == (2,)


def test_a_healthy_run_is_quiet(tmp_path):
    assert train(tmp_path, "none") == 0
    assert len(list(tmp_path.glob("trace_rank_*"))) == 4
    assert fabricscope.analyze(tmp_path).incidents == []
    assert fabricscope.analyze(tmp_path / "train.log").incidents == []
