"""Where the CPU of `analyze --engine ray` goes: the driver, each actor, and Ray's own processes.

    python -m benchmarks.on_ray [--gpus N] [--polls N] [--workers N...]

The input is a Parquet capture of one connected fabric, with generated counters. Each run stores it, and must report
what one process does. Times are with start-up.
"""

import argparse
import json
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.connected_load import ConnectedLoad
from benchmarks.processes import FABRICSCOPE, cpu_seconds, family, launched
from benchmarks.rig import Ledger, conclude, scratch, store_problems

_TITLES = {"ray::RayWorker": "workers", "ray::RayDiagnosis": "correlator"}


def capture(load: ConnectedLoad, folder: Path) -> Ledger:
    written = Ledger()
    folder.mkdir()
    for part, batch in enumerate(chain([load.static], load)):
        for name, rows in written.add(batch).items():
            rows.write_parquet(folder / f"{name}.{part}.parquet", row_group_size=250_000)
    return written


def analyse(source: Path, store: Path, flags: list[object], limit_s: float) -> tuple[Any, dict[str, list[float]]]:
    """The report, and the CPU-seconds of each process by its duty."""
    used, duties = dict[int, float](), dict[int, str]()

    def note() -> bool:
        for pid in family(running.pids[0]):
            used[pid] = max(used.get(pid, 0), cpu_seconds(pid))
            with suppress(OSError):
                title = Path(f"/proc/{pid}/cmdline").read_text()
                duties.update((pid, duty) for start, duty in _TITLES.items() if title.startswith(start))
        return False

    command = [*FABRICSCOPE, "analyze", source, "--store", store, "--format", "json", *flags]
    with launched(store.name, [command], store.parent) as running:
        duties[running.pids[0]] = "driver"
        running.wait(limit_s, until=note)
    seconds = defaultdict(list)
    for pid, spent in used.items():
        seconds[duties.get(pid, "Ray")].append(spent)
    log = running.logs[0].read_text()
    return json.JSONDecoder().raw_decode(log[log.index("{") :])[0], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=8192, help="default: %(default)s")
    parser.add_argument("--polls", type=int, default=120, help="default: %(default)s")
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2, 4], help="default: 1 2 4")
    parser.add_argument("--limit", type=float, default=900, help="seconds after which a run is given up")
    options = parser.parse_args()
    load = ConnectedLoad(options.gpus, options.polls)
    with scratch(None) as folder:
        written = capture(load, source := folder / "capture")
        expected, seconds = analyse(source, folder / "alone", [], options.limit)
        print(f"{load}\n{written}\n\nCPU-seconds\none process: {seconds['driver'][0]:.0f}", flush=True)
        problems = store_problems(folder / "alone", written, load)
        for count in options.workers:
            store = folder / f"ray{count}"
            report, seconds = analyse(source, store, ["--engine", "ray", "--workers", count], options.limit)
            total = sum(map(sum, seconds.values()))
            seconds["Ray"] = [sum(seconds["Ray"])]
            shares = {duty: ", ".join(f"{one:.0f} ({one / total:.0%})" for one in own) for duty, own in seconds.items()}
            print(f"--workers {count}: {total:.0f}; " + "; ".join(map(" ".join, shares.items())), flush=True)
            problems += store_problems(store, written, load)
            problems += [f"--workers {count}: other {key}" for key in expected if report[key] != expected[key]]
    conclude(problems, "every row is stored once, and each run reports the faults just as one process does")


if __name__ == "__main__":
    main()
