import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.store import Store
from fabricscope.model.tables import QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, links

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
