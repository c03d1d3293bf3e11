from datetime import UTC, datetime

import polars as pl
import pytest

from fabricscope.ingest.validation.cells import Spelling
from fabricscope.ingest.validation.rows import conform, op_name, rejects_frame
from fabricscope.model.tables import COLLECTIVES, DEMAND, DEVICES, LINKS, PORTS, QUEUES, REJECTS
from tests.readers.harness import T0

GOOD = {
    QUEUES.name: {"ts_ns": T0, "device": "a", "port": "p", "queue": 3},
    PORTS.name: {"ts_ns": T0, "device": "a", "port": "p"},
    COLLECTIVES.name: {"job": "j", "op": "all_reduce", "seq": 0, "rank": 0, "start_ns": T0},
    DEMAND.name: {"src": "a", "dst": "b"},
    DEVICES.name: {"device": "a"},
    LINKS.name: {"a_device": "a", "a_port": "p", "b_device": "a", "b_port": "q"},
}


def with_column(table, name, values):
    return pl.DataFrame([GOOD[table.name]] * len(values)).with_columns(pl.Series(name, values))


@pytest.mark.parametrize(
    ("table", "name", "values", "reason"),
    [
        (QUEUES, "device", ["a", None], "device is empty"),
        (QUEUES, "device", ["a", ""], "device is empty"),
        (QUEUES, "device", ["a", "x" * 2000], "longer than"),
        (QUEUES, "queue", [3.0, 3.5], "not a whole number"),
        (QUEUES, "tx_bytes", [1, -1], "tx_bytes is negative"),
        (QUEUES, "tx_bytes", pl.Series([1, 2**63], dtype=pl.UInt64), "below 2^63"),
        (QUEUES, "tx_bytes", ["1", str(2**64)], "below 2^63"),
        (QUEUES, "tx_bytes", ["1", "1,23"], "not a whole number"),
        (QUEUES, "tx_bytes", [1.0, float("inf")], "not a whole number"),
        (QUEUES, "tx_bytes", [None, [1]], "tx_bytes is not"),
        (QUEUES, "ts_ns", [0, -1], "before 1970"),
        (QUEUES, "ts_ns", [T0, 2**62], "more than a year in the future"),
        (QUEUES, "ts_ns", ["2026-01-01", "2026-02-30"], "not a plausible time"),
        (QUEUES, "ts_ns", ["2026-01-01", "9999-01-01T00:00:00Z"], "not a plausible time"),
        (QUEUES, "ts_ns", [str(T0), "01/02/2026 10:00"], "not a plausible time"),
        (QUEUES, "ts_ns", [str(T0), "1.76723E+18"], "not a plausible time"),
        (QUEUES, "ts_ns", pl.Series([1, 2**62]).cast(pl.Datetime("ms")), "not a plausible time"),
        (QUEUES, "ts_ns", pl.Series([1, 2**31 - 1], dtype=pl.Int32).cast(pl.Date), "not a plausible time"),
        (COLLECTIVES, "host", pl.Series([None, 2**62]).cast(pl.Datetime("ms")), "host is not usable"),
        (PORTS, "up", ["UP", "maybe"], "true or false"),
        (COLLECTIVES, "duration_ns", [0, -5], "duration_ns is negative"),
        (COLLECTIVES, "duration_ns", [0, 2**63 - 1], "in the future"),
        (DEMAND, "gbps", [1.0, float("nan")], "not a finite number"),
        (DEVICES, "role", ["Leaf", "toaster"], "role is not one of"),
        (LINKS, "b_port", ["q", "p"], "linked to itself"),
        (LINKS, "speed_gbps", [1, 0], "speed_gbps is 0"),
    ],
)
def test_a_bad_row_is_rejected_and_the_rest_carries_on(table, name, values, reason):
    batch = conform(table, with_column(table, name, values), "file", positions=10)
    assert (batch[table.name].height, batch[table.name].schema) == (1, table.schema)
    assert batch["rejects"].schema == REJECTS.schema
    (reject,) = batch["rejects"].to_dicts()
    assert (reject["source"], reject["position"]) == ("file", "11")
    assert reason in reject["reason"]
    assert next(iter(GOOD[table.name])) in reject["payload"]


def test_integers_stay_exact_beside_other_spellings():
    spelled = [str(2**63 - 1), "9007199254740993.0", "1.55e+14", "1,234", "1 234 567", "N/A", None, " 7 "]
    batch = conform(QUEUES, with_column(QUEUES, "tx_bytes", spelled), "file")
    assert batch["queues"]["tx_bytes"].to_list() == [2**63 - 1, 2**53 + 1, 155 * 10**12, 1234, 1234567, None, None, 7]
    assert "rejects" not in batch


@pytest.mark.parametrize(
    "spelled",
    [
        [
            "2026-01-01T00:00:01.5Z",
            "2026-01-01 02:00:01.500+02:00",
            "20251231T230001,5-0100",
            "2026/01/01 0:00:01.5 UTC",
        ],
        ["1767225601.5", "1767225601500", "1,767,225,601,500,000", "1767225601500000000", "1.7672256015e9"],
        [1767225601500, 1767225601500000],
        [1767225601.5],
        [datetime(2026, 1, 1, 0, 0, 1, 500000, UTC)],
    ],
)
def test_one_instant_in_many_spellings(spelled):
    batch = conform(QUEUES, with_column(QUEUES, "ts_ns", spelled), "file", spelling=Spelling("date"))
    assert batch["queues"]["ts_ns"].to_list() == [T0 + 1_500_000_000] * len(spelled)


def test_absent_stays_unknown_and_duplicates_are_kept():
    rows = conform(QUEUES, pl.DataFrame([GOOD["queues"]] * 2), "file")["queues"]
    assert (rows.height, rows["tx_bytes"].null_count()) == (2, 2)
    assert conform(QUEUES, rows.drop("port"), "file")["rejects"]["reason"].to_list() == ["port is absent"] * 2


@pytest.mark.parametrize(
    ("spelled", "name"),
    [
        ("AllReduce", "all_reduce"),
        ("nccl:_all_gather_base", "all_gather"),
        ("_reduce_scatter_base", "reduce_scatter"),
        ("grads-reduce-scatter", "reduce_scatter"),
        ("All2All", "all_to_all"),
        ("nccl:recv 0<-8", "recv"),
        ("Reduce", "reduce"),
        ("Compute", "compute"),
        ("nccl:barrier", "barrier"),
    ],
)
def test_op_names(spelled, name):
    assert op_name(spelled) == name
    assert conform(COLLECTIVES, with_column(COLLECTIVES, "op", [spelled]), "file")["collectives"]["op"].item() == name


def test_payloads_are_bounded_text():
    payload = rejects_frame("topic[0]", 5, "why", b"\xff" * 5000)["payload"].item()
    assert (payload[:4], len(payload)) == ("\\xff", 1000)
