import time

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.event_time.times import StrayFilter, Watermark
from fabricscope.ingest.store import Store
from fabricscope.model.tables import QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import DAY, SECOND
from tests.analytics.made_up import EPOCH, links, queues

GB = 10**9
TOPOLOGY = Topology.build(links())


def rows(seconds, **columns):
    frame = pl.DataFrame({"ts_ns": [EPOCH + int(second * SECOND) for second in seconds], **columns})
    return QUEUES.complete(frame.with_columns(device=pl.lit("leaf0"), port=pl.lit("p1"), queue=3))


def rates(frame):
    return TableStream(QUEUES, TOPOLOGY, None).take(frame)


@pytest.mark.parametrize(
    ("seconds", "sent", "gbps"),
    [
        ([0, 1, 3], [5 * GB, 6 * GB, 7 * GB], [None, 8, 4]),
        ([0, 1, 2, 3], [5 * GB, 6 * GB, GB, 2 * GB], [None, 8, None, 8]),
        ([0, 1, 1, 2], [0, GB, GB, 2 * GB], [None, 8, 8]),
        ([2, 0, 1], [2 * GB, 0, GB], [None, 8, 8]),
        ([0, 1, 2], [0, None, 2 * GB], [None, None, 8]),
        ([0, 1, 2], [0, 900 * GB, 901 * GB], [None, None, 8]),
        ([0, 1], [2**62, 2**62 + GB], [None, 8]),
        ([0, 1], [155305486863080, 155305486863070], [None, 0]),
    ],
    ids=["measured time", "reset", "duplicate", "out of order", "absent", "leap", "beyond floats", "rounding"],
)
def test_counters_to_rates(seconds, sent, gbps):
    assert rates(rows(seconds, tx_bytes=sent))["gbps"].to_list() == gbps


def test_each_counter_keeps_its_own_cadence_and_absent_stays_unknown():
    found = rates(rows([0, 1, 2], tx_bytes=[0, None, 5 * GB], pfc_rx_pause_ns=[0, SECOND // 2, SECOND // 2]))
    assert found.select("utilization", "paused_fraction", "drops").rows()[1:] == [(None, 0.5, None), (0.2, 0, None)]


SAMPLES = rows(range(6), tx_bytes=[n * GB for n in (0, 1, 3, 0, 2, 5)], pfc_rx_pause_ns=[n * 10**8 for n in range(6)])
PIECES = [
    SAMPLES[n].with_columns(pl.lit(None, pl.Int64).alias(c)) for n in range(6) for c in ("tx_bytes", "pfc_rx_pause_ns")
]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(order=st.permutations([*range(12), 3, 8]), restart=st.integers(1, 4))
def test_the_store_is_the_same_however_the_pieces_arrive(tmp_path_factory, order, restart):
    store = Store.create(tmp_path_factory.mktemp("store"))
    for number in range(5):
        if number in (0, restart):
            stream = TableStream(QUEUES, TOPOLOGY, store)
        stream.take(pl.concat(PIECES[piece] for piece in order[3 * number : 3 * number + 3]))
        stream.detach().write()
    columns = [*QUEUES.schema, "gbps", "paused_fraction", "reset"]
    assert store.read("queues", columns=columns).sort("ts_ns").rows() == rates(SAMPLES).select(columns).rows()


def shifted(frame, ns):
    return frame.with_columns(pl.col("ts_ns") + ns)


def test_one_absurd_timestamp_is_rejected_once_the_source_carries_on():
    telemetry, strays = queues(samples=8), StrayFilter(QUEUES)
    first, second = telemetry[: telemetry.height // 2], telemetry[telemetry.height // 2 :]
    absurd = shifted(first[:1], 30 * DAY)
    assert [part.height for part in strays.split(pl.concat([absurd, first]))] == [first.height, 0]
    used, rejected = strays.split(second)
    assert used.equals(second)
    assert rejected.equals(absurd)


@pytest.mark.parametrize("ahead_ns", [DAY, time.time_ns() - EPOCH + DAY], ids=["in the past", "in the future"])
def test_a_device_whose_clock_stays_far_ahead_is_not_believed_in_a_backlog(ahead_ns):
    telemetry, strays, odd = queues(samples=8), StrayFilter(QUEUES), pl.col("device") == "host5"
    used, rejected = strays.split(telemetry.with_columns(pl.col("ts_ns") + pl.when(odd).then(ahead_ns).otherwise(0)))
    assert used.equals(telemetry.filter(~odd))
    assert rejected.height + strays.give_up().height == 8


def test_rows_after_an_outage_are_believed_once_others_follow():
    telemetry, strays = queues(samples=4), StrayFilter(QUEUES)
    later = shifted(telemetry, DAY)
    strays.split(telemetry)
    assert strays.split(later[:1])[0].is_empty()
    assert strays.split(later[1:])[0].equals(later)


def test_the_watermark_waits_for_a_partition_that_is_behind_but_not_for_a_silent_one():
    watermark, latest = Watermark(lateness_ns=10), {"ahead": 500, "behind": 100, "silent": -1}
    assert watermark.advance(latest, {"silent": 0}, 0) == -1
    assert watermark.advance(latest, {"silent": 10}, 10) == -1, "all are silent, which gets twice the time"
    assert watermark.advance(latest | {"ahead": 501}, {"silent": 11}, 11) == 89
    assert watermark.advance(latest, dict.fromkeys(latest, 31), 31) == 501


def test_silence_vouches_for_nothing_that_a_relay_has_yet_to_publish():
    watermark, latest = Watermark(lateness_ns=10), {"jobs": 500, "relayed": -1}
    for wall_ns, fed_ns, through_ns in ((0, 100, -1), (50, 100, 100), (51, 900, 100), (99, 900, 500)):
        assert watermark.advance(latest, dict.fromkeys(latest, wall_ns), wall_ns, fed_ns) == through_ns
