"""Writers for tests to run as processes: python -m tests.ingest.writers STORE DEVICE ROUNDS [late]"""

import sys

import polars as pl

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import FencedError, WriterState
from fabricscope.ingest.store.late_rows import merge_late_rows
from fabricscope.model.tables import LINKS, QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND

EPOCH = 1_767_225_600 * SECOND
FENCED = 3


def samples(device, *seconds):
    """One queue that sends 8 Gb/s."""
    rows = pl.DataFrame({"ts_ns": [EPOCH + second * SECOND for second in seconds]})
    return rows.with_columns(device=pl.lit(device), port=pl.lit("p1"), queue=3, tx_bytes=pl.col("ts_ns") - EPOCH)


def merge(folder, rows, marks):
    merge_late_rows(folder, QUEUES, QUEUES.complete(rows), Topology.build(LINKS.empty()), 5 * SECOND, marks)


def write(location, device, rounds, late):
    """Appends the even seconds. With `late`, each odd one follows, which changes the row stored after it."""
    folder = Store.create(location).tables[QUEUES.name]
    claims = folder.claim([f"claim-{device}"])
    for number in range(rounds):
        folder.append(samples(device, 2 * number), WriterState(claims, {f"rounds-{device}": number + 1}))
        if late and number:
            merge(folder, samples(device, 2 * number - 1), WriterState(claims))


if __name__ == "__main__":
    try:
        write(sys.argv[1], sys.argv[2], int(sys.argv[3]), "late" in sys.argv[4:])
    except FencedError:
        sys.exit(FENCED)
