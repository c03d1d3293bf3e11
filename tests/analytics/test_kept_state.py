"""What is kept from one snapshot to the next must give what working it all out afresh would."""

import gc

import numpy as np
import polars as pl
import pytest

from benchmarks.correlator import digested, links_of, polls
from fabricscope.analytics import correlator as correlation
from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.detectors.finding import MOST_HINTS, worth_following
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.jobs.arrivals import Arrivals, Timings
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.analytics.state.topology.layout import Layout
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.tables import COLLECTIVES, LINKS
from fabricscope.model.topology import Topology, numbered_names
from fabricscope.model.units import MINUTE, MS, SECOND
from fabricscope.recorder import Recorder
from tests.analytics.made_up import EPOCH, FULL, STORM, analysis, job, links, queues, raised
from tests.analytics.test_job_faults import hung_job, slow_rank


def test_a_new_topology_keeps_what_each_port_normally_does():
    rows, early = queues(STORM, during=range(20, 30)), pl.col("ts_ns") < EPOCH + 20 * SECOND
    # The first link comes late, so every port is numbered anew, and two that were loose are cabled.
    batches = [{"links": links()[1:]}, {"queues": rows.filter(early)}, {"links": links()[:1]}]
    (storm,) = analyze_batches([*batches, {"queues": rows.filter(~early)}], Config()).incidents
    assert (str(storm.root), len(storm.victims)) == ("host0:p1", 4)
    assert storm.evidence == analysis(queues=rows).incidents[0].evidence


@pytest.mark.parametrize("cabled", [True, False])
def test_the_order_of_rows_within_a_snapshot_changes_nothing(cabled):
    tables = {"queues": queues(STORM | {"leaf2:p1": FULL, "leaf2:p2": FULL}), "collectives": job(slow_rank)}
    turned = {name: rows.reverse() for name, rows in tables.items()}
    found = analysis(cabled=cabled, **tables).incidents
    assert len(found) > 1
    assert analysis(cabled=cabled, **turned).incidents == found


def test_a_large_pause_tree_follows_its_ports_from_poll_to_poll():
    cables, correlator, found = links_of(512), Correlator(DiagnosisSettings()), {}
    correlator.describe({"links": cables})
    held = pl.col("paused_fraction", "pausing_fraction")
    batches = (
        {"queues": one["queues"].with_columns(held * (0.93 + 0.004 * nth))}
        for nth, one in enumerate(polls(cables, 1, 16))
    )
    for second, digest in enumerate(digested(cables, batches)):
        found |= {one.id: one for one in correlator.feed(digest, EPOCH + second * SECOND)}
    found |= {one.id: one for one in correlator.settle(last=True)}
    (storm,) = [one for one in found.values() if one.kind == "pause_storm"]
    assert [(one.hops, one.paused_fraction) for one in storm.victims] == [(1, 0.99)] + [(2, 0.99)] * 256


def test_only_hints_are_left_out_and_of_those_the_lightest():
    weights = np.arange(2.0 * MOST_HINTS)
    followed = worth_following(weights, hints=weights != 1)
    assert np.flatnonzero(followed).tolist() == [1, *range(MOST_HINTS, 2 * MOST_HINTS)]


def test_marks_on_a_port_that_is_all_but_idle_are_no_slow_link():
    def incidents(load):
        return raised(queues=queues({"leaf0:p1": {"load": load / 2, "marks": 0.3}}, usual={"load": load}))

    assert (incidents(0.0002), incidents(0.4)) == ([], [("slow_link", "leaf0:p1")])


def test_the_usual_speed_is_that_of_the_links_that_do_the_same_job():
    rows = [("host", f"h{n}", "leaf", f"d{n}", speed) for n, speed in enumerate((100, 25, 100, None))]
    rows += [("leaf", f"u{n}", f"spine{n}", "p", speed) for n, speed in enumerate((400, 200))]
    cables = pl.DataFrame(rows, [*LINKS.keys[:4], "speed_gbps"], orient="row")
    usual = Layout(Topology.build(cables)).usual_speed_gbps(np.arange(0, 14, 2))
    np.testing.assert_equal(usual, [100] * 4 + [400] * 2 + [np.nan])


def test_rows_of_a_job_that_come_twice_count_once():
    rows = job(slow_rank).filter(pl.col("op") != "compute")
    assert analysis(collectives=pl.concat([rows, rows])).incidents == analysis(collectives=rows).incidents


@pytest.mark.parametrize("late", [False, True])
def test_a_rank_that_has_left_is_not_waiting_though_it_entered_with_another_size(late):
    left = job(steps=20).with_columns(bytes=pl.when(op="all_reduce").then(1024).cast(pl.Int64))
    entered = COLLECTIVES.complete(left.filter(op="all_reduce").drop("duration_ns", "bytes"))
    batches = [{"collectives": rows} for rows in ((left, entered) if late else (pl.concat([entered, left]),))]
    assert analyze_batches([*batches, {"queues": queues()}], Config()).incidents == []


