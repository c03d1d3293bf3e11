"""Quix Streams on the `queues` topic: each queue's rates, and an alarm when it is paused for half of a window.

    python benchmarks/quix_job.py ADDRESS TOPIC STATE_FOLDER

It runs in an environment of its own (quix-requirements.txt), so it imports nothing of fabricscope. It has every help
that is to be had: Arrow batches instead of a message a row, only the columns that it needs, no repartition topic, no
changelog topic, and a window only for queues that are paused at all.
"""

import struct
import sys
import time
from datetime import timedelta
from typing import Any

import pyarrow as pa
from quixstreams import Application, State
from quixstreams.dataframe.windows import Sum
from quixstreams.models import Deserializer

WINDOW = timedelta(seconds=20)
PAUSED_ABOVE_NS = WINDOW.total_seconds() * 1e9 / 2
COUNTERS = ["ts_ns", "tx_bytes", "tx_packets", "ecn_marked_packets", "dropped_packets", "pfc_rx_pause_ns"]

Row = dict[str, Any]


class ArrowRows(Deserializer):
    split_values = True

    def __init__(self) -> None:
        super().__init__()
        self._previous = 0

    def __call__(self, value: bytes, ctx: object) -> list[Row]:
        # A message is asked for when the one before is done.
        print("progress", time.time(), self._previous, flush=True)
        stream = pa.decompress(value[9:], struct.unpack_from("<I", value, 5)[0], "zstd")
        rows = pa.ipc.open_stream(stream).read_all().select(["device", "port", "queue", *COUNTERS]).to_pydict()
        self._previous = len(rows["ts_ns"])
        return [
            {"series": f"{device}:{port}:{queue}", "counters": counters}
            for device, port, queue, *counters in zip(*rows.values(), strict=True)
        ]


def rates(row: Row, state: State) -> Row | None:
    now, before = row["counters"], state.get("counters")
    state.set("counters", now)
    if before is None:
        return None
    interval_ns, sent, packets, marked, dropped, paused_ns = (new - old for new, old in zip(now, before, strict=True))
    if interval_ns <= 0 or sent < 0:
        return None
    return {
        "gbps": 8 * sent / interval_ns,
        "ecn_fraction": marked / packets if packets else None,
        "drops": dropped,
        "paused_ns": paused_ns,
    }


def main(address: str, topic_name: str, state_folder: str) -> None:
    app = Application(
        broker_address=address,
        consumer_group="quix",
        auto_offset_reset="earliest",
        state_dir=state_folder,
        use_changelog_topics=False,
        loglevel="WARNING",
    )
    topic = app.topic(
        topic_name, value_deserializer=ArrowRows(), timestamp_extractor=lambda row, *_: row["counters"][0] // 1_000_000
    )
    # What `group_by` does on a topic of one partition. A series keeps to its partition here too.
    queues = app.dataframe(topic)._single_partition_groupby("series", "series")
    paused = queues.apply(rates, stateful=True).filter(lambda row: row is not None and row["paused_ns"] > 0)
    windows = paused.tumbling_window(WINDOW, grace_ms=1000).agg(paused_ns=Sum("paused_ns")).current()
    alarms = windows.filter(lambda window: window["paused_ns"] > PAUSED_ABOVE_NS)
    alarms.update(lambda window, key, *_: print("alarm", key, window["start"], flush=True), metadata=True)
    app.run(timeout=3)


if __name__ == "__main__":
    main(*sys.argv[1:])
