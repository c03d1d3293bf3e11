import polars as pl
import pytest

from fabricscope.analytics.sql.window import Window, extent
from fabricscope.analytics.tails import refresh_tails
from fabricscope.analytics.views import fabric_map, incidents, jobs, pipeline, signals
from fabricscope.analytics.views.jobs import Collective
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.signals import SIGNALS, Place
from fabricscope.ingest.store import Store
from fabricscope.model.topology import Topology
from fabricscope.model.units import MS, SECOND
from tests.sql.stores import ODD, append, at, collective_rows, queue_row, storm

ALL_REDUCE = Collective("train", "dp", "all_reduce", 10**9)


def whole(store):
    return Period(store, extent(store))


def values(rows, line=None):
    return dict(rows.filter(pl.col("line") == line if line else True).select("ts_ns", "value").rows())


def test_a_period_reads_only_its_files_whatever_the_path_and_sees_late_rows(tmp_path):
    store = Store.create(tmp_path / "it's queue=9")
    append(store, "queues", [queue_row(1, "leaf0", "p1")])
    (old,) = (store.path / "queues").glob("*.parquet")
    append(store, "queues", [queue_row(second, "leaf0", "p1") for second in (49, 50)])
    old.write_bytes(b"unreadable")
    query, window = "SELECT ts_ns, queue FROM queues ORDER BY 1", Window(at(50), at(60))
    assert Period(store, window).query(query).rows() == [(at(50), 3)]
    append(store, "queues", [queue_row(55, "leaf0", "p1")])
    assert Period(store, window).query(query).height == 2


def test_a_column_that_old_files_lack_is_unknown(empty):
    append(empty, "queues", [queue_row(1, "leaf0", "p1")])
    (file,) = (empty.path / "queues").glob("*.parquet")
    pl.read_parquet(file).drop("gbps").write_parquet(file)
    assert whole(empty).query("SELECT device, gbps FROM queues").rows() == [("leaf0", None)]


def test_the_worst_queue_over_time(known):
    pause = values(signals.over_time(whole(known), [SIGNALS["pause"]])[SIGNALS["pause"]])
    assert pause == {at(second): float(21 <= second <= 40) for second in range(1, 61)}


def test_frames_stand_in_for_pause_time_and_nothing_for_the_unmeasured(empty):
    append(empty, "queues", [{"ts_ns": at(1), "device": ODD, "port": "p1", "queue": 3, "pfc_rx_per_s": 5.0}])
    chosen = signals.best(whole(empty), "pause", "ecn")
    frames, ecn = signals.of_ends(whole(empty), chosen, {ODD: Place(ODD, "p1", 3)}).values()
    assert (chosen[0].label, values(frames, ODD), ecn.height) == ("Pause frames", {at(1): 5.0}, 0)


def test_heat_by_tier_and_by_port(known):
    period, paused = whole(known), SIGNALS["paused"]
    tiers = fabric_map.regroup(
        signals.heat(period, paused), paused, fabric_map.ordered_devices(period.topology), "role"
    )
    assert fabric_map.worst_of(tiers, paused).select("name", "value").rows() == [
        ("leaf", 1),
        ("spine", 0.8),
        ("host", 0),
    ]
    assert fabric_map.hottest(signals.heat(period, paused, Place("leaf1")), paused) == (["p2", "p1", "p3", "p4"], 4)


def test_15000_gpus_fold_to_a_readable_map_that_keeps_the_worst():
    links = [(f"host{n}", "p1", f"leaf{n // 60}", f"p{n % 60}") for n in range(15_360)]
    links += [(f"leaf{leaf}", f"u{spine}", f"spine{spine}", f"p{leaf}") for leaf in range(256) for spine in range(60)]
    topology = Topology.build(pl.DataFrame(links, ["a_device", "a_port", "b_device", "b_port"], orient="row"))
    hot = pl.DataFrame({"device": ["host9000", "host9001"], "value": [0.9, 0.1]})
    folded = fabric_map.fold_map(topology, fabric_map.ordered_devices(topology), hot, apart=["host77"])
    assert folded.nodes.height <= 3 * fabric_map.NODES_A_TIER + 1
    assert set(folded.node_of) == set(topology.names)
    assert folded.nodes["members"][folded.node_of["host77"]].to_list() == ["host77"]
    assert folded.nodes.drop_nulls("value").select("node", "value").rows() == [(folded.node_of["host9000"], 0.9)]


def test_the_pause_tree_runs_from_the_root(known, empty):
    tree = incidents.pause_tree(whole(known), storm())
    name = {node: device for device, node in tree.fabric.node_of.items()}
    assert (name[tree.root], name[tree.far_end]) == ("host3", "leaf1")
    assert [(name[a], name[b]) for a, b in tree.arrows] == [
        ("host3", "leaf1"),
        ("leaf1", "spine0"),
        ("spine0", "leaf0"),
    ]
    assert incidents.pause_tree(whole(empty), storm()) is None