def test_a_new_attempt_ends_a_hang():
    again = job(steps=20).with_columns(pl.col("start_ns") + 25 * SECOND, attempt=pl.lit(1, pl.Int64))
    found = analysis(collectives=pl.concat([hung_job(), again]), queues=queues()).incidents
    assert [(one.kind, one.state) for one in found] == [("hang", "resolved")]


def test_a_communicator_that_no_longer_runs_is_let_go_of():
    jobs, rows = Jobs(), job(steps=1).with_columns(event_ns=pl.lit(0))
    for turn in range(8):
        now_ns = EPOCH + turn * 25 * MINUTE
        named = pl.when(pl.col("op") != "compute").then(pl.lit(f"dp{turn}"))
        jobs.add(Timings.of(rows.with_columns(communicator=named, event_ns=pl.lit(now_ns))))
        jobs.update(now_ns)
    kept = jobs.by_name["train"].instances
    assert list(kept.streams) == list(kept.members) == ["dp5", "dp6", "dp7"]


def test_more_snapshots_a_second_open_and_end_nothing_sooner_than_its_samples_allow():
    def incidents(**diagnosis):
        found = analysis({"diagnosis": diagnosis}, queues=rows, collectives=job(slow_rank)).incidents
        return sorted((one.kind, str(one.root), one.state, round(one.detected_ns / SECOND - 0.3)) for one in found)

    rows = queues(STORM | {"leaf2:p1": FULL | {"drops": 5}})
    each_second = incidents()
    sooner = incidents(evaluate_every="250ms")
    assert len(sooner) > 2
    assert [one[:3] for one in sooner] == [one[:3] for one in each_second]
    assert all(abs(one[3] - other[3]) <= 1 for one, other in zip(sooner, each_second, strict=True))


@pytest.mark.parametrize(("every_s", "most", "tick_ms"), [(2, 5, 1000), (2, 4, 500), (1, 1, 1000)])
def test_a_large_fabric_that_is_polled_slowly_is_evaluated_more_often(monkeypatch, every_s, most, tick_ms):
    monkeypatch.setattr(correlation, "_POLLS_A_TICK", most)
    correlator = Correlator(DiagnosisSettings())
    correlator.feed(Recorder(Config(), None).take({"queues": queues(samples=3, every=every_s * SECOND)}), -1)
    assert correlator.tick_ns == tick_ms * MS


@pytest.mark.parametrize("groups", [1, 2])
def test_the_first_ranks_to_finish_a_step_are_not_its_normal(groups):
    rows = job(lambda step, rank: 100 * (1 + rank % 8), steps=2, ranks=8 * groups).with_columns(
        communicator=pl.when(op="all_reduce").then(pl.format("dp{}", pl.col("rank") // 8)), event_ns=EPOCH
    )
    jobs, normals = Jobs(), []
    for finished in (3, 5, 8):
        jobs.add(Timings.of(rows.filter((pl.col("seq") == 0) | (pl.col("rank") % 8 < finished))))
        jobs.update(EPOCH)
        compute = jobs.by_name["train"].compute
        normals.append(compute.normal_ns(compute.steps[1])[0])
    np.testing.assert_equal(normals, [np.nan, 400 * MS, 400 * MS])


@pytest.mark.parametrize("first_rank", [0, 2**40])
def test_arrivals_are_in_order_of_rank_and_the_last_of_a_repeat_stands(first_rank):
    rows = job(steps=2, ranks=3).with_columns(pl.col("rank") + first_rank, event_ns=EPOCH)
    arrivals = Arrivals([Timings.of(pl.concat([rows.with_columns(duration_ns=pl.lit(1, pl.Int64)), rows.reverse()]))])
    assert (arrivals.rank - first_rank).tolist() == [0, 1, 2] * 4
    assert arrivals.duration_ns.min() == 100 * MS


def test_names_are_numbered_as_they_appear_row_by_row():
    names, places = numbered_names(pl.Series(["b", "c", "b"]), pl.Series(["a", "b", "d"]))
    assert (names.to_list(), places.tolist()) == (["b", "a", "c", "d"], [0, 1, 2, 0, 0, 3])


def test_snapshots_are_freed_without_the_garbage_collector():
    """The service runs that seldom, and each snapshot has arrays as long as the fabric."""
    gc.collect()
    gc.disable()
    try:
        assert len(raised(queues=queues(STORM | {"leaf2:p1": FULL}), collectives=job(slow_rank))) > 1
        assert not [one for one in gc.get_objects() if type(one) is Fabric]
    finally:
        gc.enable()
