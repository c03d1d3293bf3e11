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


def require(*programs):
    """Skips without these programs. CI installs them all, so there a skip would hide a fault."""
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {' and '.join(missing)} on the PATH")


def samples(path):
    """Public sample data, which is other people's and so is kept beside the repository."""
    found = REPOSITORY.parent / "shared" / "data" / path
    if not found.exists():
        pytest.skip(f"needs the public samples in ../shared/data/{path}")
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
