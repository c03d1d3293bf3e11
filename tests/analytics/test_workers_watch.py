"""What a worker tells the correlator, and that it is the same however rows are batched or shared out."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fabricscope.analytics.correlator import Correlator
from fabricscope.config import Config
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES
from fabricscope.model.schema import concat
from fabricscope.model.units import MS, SECOND
from fabricscope.recorder import Recorder
from tests.analytics.made_up import EPOCH, FULL, STOPPED, STORM, analysis, links, ports, queues, raised

SECONDS = (pl.col("ts_ns") - EPOCH) // SECOND


def worker():
    recorder = Recorder(Config(), None)
    recorder.take({"links": links()})
    return recorder


def sent(*batches):
    recorder = worker()
    return concat([recorder.take(batch).rows for batch in batches])


def diagnosed(*digests):
    correlator = Correlator(Config().diagnosis)
    correlator.describe({"links": links()})
    found = [one for digest in digests for one in correlator.feed(digest, -1)] + correlator.settle(last=True)
    return list({one.id: one for one in found}.values())


def names(rows):
    return sorted(set(rows.select(pl.format("{}:{}", "device", "port")).to_series()))


def test_a_calm_fabric_sends_one_summary_for_each_poll_of_a_device_and_no_port():
    rows = sent({"queues": queues(samples=10)})
    assert list(rows) == ["device_summaries"]
    assert rows["device_summaries"].height == 10 * 11
    leaf = rows["device_summaries"].filter(device="leaf0").row(-1, named=True)
    assert (leaf["upward_gbps"], leaf["upward_gbps_ports"], leaf["interval_ns"]) == (80, 2, SECOND)


def test_a_few_marks_send_their_port_and_a_full_queue_its_whole_switch_for_a_few_polls():
    fault = {"leaf0:p1": {"marks": 0.001}, "leaf2:p1": FULL}
    rows = sent({"queues": queues(fault, during=[10])})["port_samples"]
    assert names(rows) == ["leaf0:p1", "leaf2:p1", "leaf2:p2", "leaf2:p3", "leaf2:p4"]
    assert sorted(set(rows.select(SECONDS).to_series())) == [10, 11, 12, 13]
    assert rows.filter(SECONDS == 10, device="leaf2", port="p1")["gbps", "gbps_normal"].row(0) == (100, 40)


def test_a_link_that_is_down_is_restated_at_every_poll_and_one_that_is_up_only_once():
    rows = sent({"ports": ports(lambda sample, port: {"up": port != "leaf0:p3"}, samples=5)})["link_states"]
    assert dict(rows.group_by("up").len().iter_rows()) == {0: 5, 1: 23}


@pytest.mark.parametrize(
    ("lost", "expected"),
    [("leaf0:p3", [f"leaf0:p{number}" for number in range(1, 5)]), ("spine0:p1", ["spine0:p1"])],
)
@pytest.mark.parametrize("fault", [{"up": False, "link_transitions": 1}, {"rx_errors": 9}])
def test_a_bad_link_sends_its_switchs_other_ports_only_if_they_would_take_over(lost, expected, fault):
    whole = {"up": True, "link_transitions": 0, "rx_errors": 0}
    rows = sent({"ports": ports(lambda at, port: whole | (fault if at >= 5 and port == lost else {}), samples=10)})
    assert names(rows["port_samples"]) == expected


def test_a_slow_signal_that_came_before_the_fault_is_sent_with_it():
    rows, slow = queues(STORM, during=range(15, 20)), pl.col("tx_bytes", "tx_packets")
    rows = rows.with_columns(pl.when(SECONDS % 10 == 0).then(slow).name.keep())
    batches = [{"queues": rows.filter(SECONDS < 15)}, {"queues": rows.filter(SECONDS >= 15)}]
    first = (
        sent(*batches)["port_samples"].filter(pl.col("gbps").is_not_nan(), device="leaf0", port="p2").row(0, named=True)
    )
    assert (first["ts_ns"], first["sampled_ns"], first["gbps"]) == (EPOCH + 15 * SECOND, EPOCH + 10 * SECOND, 40)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sets(st.integers(1, 39), max_size=6))
def test_the_samples_that_are_sent_do_not_depend_on_the_batches(seed, cuts):
    rng, rows = np.random.default_rng(seed), queues(lambda sample: STORM if sample % 9 < 2 else {}, during=range(40))
    rows = rows.with_columns(pl.col("ts_ns") + rng.integers(0, 300, rows.height) * MS).filter(
        rng.random(rows.height) < 0.9
    )
    rows, bounds = rows.sort("ts_ns"), [-1, *sorted(cuts), 99]
    times = [EPOCH + bound * SECOND + 150 * MS for bound in bounds]
    parts = [
        {"queues": rows.filter(pl.col("ts_ns").is_between(*times[at : at + 2], "right"))} for at in range(len(cuts) + 1)
    ]
    assert_frame_equal(sent(*parts)["port_samples"], sent({"queues": rows})["port_samples"], check_row_order=False)


def test_a_storm_whose_tree_crosses_two_workers_is_the_incident_of_one():
    rows, mine = queues(STORM), pl.col("device").is_in(["leaf0", "spine1", "host2"])
    halves = [worker().take({"queues": rows.filter(half)}) for half in (mine, ~mine)]
    together = Digest(concat([half.rows for half in halves]), halves[0].signals)
    assert diagnosed(together) == diagnosed(worker().take({"queues": rows})) != []


def test_a_digest_that_comes_twice_counts_once():
    digest = worker().take(
        {"ports": ports(lambda sample, port: {"rx_errors": 15 * (sample > 5) * (port == "leaf0:p3")})}
    )
    assert diagnosed(Digest(concat([digest.rows, digest.rows]), digest.signals)) == []


def test_digests_of_the_first_release_give_the_same_incident():
    recorder = worker()
    recorder.describe()
    rows = DIGEST_TABLES["queues"].complete(recorder.streams["queues"].take(queues(STORM)))
    signals = worker().take({"queues": queues(STORM)}).signals
    (storm,) = diagnosed(Digest({"queues": rows.with_columns(pl.col(pl.Float32).fill_null(np.nan))}, signals))
    assert storm == analysis(queues=queues(STORM)).incidents[0]


@pytest.mark.parametrize("other", [{"leaf0:p2": STOPPED, "spine1:p1": STOPPED}, {"leaf0:p2": FULL}])
def test_each_lossless_priority_has_its_own_pause_tree(other):
    rows = [queues(fault, usual={"load": 0.1}) for fault in (STORM, other)]
    rows[1] = rows[1].with_columns(pl.col("queue") + 1, pl.col("depth_bytes", "peak_bytes") * 2)
    found = {str(one.root): one for one in analysis(queues=pl.concat(rows).sort("ts_ns")).incidents}
    assert sorted(f"{one.device}:{one.port}" for one in found["host0:p1"].victims) == sorted(STORM)
    if "spine1:p1" in other:
        assert [one.device for one in found["host1:p1"].victims] == ["leaf0", "spine1"]


def test_a_port_that_falls_silent_in_a_storm_has_not_recovered_though_its_switch_reports():
    silent = pl.format("{}:{}", "device", "port").is_in(["leaf0:p1", "host0:p1"]) & (SECONDS >= 18)
    found = analysis(queues=queues(STORM).filter(~silent)).incidents
    assert [one.state for one in found if one.kind == "pause_storm" and one.root.is_known] == ["open"]


def test_cells_that_are_empty_at_random_hide_no_storm_and_invent_nothing():
    rng, rows = np.random.default_rng(0), queues(STORM, during=range(20, 30))
    holes = [pl.when(pl.Series(rng.random(rows.height) > 0.1)).then(name).alias(name) for name in rows.columns[4:]]
    assert raised(queues=rows.with_columns(holes)) == [("pause_storm", "host0:p1")]
