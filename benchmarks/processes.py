"""Runs the programs under test as subprocesses, and measures all of them by one rule."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import Popen

import numpy as np

from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.model.topology import Floats

FABRICSCOPE = (sys.executable, "-m", "fabricscope")
_SAMPLE_S = 0.1
_WARM_SHARE = 0.2

Progress = Sequence[tuple[float, int]]
"""Wall-clock times, each with the rows finished since the one before."""


@dataclass
class Usage:
    started: float = field(default_factory=time.time)
    ended: float = 0
    cpu_s: float = 0
    resident: list[tuple[float, int]] = field(default_factory=list)
    """Wall-clock times, each with the bytes then resident in all the processes."""
    peak_bytes: int = 0
    """The most that the high-water marks of the processes alive at one time added up to."""

    def memory(self) -> str:
        fifths = np.array_split([resident for _, resident in self.resident], 5)
        most = ", ".join(f"{part.max() / 1e9:.2f}" for part in fifths)
        return f"peak {self.peak_bytes / 1e9:.2f} GB; the most in each fifth of the run: {most}"

    def rates(self, progress: Progress) -> tuple[float, float | None]:
        """Rows a second from launch to the end; and from when a fifth was done, if that was well before the end."""
        total, done = sum(rows for _, rows in progress), 0
        for at, rows in sorted(progress):
            if (done := done + rows) >= _WARM_SHARE * total:
                steady = (total - done) / (self.ended - at) if done <= 0.6 * total else None
                return total / (self.ended - self.started), steady
        return 0, None


class Running:
    def __init__(self, children: list[Popen[bytes]], logs: list[Path], usage: Usage) -> None:
        self._children, self.logs, self.usage = children, logs, usage
        self.peaks, self.offspring_peak = [0] * len(children), 0
        """The most bytes resident in each program, and in any one process that a program started."""
        self._cpu = [(0.0, [0.0] * len(children))]

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    def sample(self) -> bool:
        """Notes the memory in use. Returns whether any process still runs, and exits if one has failed."""
        statuses = {pid: _memory(pid) for child in self._children if child.poll() is None for pid in family(child.pid)}
        self.usage.peak_bytes = max(self.usage.peak_bytes, sum(peak for _, peak in statuses.values()))
        self.usage.resident.append((time.time(), sum(resident for resident, _ in statuses.values())))
        programs = self.pids
        self.peaks = [max(peak, statuses.get(pid, (0, 0))[1]) for peak, pid in zip(self.peaks, programs, strict=True)]
        self.offspring_peak = max([self.offspring_peak, *(statuses[pid][1] for pid in statuses.keys() - programs)])
        self._cpu.append((time.time(), list(map(max, self._cpu[-1][1], map(cpu_seconds, programs)))))
        for child, log in zip(self._children, self.logs, strict=True):
            if child.returncode:
                sys.exit(f"{log.stem} ended with status {child.returncode}:\n{log.read_text()[-3000:]}")
        return bool(statuses)

    def wait(self, limit_s: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + limit_s
        while self.sample() and not until():
            if time.monotonic() > deadline:
                sys.exit(f"{self.logs[0].stem} did not finish in {limit_s:g} s:\n{self.logs[0].read_text()[-3000:]}")
            time.sleep(_SAMPLE_S)

    def cpu_between(self, first_s: float, last_s: float) -> Floats:
        """Each program's own CPU-seconds between two wall-clock times, as sampled."""
        times, used = (np.array(column) for column in zip(*self._cpu, strict=True))
        return used[times <= last_s][-1] - used[times <= first_s][-1]

    def kill(self) -> None:
        """With no chance to finish anything."""
        for child in self._children:
            child.kill()

    def progress(self) -> Progress:
        """From the lines `progress TIME ROWS` of programs that have no store to show it."""
        lines = [line.split() for log in self.logs for line in log.read_text().splitlines()]
        return [(float(words[1]), int(words[2])) for words in lines if words[:1] == ["progress"]]


@contextmanager
def launched(name: str, commands: Sequence[Sequence[object]], folder: Path) -> Iterator[Running]:
    """The processes are stopped on leaving, and die with this one. `usage` is whole after that."""
    logs = [folder / f"{name}-{number}.log" for number in range(len(commands))]
    usage, before_s = Usage(), _children_cpu_s()
    with ExitStack() as stack:
        children = [
            stack.enter_context(tethered(list(map(str, command)), log))
            for command, log in zip(commands, logs, strict=True)
        ]
        yield Running(children, logs, usage)
        usage.ended = time.time()
    usage.cpu_s = _children_cpu_s() - before_s


def run(name: str, commands: Sequence[Sequence[object]], folder: Path, limit_s: float) -> Running:
    with launched(name, commands, folder) as running:
        running.wait(limit_s)
    return running


def machine() -> str:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    model = models[0].partition(": ")[2] if models else "unknown processor"
    return f"{len(os.sched_getaffinity(0))} cores ({model}), load {os.getloadavg()[0]:.1f} at the start"


def cpu_seconds(pid: int) -> float:
    """Without its children's. 0 if it has just ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _children_cpu_s() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def family(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):
        for children in list(Path(f"/proc/{pid}/task").glob("*/children")):
            for child in children.read_text().split():
                yield from family(int(child))


def _memory(pid: int) -> tuple[int, int]:
    """Resident now, and at most. Not `ru_maxrss`, which starts from the size of the parent."""
    try:
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return int(fields["VmRSS"].split()[0]) * 1024, int(fields["VmHWM"].split()[0]) * 1024
    except (OSError, KeyError):  # it has just ended
        return 0, 0
