"""How fast logs are read, in MB for each second of CPU, and in how much memory. The logs are made up.

`python -m benchmarks.logs [--megabytes 1000] [KIND...]`
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fabricscope.cli.allocators import keep_freed_memory

keep_freed_memory()  # as the commands do, before Polars is imported

from fabricscope.ingest.readers import open_inputs  # noqa: E402

RANKS = 512
_LINES_A_WRITE = 20_000


def _stamp(number: int) -> str:
    second = number // 100
    return f"2026-03-10 {second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}"


def training(number: int) -> str:
    """Every hundredth line is a step; the others are the program's own."""
    if number % 100:
        return f"[rank{number % RANKS}]:{_stamp(number)} INFO loader.py:88 shard {number} holds 4096 samples, 12.5 MB\n"
    return (
        f" [{_stamp(number)}] iteration {number // 100:8}/ 9000000 | consumed samples: {number:12} | "
        "elapsed time per iteration (ms): 1021.7 | learning rate: 3.0E-05 | lm loss: 2.114214E+00 |\n"
    )


def calls(number: int) -> str:
    """NCCL_DEBUG_SUBSYS=COLL: every line matches a pattern."""
    rank = number % RANKS
    return (
        f"gpu{rank // 8}:{4000 + rank}:{4000 + rank} [{rank % 8}] NCCL INFO AllReduce: opCount {number // RANKS:x} "
        f"sendbuff 0x7f41a000000 recvbuff 0x7f41b000000 count 768 datatype 7 op 0 root 0 comm 0x55d1c0{rank:05x} "
        f"[nranks={RANKS}] stream 0x55d1bf000010\n"
    )


def journal(number: int) -> str:
    """One line in a thousand is the kernel's about a link."""
    start = f"{_stamp(number).replace(' ', 'T')}+0000 gpu{number % 64}"
    if number % 1000:
        return f"{start} systemd[1]: Started session-{number}.scope - Session {number} of User ops.\n"
    return f"{start} kernel: mlx5_core 0000:5e:00.0 eth2: Link {'up' if number % 2000 else 'down'}\n"


KINDS: dict[str, Callable[[int], str]] = {"training": training, "calls": calls, "journal": journal}


def measure(kind: str, megabytes: int, folder: Path) -> None:
    path, count = folder / "job.log", 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(map(KINDS[kind], range(count, count + _LINES_A_WRITE)))
            count += _LINES_A_WRITE
    began = time.process_time()
    events = sum(batch["events"].height for batch in open_inputs([path]).batches())
    rate = path.stat().st_size / 10**6 / (time.process_time() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{kind:9} {count:11,} lines {events:8,} events {rate:5.0f} MB/s {peak:5.0f} MB of memory at most so far")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (small := Path(folder) / "small.log").write_text(training(0))
        open_inputs([small])  # imports what the first reading needs
        for kind in options.kinds or KINDS:
            measure(kind, options.megabytes, Path(folder))


if __name__ == "__main__":
    main()