def test_the_timeline_tells_the_root_from_its_victims(known):
    timeline = incidents.timeline(whole(known), storm())
    lines = (incidents.ROOT, incidents.FACING, incidents.VICTIMS, incidents.REST)
    pause, load = timeline.signals[SIGNALS["pause"]], timeline.signals[SIGNALS["load"]]
    assert [values(pause, line)[at(30)] for line in lines] == [1, 1, 0.8, 0]
    assert [values(load, line)[at(30)] for line in lines] == [0.3, 0, 0.15, 0.9]
    assert set(timeline.steps["value"]) == {230 * MS, 930 * MS}


def test_a_step_cut_by_the_range_is_not_a_fast_step(known):
    steps = jobs.step_times(Period(known, Window(at(2) + 50 * MS, at(9) + 50 * MS)), ["train"])
    assert steps["value"].to_list() == [230 * MS] * 6


def test_waiting_lateness_and_comparison(known):
    period = whole(known)
    assert jobs.waiting_and_transfer(period, ALL_REDUCE).row(0)[1:] == (100 * MS, 22.5 * MS)
    late = jobs.collective_heat(period, ALL_REDUCE, lateness=True).cells
    assert set(late.select("rank", "value").rows()) == {(0, 0), (1, 0), (2, 30 * MS), (3, 0)}
    periods = [Period(known, Window(at(0), at(20))), Period(known, Window(at(21), at(40)))]
    assert [row["p50_ns"] for row in jobs.compare(periods, ALL_REDUCE)] == [130 * MS, 830 * MS]
    for bins, usual in zip(jobs.distributions(periods, ALL_REDUCE), (130 * MS, 830 * MS), strict=True):
        assert bins.filter(pl.col("low_ns") <= usual, pl.col("high_ns") > usual)["share"].item() == 0.75


def test_sampled_steps_leave_no_blank_columns(empty):
    append(empty, "collectives", [row for step in (1, 2, 400, 9000) for row in collective_rows("train", step)])
    heat = jobs.compute_heat(whole(empty), "train", range(4))
    assert (set(heat.cells["step"]), heat.folded) == ({1, 2, 400, 9000}, False)


def test_a_long_range_keeps_the_worst_stored_window(empty):
    append(empty, "collectives", [row for step in range(3000) for row in collective_rows("train", step)])
    worked_out = jobs.tails_over_time(Period(empty, Window(at(0), at(60))))["ratio"].max()
    refresh_tails(empty, at(0), at(3000), 10 * SECOND)
    stored = jobs.tails_over_time(whole(empty))
    assert stored.height <= signals.POINTS
    assert stored["ratio"].max() == worked_out == pytest.approx(830 / 130)


def test_who_supplies_what(empty):
    append(empty, "links", [{"a_device": "leaf0", "a_port": "p1", "b_device": "spine0", "b_port": "p1"}])
    append(
        empty,
        "queues",
        [queue_row(second, name, "p1") for name, last in (("leaf0", 9), ("other", 30)) for second in range(last)],
    )
    devices = pipeline.coverage(whole(empty))
    assert devices.select("device", "state", "Buffer", "ECN").rows() == [
        ("leaf0", "silent", True, False),
        ("spine0", "never reported", False, False),
        ("other", "reporting", True, False),
    ]
    assert pipeline.reporting_reading(devices, pipeline.silences(whole(empty), devices)).status == "warning"


@pytest.mark.parametrize(
    ("start", "end", "silences"),
    [(0, 59, [(19, 40)]), (30, 59, [(19, 40)]), (0, 35, [(19, None)]), (25, 35, [(19, None)]), (41, 59, [])],
)
def test_a_silence_is_dated_by_its_samples_wherever_the_range_cuts_it(empty, start, end, silences):
    """Neither a device that starts late nor one that is polled slowly is silent."""
    heard = {"gappy": [*range(20), *range(40, 60)], "steady": range(60), "new": range(45, 60)}
    rows = [queue_row(second, name, "p1") for name, seconds in heard.items() for second in seconds]
    slow = [queue_row(second, "slow", "p1") | {"interval_ns": 10 * SECOND} for second in range(0, 60, 10)]
    append(empty, "queues", [*rows, *slow])
    period = Period(empty, Window(at(start), at(end)))
    found = pipeline.silences(period, pipeline.coverage(period))
    assert found.rows() == [("gappy", at(last), back and at(back)) for last, back in silences]


def test_rejects_that_differ_only_in_a_value_are_one_kind(empty):
    reasons = ["'x' is no number", "'y' is no number", "no device"]
    append(
        empty,
        "rejects",
        [{"received_ns": n, "source": "a", "position": str(n), "reason": one} for n, one in enumerate(reasons)],
    )
    assert pipeline.rejects(empty).select("count", "reason").rows() == [(2, "'y' is no number"), (1, "no device")]
