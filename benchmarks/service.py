"""Rows a second from filled topics on real Kafka: the floor, the service and Quix Streams, on the same messages.

    python -m benchmarks.service [--ports N] [--polls N] [--workers N] [--quix PYTHON]

Only rows of `queues` are counted. The floor and the service handle the other tables as well.
"""

import time
from itertools import chain
from pathlib import Path
from sys import executable

from benchmarks.processes import Progress, Running, Usage, launched, run
from benchmarks.rig import Ledger, Rig, against, arguments, commits, conclude, rig, store_problems
from benchmarks.tiles import LABEL, TIMED, Tiles
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Topics
from fabricscope.model.tables import QUEUES

TARGET_ROWS_A_SECOND, TARGET_OF_QUIX, TARGET_OF_FLOOR = 420_000, 10, 0.45
HEADINGS = "                queue rows  seconds       rows/s       steady   CPU s     a CPU s  peak GB"


def report(name: str, usage: Usage, progress: Progress) -> tuple[float, float | None]:
    (whole, steady), rows = usage.rates(progress), sum(rows for _, rows in progress)
    print(
        f"{name:<14}{rows:>12,}{usage.ended - usage.started:>9.1f}{whole:>13,.0f}"
        f"{f'{steady:,.0f}' if steady else 'too short':>13}{usage.cpu_s:>8.1f}{rows / usage.cpu_s:>12,.0f}"
        f"{usage.peak_bytes / 1e9:>9.2f}",
        flush=True,
    )
    return whole, steady


def quix(bench: Rig, python: Path, processes: int, limit_s: float) -> Running:
    """The clock stops at the last message, or at the limit."""
    job = [python, Path(__file__).with_name("quix_job.py"), bench.broker.address, Topics().of(QUEUES)]
    commands = [[*job, bench.folder / f"quix-{number}"] for number in range(processes)]
    deadline = time.monotonic() + limit_s
    with launched("quix", commands, bench.folder) as running:
        running.wait(limit_s + 1, until=lambda: time.monotonic() > deadline)
    running.usage.ended = max((at for at, _ in running.progress()), default=running.usage.ended)
    return running


def quix_problems(running: Running, tiles: Tiles) -> list[str]:
    """Alarms come only from tiles with a fault, and from the storm's own link if the job got that far."""
    lines = [line.split() for log in running.logs for line in log.read_text().splitlines()]
    alarms = {words[1].rpartition(":")[0] for words in lines if words[:1] == ["alarm"]}
    faulty = tuple(f"{fault.device.partition('-')[0]}-" for fault in tiles.truth)
    problems = [f"Quix Streams raised an alarm for {port}" for port in alarms if not port.startswith(faulty)]
    rows = sum(rows for _, rows in running.progress())
    if rows >= tiles.ports * (tiles.polls - 1):
        held = {f"{one.peer_device}:{one.peer_port}" for one in tiles.truth if one.kind == "pause_storm"}
        problems += [f"Quix Streams raised no alarm for {port}" for port in held - alarms]
    return problems if rows else ["Quix Streams read nothing"]


def sizes(bench: Rig, store: Store, sent: Ledger) -> None:
    print(f"\n{'Bytes a row':<14}{'Kafka':>8}{'store':>8}")
    for name in (table.name for table in TIMED):
        kafka, stored = bench.topic_bytes(Topics().of(name)), store.tables[name].files()["size_bytes"].sum()
        print(f"{name:<14}{kafka / sent.rows[name]:>8.1f}{stored / sent.rows[name]:>8.1f}")


def main() -> None:
    parser = arguments(__doc__, ports=1_048_576, polls=18, roles=True)
    parser.add_argument("--quix", type=Path, help="the Python of an environment with quix-requirements.txt")
    parser.add_argument("--quix-seconds", type=float, default=40, help="after which Quix Streams is stopped")
    parser.add_argument("--quix-processes", type=int, default=2, help="each uses one core; default: %(default)s")
    options = parser.parse_args()
    tiles = Tiles(options.ports, options.polls)
    with rig(options.keep) as bench:
        sent, store = bench.fill(chain([tiles.static], tiles)), bench.folder / "store"
        print(f"{tiles}\n{sent}\n")
        print(HEADINGS)
        command = [executable, "-m", "benchmarks.floor", bench.broker.address, bench.folder / "floor"]
        floor = run("floor", [command], bench.folder, options.limit)
        rivals = {"the floor": (report("floor", floor.usage, floor.progress()), TARGET_OF_FLOOR)}
        commands = bench.service(store, options.workers, apart=options.correlator_apart)
        service = run("service", commands, bench.folder, options.limit)
        rates = report(f"service x{len(commands)}", service.usage, commits(store, QUEUES.name))
        problems = store_problems(store, sent, tiles)
        if sum(rows for _, rows in floor.progress()) != sent.rows[QUEUES.name]:
            problems.append("the floor did not write every row once")
        if options.quix:
            job = quix(bench, options.quix, options.quix_processes, options.quix_seconds)
            rivals["Quix Streams"] = report(f"Quix x{len(job.logs)}", job.usage, job.progress()), TARGET_OF_QUIX
            problems += quix_problems(job, tiles)
        else:
            print("Quix Streams was not run: give --quix")
        sizes(bench, Store.open(store), sent)
    for index, when in enumerate(("With start-up", "In steady state")):
        if rate := rates[index]:
            print(f"\n{when}, on {LABEL}\n  {against('rows/s', rate, TARGET_ROWS_A_SECOND, ',.0f')}")
            for name, (theirs, target) in rivals.items():
                if theirs[index]:
                    print(f"  {against(f'times {name}', rate / theirs[index], target, '.2f')}")
    conclude(problems, f"every row is stored once, and the incidents are the {len(tiles.truth)} faults")


if __name__ == "__main__":
    main()
