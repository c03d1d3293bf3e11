"""CPU time and memory of one N+1 check, in a process of its own as the service runs it.

    python -m benchmarks.headroom [--gpus N...] [--tiles PORTS...]

Each store has three polls: of one connected fabric with some links down, or of tiles, which are as many islands.
"""

import argparse
import sys
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from benchmarks.connected_load import ConnectedLoad
from benchmarks.processes import run
from benchmarks.rig import scratch
from benchmarks.tiles import Tiles
from fabricscope.analytics.capacity.outlook import Answer, Outlook, Request
from fabricscope.analytics.capacity.process import CHECK, ENVIRONMENT
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.recorder import Recorder

_POLLS = 3


def measure(load: ConnectedLoad | Tiles, store: Path) -> str:
    with closing(Recorder(Config(), Store.create(store))) as recorder:
        for batch in chain([load.static], islice(load, _POLLS)):
            recorder.take(batch)
            recorder.write()
        recorder.writer.wait()
    request = store.with_suffix(".json")
    request.write_text(Request(settings=CapacitySettings(), before=Outlook(), news=[]).model_dump_json())
    variables = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    done = run(store.name, [["env", *variables, *CHECK, store, request]], store.parent, 900)
    answer = Answer.model_validate_json(done.logs[0].read_text())
    if answer.problems or not answer.outlook.n1_worst_failure:
        sys.exit(f"WRONG: the check had no answer: {answer.problems}")
    return f"{load}\n  {done.usage.cpu_s:.1f} CPU-seconds, {done.usage.peak_bytes / 1e9:.2f} GB; {answer.outlook}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="*", default=[2048, 32_768, 131_072], help="default: %(default)s")
    parser.add_argument("--tiles", type=int, nargs="*", default=[1_048_576], help="default: %(default)s")
    options = parser.parse_args()
    loads = chain((ConnectedLoad(gpus, 12) for gpus in options.gpus), (Tiles(ports, 12) for ports in options.tiles))
    with scratch(None) as folder:
        measure(ConnectedLoad(1, 12), folder / "compiling")
        for number, load in enumerate(loads):
            print(measure(load, folder / f"store{number}"), flush=True)


if __name__ == "__main__":
    main()
