"""A packet-level capture of a storm at host6, sent the way that a real collector would have sent it."""

import random
import shutil

import polars as pl
import pytest

from benchmarks.notifications import encode_notifications
from fabricscope.ingest.collectors.gnmic_events import SUBSCRIPTIONS, encode_events
from fabricscope.model.tables import PORTS, QUEUES
from tests.environment import samples
from tests.readers.diagnosis import diagnose, raised
from tests.readers.harness import T0, read, write

US = 1000


def cleared(rows):
    """Every counter of every device starts again from zero in the middle of the storm."""
    after, counters = pl.col("ts_ns") >= T0 + 6500 * US, pl.col(QUEUES.names("counter"))
    return rows.with_columns(
        pl.when(after).then(counters - counters.filter(after).first().over(QUEUES.series_keys)).otherwise(counters)
    )


def skewed(rows):
    """Clocks up to three sampling intervals apart."""
    rng = random.Random(0)
    offsets = {device: rng.randint(-150 * US, 150 * US) for device in sorted(set(rows["device"]))}
    return rows.with_columns(pl.col("ts_ns") + pl.col("device").replace_strict(offsets))


@pytest.mark.parametrize(
    ("change", "shuffle"),
    [(None, False), (cleared, False), (None, True), (skewed, False)],
    ids=["as it is", "cleared", "shuffled and repeated", "clocks apart"],
)
def test_the_root_is_the_same(tmp_path, change, shuffle):
    capture = samples("captures/pause_storm_dcqcn")
    rows = read(capture)["queues"]
    messages = [message for _, message in encode_events({"queues": change(rows) if change else rows})[0]]
    if shuffle:
        messages += messages[::3]
        random.Random(0).shuffle(messages)
    shutil.copy(capture / "links.csv", tmp_path)
    write(tmp_path, "gnmic.json", b"\n".join(messages))
    assert [(one.kind, one.root.device, one.root.port) for one in raised(diagnose(tmp_path))] == [
        ("pause_storm", "host6", "p1")
    ]


@pytest.mark.parametrize("leaf_per_event", [False, True])
def test_events_carry_every_column_or_hand_it_back(tmp_path, leaf_per_event):
    keys = {"ts_ns": T0, "device": "leaf0", "port": "1/1"}
    counters = {
        table.name: {name: 1000 * n for n, name in enumerate(table.names("counter"), 1)} for table in (QUEUES, PORTS)
    }
    batch = {
        "queues": QUEUES.complete(
            pl.DataFrame([keys | counters["queues"] | {"queue": 3, "depth_bytes": 0, "peak_bytes": 2**60 + 1}])
        ),
        "ports": PORTS.complete(pl.DataFrame([keys | counters["ports"] | {"up": False, "speed_gbps": 2.5}])),
    }
    messages, rest = encode_events(batch)
    if leaf_per_event:
        notifications = pl.concat(encode_notifications(each, batch[each.table]) for each in SUBSCRIPTIONS)
        messages = notifications.select("key", "message").rows()
    result = read(write(tmp_path, "gnmic.json", b"\n".join(message for _, message in messages)))
    assert result["queues"].equals(batch["queues"])
    assert PORTS.merge_duplicates(pl.concat([result["ports"], rest["ports"]])).equals(batch["ports"])
    assert (list(rest), result["ports"]["cnp_sent"].item()) == (["ports"], None)
