"""What tests need from outside the repository, and what happens without it."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
CLI = [sys.executable, "-m", "fabricscope"]


def _lacking(what):
    """CI provides everything, so there a skip would hide a fault."""
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"needs {what}")


def require(*programs):
    """Skips without these programs."""
    if missing := [program for program in programs if not shutil.which(program)]:
        _lacking(f"{' and '.join(missing)} on the PATH")


def pytorch():
    """A Python that has PyTorch's CPU build, which .ci/run installs. It does not have fabricscope."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    python = Path(os.environ.get("FABRICSCOPE_TORCH_PYTHON") or cache / "fabricscope/pytorch-2.14.1/bin/python")
    if not python.exists():
        _lacking(f"PyTorch in {python}, or FABRICSCOPE_TORCH_PYTHON")
    return python


def samples(path):
    """Public sample data, which is other people's and so is kept beside the repository."""
    return _beside(f"data/{path}")


def hardware_case(name):
    """Public measurements from real devices, kept there for the same reason."""
    return _beside(f"cases/hardware/{name}")


def _beside(path):
    found = REPOSITORY.parent / "shared" / path
    if not found.exists():
        _lacking(f"the public samples in ../shared/{path}")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def cli(*args, status=0, **options):
    """Runs the command as a user would, and checks its exit status and that it shows no traceback."""
    done = subprocess.run([*CLI, *map(str, args)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
