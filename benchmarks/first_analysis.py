"""The time of the first `analyze` of the example after installing: python -m benchmarks.first_analysis

Each run installs the project afresh with pip, beside this environment's libraries, and with no cache of its own.
"""

import os
import resource
import site
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import machine
from benchmarks.rig import against, conclude

REPOSITORY = Path(__file__).resolve().parent.parent
TARGET_S, RUNS = 3, 3


def cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def first_run(folder: Path) -> tuple[float, float, str]:
    """Seconds, CPU-seconds, and what it printed."""
    install = "-m pip install --quiet --no-deps --no-build-isolation --target".split()  # noqa: SIM905
    subprocess.run([sys.executable, *install, folder / "installed", REPOSITORY], check=True)
    # Without `site`, so that no editable installation can stand in for it.
    command = [sys.executable, "-S", "-m", "fabricscope", "analyze", REPOSITORY / "examples/pause-storm"]
    path = os.pathsep.join([str(folder / "installed"), *site.getsitepackages()])
    started, used = time.perf_counter(), cpu_s()
    printed = subprocess.check_output(
        [*command, "--store", "store"], cwd=folder, env={"PYTHONPATH": path, "HOME": str(folder)}, text=True
    )
    return time.perf_counter() - started, cpu_s() - used, printed


def main() -> None:
    print(machine())
    problems = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder:
            seconds, cpu, printed = first_run(Path(folder))
        print(f"{against('seconds', seconds, TARGET_S, '.2f', most=True)}; {cpu:.2f} CPU-seconds")
        problems += [] if "pause_storm at host6:p1" in printed else [printed]
    conclude(problems, "each run names the storm")


if __name__ == "__main__":
    main()
