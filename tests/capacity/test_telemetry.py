"""Demand from a store, and the watch that the service keeps on it."""

import itertools
import math
import os
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import polars as pl
import pytest

from benchmarks.prediction import CASES, compare
from fabricscope.analytics.capacity.check import affordable_window
from fabricscope.analytics.capacity.link_changes import WHOLE
from fabricscope.analytics.capacity.outlook import Answer
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.watch import CapacityWatch
from fabricscope.analytics.capacity.workload.burstiness import TUNING_STATE, Tuning, measure_burstiness
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import STORED
from fabricscope.model.errors import InputError
from fabricscope.model.units import MS, SECOND
from tests.capacity.fabrics import clos, outlook_of, study_of

EPOCH = 1_767_225_600 * SECOND
CABLES = clos(4, 4, 4)
ONE_DOWN = pl.DataFrame([("leaf0", "p5", 0.0)], WHOLE.schema, orient="row")


def ring(order, gbps):
    return [(f"host{a}", f"host{b}", gbps) for a, b in zip(order, [*order[1:], order[0]], strict=True)]


def record(
    path, demand, duty=(0.25,) * 20, ranks=range(16), op="all_reduce", down=(), start=0, cables=CABLES, **columns
):
    """A sample a second of `demand`, which runs for that share of each. `op` times a step a second."""
    store, study = Store.create(path), study_of(cables, demand)
    load = study.after(down)
    store.upsert("links", study.topology.links)
    seconds = pl.DataFrame({"duty": duty}).with_columns(ts_ns=EPOCH + (start + pl.int_range(1, len(duty) + 1)) * SECOND)
    ports = study.topology.ports.with_columns(gbps=pl.Series(load.port_gbps, nan_to_null=True))
    rows = seconds.join(ports, how="cross").with_columns(
        up=pl.col("gbps").is_not_null(), gbps=pl.col("gbps") * pl.col("duty"), interval_ns=SECOND, queue=3
    )
    rows = rows.with_columns(tx_gbps="gbps").with_columns(**columns)
    for name in ("ports", "queues"):
        store.tables[name].append(STORED[name].complete(rows))
    placed = pl.DataFrame({"job": "train", "rank": range(len(ranks)), "host": [f"host{n}" for n in ranks]})
    store.upsert("placement", placed)
    if op:
        steps = seconds.join(placed, how="cross").with_columns(
            op=pl.lit(op), seq="ts_ns", duration_ns=pl.col("duty") * SECOND + 10 * MS * pl.col("rank")
        )
        steps = steps.with_columns(start_ns=pl.col("ts_ns") - pl.col("duration_ns").cast(pl.Int64))
        store.tables["collectives"].append(STORED["collectives"].complete(steps))
    return store


def assert_predicts(store, demand, failure, within=0.02):
    estimated, true = (study.after([failure]) for study in (Study.from_store(store), study_of(CABLES, demand)))
    assert np.nan_to_num(estimated.port_utilization) == pytest.approx(np.nan_to_num(true.port_utilization), abs=within)
    return estimated


def test_demand_is_that_of_the_communication_phase_and_not_the_average(tmp_path):
    order = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]
    load = assert_predicts(record(tmp_path, ring(order, 360), ranks=order), ring(order, 360), "leaf0:p5", 1e-6)
    assert (load.earlier.fabric_utilization, load.fabric_utilization) == pytest.approx((0.9, 1.2))
    assert load.jobs.rows() == [("train", pytest.approx(1.2), 0, pytest.approx(1 + 0.25 * 0.2))]


def test_traffic_that_is_no_ring_of_the_ranks_is_fitted_to_the_uplink_counters(tmp_path):
    """Most traffic stays in its rack, so spreading it over the job would put four times too much on the uplinks."""
    demand = [(f"host{a}", f"host{b}", 100 if a // 4 == b // 4 else 5) for a, b in itertools.permutations(range(16), 2)]
    ranks = np.random.default_rng(0).permutation(16)
    assert_predicts(record(tmp_path, demand, ranks=ranks), demand, "spine0", 0.01)


def test_switches_that_report_only_their_own_queues_are_enough(tmp_path):
    demand, at_switch = ring(range(16), 300), ~pl.col("device").str.starts_with("host")
    store = record(tmp_path, demand, tx_gbps=None, gbps=pl.when(at_switch).then("gbps"))
    assert_predicts(store, demand, "spine0")


def test_a_stall_in_the_window_does_not_pass_for_lower_demand(tmp_path):
    demand = ring(range(16), 360)
    store = record(tmp_path, demand)
    stalled = pl.DataFrame({"rank": range(16)}).with_columns(
        job=pl.lit("train"), op=pl.lit("all_reduce"), seq=0, start_ns=EPOCH + 20 * SECOND, duration_ns=20 * SECOND
    )
    store.tables["collectives"].append(STORED["collectives"].complete(stalled))
    record(tmp_path, demand, duty=(0.25 / 20,) * 20, op=None, start=20)
    assert Study.from_store(store).now.max_utilization == pytest.approx(0.9, abs=0.04)


def test_failures_come_on_top_of_what_is_down_and_a_full_link_is_said_to_hide_demand(tmp_path):
    order = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]
    study = Study.from_store(record(tmp_path, ring(order, 300), ranks=order, down=["leaf0:p5"]))
    assert "Already down: leaf0:p5." in study.notes
    assert any(note.startswith("Demand is hidden") and "leaf0:p6" in note for note in study.notes)
    assert (study.now.utilization, study.rank().n1_utilization) == pytest.approx((1.0, 1.5))


def test_a_link_that_reports_a_lower_speed_counts_at_that_speed(tmp_path):
    slow = pl.when(device="spine0", port="p1").then(100.0)
    study = Study.from_store(record(tmp_path, ring(range(16), 300), speed_gbps=slow))
    assert study.now.fabric_utilization == pytest.approx(0.75)


def test_hosts_of_one_job_that_no_cable_joins_are_not_taken_to_talk_to_each_other(tmp_path):
    def moved(name):
        kind = name.rstrip("0123456789")
        return f"{kind}{int(name.removeprefix(kind)) + 8}"

    cables = clos(2, 4, 4) + [(moved(a), moved(b), gbps) for a, b, gbps in clos(2, 4, 4)]
    demand = [(f"host{a}", f"host{b}", 10 + a) for a, b in itertools.permutations(range(16), 2) if a // 8 == b // 8]
    ranking = Study.from_store(record(tmp_path, demand, cables=cables, op="all_to_all")).rank()
    assert (ranking.now.unreachable_gbps, ranking.safe) == (0, True)
    assert ranking.n1_utilization == pytest.approx(study_of(cables, demand, True).rank().n1_utilization, abs=0.02)


def test_missing_counters_are_an_error_and_idle_ones_are_no_load(tmp_path):
    with pytest.raises(InputError, match="no port or queue counters"):
        Study.from_store(Store.create(tmp_path / "empty"))
    with pytest.raises(InputError, match="no link to a host has a byte rate"):
        Study.from_store(record(tmp_path / "blank", ring(range(16), 1), tx_gbps=None, gbps=None))
    idle = Study.from_store(record(tmp_path / "idle", ring(range(16), 0))).rank()
    assert (idle.n1_utilization, idle.safe_scale) == (0, None)


@pytest.mark.parametrize("case", [CASES[0], CASES[3], CASES[4], CASES[7]], ids=lambda case: case.preset)
def test_predicted_load_is_within_a_tenth_of_the_simulators(case, tmp_path):
    before, predicted, simulated = compare(case, tmp_path)
    assert predicted == pytest.approx(simulated, rel=0.1, abs=0.01)
    assert before != pytest.approx(simulated, rel=0.1, abs=0.01)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def until_known(watch):
    deadline = time.monotonic() + 120
    while (outlook := watch.check()).n1_utilization is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return outlook


def test_a_check_in_another_process_has_the_same_result(tmp_path):
    store, clock = record(tmp_path, ring(range(16), 330)), Clock()
    settings = CapacitySettings(window="5s", max_utilization=0.1)
    expected = outlook_of(store, settings)
    watch = CapacityWatch(store, settings, clock)
    clock.now += 5
    assert watch.check().n1_utilization is None
    assert until_known(watch) == expected
    assert list(expected.advisories) == ["n1_headroom"]


def test_a_check_in_another_process_waits_for_room_and_for_a_backlog_and_gives_the_room_back(tmp_path, monkeypatch):
    clock, room = Clock(), threading.Semaphore(0)
    watch = CapacityWatch(record(tmp_path, ring(range(16), 330)), CapacitySettings(), clock, room)
    clock.now += 5
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("started without room"))
        watch.check()
        room.release()
        patch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("started in a backlog"))
        watch.check(None)
    watch.check()
    assert not room.acquire(blocking=False)
    assert until_known(watch).n1_utilization is not None
    assert [room.acquire(blocking=False) for _ in range(2)] == [True, False]


def test_a_fabric_beyond_the_limit_is_not_checked_and_the_log_says_why(tmp_path, caplog):
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(max_ports=63))
    assert watch.check().n1_utilization is None
    assert "lists 64 ports, and capacity.max_ports is 63" in caplog.text


def test_a_check_that_takes_too_long_is_given_up_and_the_log_says_why(tmp_path, caplog):
    store, clock, deadline = record(tmp_path, ring(range(16), 330)), Clock(), time.monotonic() + 120
    watch = CapacityWatch(store, CapacitySettings(max_cpu="1ms"), clock)
    clock.now += 5
    while not caplog.text and time.monotonic() < deadline:
        assert watch.check().n1_utilization is None
        time.sleep(0.05)
    assert "stopped after capacity.max_cpu, which is 1 ms" in caplog.text


def test_a_store_that_is_still_empty_is_not_warned_of(tmp_path, caplog):
    assert CapacityWatch(Store.create(tmp_path), CapacitySettings()).check().n1_utilization is None
    assert not caplog.text


@pytest.mark.parametrize(("max_rows", "seconds"), [(2560, 19), (1280, 9.5), (1, 2)])
def test_the_window_is_cut_to_the_rows_allowed_but_keeps_two_polls(tmp_path, max_rows, seconds):
    start, end = affordable_window(record(tmp_path, ring(range(16), 100)), CapacitySettings(max_rows=max_rows))
    assert (end - start, end) == (seconds * SECOND, EPOCH + 20 * SECOND)


def fake_checks(monkeypatch, clock, takes_s, answer=Answer):
    """Returns the processes, as they start. One that starts at a time is done `takes_s(time)` after it is asked."""
    processes = []

    class Process:
        def __init__(self, _):
            self.began, self.asked, self.stopped, self.request, self.idle = clock.now, math.inf, None, None, False
            self.answer = answer
            processes.append(self)

        @property
        def ended(self):
            return clock.now >= self.asked + takes_s(self.began)

        def ask(self, request):
            self.asked, self.request = clock.now, request

        def keep_to_idle_cores(self):
            self.idle = True

        def stop(self):
            self.stopped = clock.now

    monkeypatch.setattr("fabricscope.analytics.capacity.watch.CheckProcess", Process)
    return processes


def test_the_watch_rests_after_a_slow_check_that_failed(tmp_path, monkeypatch):
    checks = fake_checks(monkeypatch, clock := Clock(), lambda _: 10, lambda: 1 / 0)
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(), clock)
    for clock.now in range(120):
        with suppress(ZeroDivisionError):
            watch.check()
    assert [one.began for one in checks] == [5, 105]


def test_the_correlators_news_of_links_stands_over_the_window(tmp_path):
    """The window may end before a change, or hold no row of a state that is sent only when it changes."""
    order, settings = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15], CapacitySettings()
    whole = record(tmp_path / "whole", ring(order, 120), ranks=order, up=None)
    news = [[], [("leaf0", "p5", 0)], [("spine0", "p1", 200)], [("host0", "p1", None), ("nowhere", "p1", 0)]]
    assert [outlook_of(whole, settings, news=one).n1_utilization for one in news] == pytest.approx([0.4, 0.6, 0.8, 0.4])
    broken, mended = (
        record(tmp_path / "broken", ring(order, 120), ranks=order, down=["leaf0:p5"]),
        [("leaf0", "p5", None)],
    )
    assert [outlook_of(broken, settings, news=one).n1_utilization for one in ([], mended)] == pytest.approx([0.6, 0.4])


def test_a_change_of_links_ends_a_routine_check_and_is_checked_once_it_has_settled(tmp_path, monkeypatch):
    checks = fake_checks(monkeypatch, clock := Clock(), lambda _: 20)
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(), clock)
    one, two = [("leaf0", "p5", 0.0)], [("leaf0", "p5", 0.0), ("leaf0", "p6", 0.0)]
    for clock.now in range(120):
        broken = [] if clock.now < 10 else two if 13 <= clock.now < 25 else one
        watch.check(pl.DataFrame(broken, WHOLE.schema, orient="row"))
    assert [(check.began, check.asked, check.stopped) for check in checks] == [
        (5, 5, 10),
        (10, 18, None),
        (43, 43, None),
    ]
    assert [check.request.news for check in checks] == [[], two, [*one, ("leaf0", "p6", None)]]


def test_a_process_that_waits_for_links_to_settle_gives_the_room_back_if_a_backlog_begins(tmp_path, monkeypatch):
    checks, room = fake_checks(monkeypatch, clock := Clock(), lambda _: 1), threading.Semaphore()
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(), clock, room)
    for clock.now, broken in ((5, ONE_DOWN), (6, None)):
        watch.check(broken)
    assert room.acquire(blocking=False)
    clock.now = 20
    watch.check(ONE_DOWN)
    assert [(check.asked, check.stopped) for check in checks] == [(math.inf, 6), (20, None)]
    assert checks[1].request.news == ONE_DOWN.rows()


def test_cabling_that_changes_while_a_process_waits_is_read_again(tmp_path):
    store, settings = record(tmp_path, ring(range(16), 330)), CapacitySettings()
    before = outlook_of(store, settings)
    store.upsert("links", store.read("links").with_columns(speed_gbps=800.0))
    assert outlook_of(store, settings).n1_utilization == pytest.approx(before.n1_utilization / 2)


def test_a_large_check_keeps_to_idle_cores_unless_it_starves_there(tmp_path, monkeypatch):
    checks = fake_checks(monkeypatch, clock := Clock(), lambda began: 2 if began >= 10 else math.inf)
    monkeypatch.setattr("fabricscope.analytics.capacity.watch._LARGE_PORTS", 10)
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(), clock)
    for clock.now in range(50):
        watch.check(WHOLE if clock.now < 30 else ONE_DOWN)
    assert [(one.began, one.idle) for one in checks] == [(5, True), (11, False), (30, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the policy")
def test_the_process_of_a_large_check_is_scheduled_as_idle_and_out_of_reach_of_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.setattr("fabricscope.analytics.capacity.watch._LARGE_PORTS", 10)
    watch = CapacityWatch(record(tmp_path, ring(range(16), 100)), CapacitySettings(), clock := Clock())
    clock.now += 5
    watch.check()
    assert os.sched_getscheduler(watch._process.pid) == os.SCHED_IDLE
    assert os.getpgid(watch._process.pid) != os.getpgrp()
    watch.close()


def test_a_check_warns_while_headroom_is_gone(tmp_path):
    order, outlook, seen = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15], None, []
    for number, gbps in enumerate([294, 330, 294, 240]):
        store = record(tmp_path, ring(order, gbps), ranks=order, start=20 * number)
        outlook = outlook_of(store, CapacitySettings(window="19s"), outlook)
        seen.append((round(outlook.n1_utilization, 2), outlook.n1_worst_failure, list(outlook.advisories)))
    warned = ["n1_headroom"]
    assert seen == [(0.98, "spine0", []), (1.1, "spine0", warned), (0.98, "spine0", warned), (0.8, "spine0", [])]


@pytest.mark.parametrize(
    ("peak_bytes", "drifted"), [(700_000, False), (1_500_000, False), (2_100_000, True), (90_000, True)]
)
def test_the_watch_says_when_bursts_have_drifted_since_the_last_tuning(tmp_path, peak_bytes, drifted):
    def bursts(depth, start):
        """One port in a hundred bursts, and a port held by a storm stands far deeper."""
        deep = pl.when(device="leaf1", port="p2").then(depth).when(device="leaf3").then(30_000_000).otherwise(4000)
        held = pl.when(device="leaf3").then(1.0)
        return record(tmp_path, ring(range(16), 100), start=start, peak_bytes=deep, paused_fraction=held)

    store = bursts(400_000, 0)
    seen = measure_burstiness(store, store.topology(), EPOCH, EPOCH + 20 * SECOND)
    assert (seen.device, seen.port, seen.peak_bytes, seen.bursts) == ("leaf1", "p2", 400_000, 20)
    bursts(peak_bytes, 20)
    settings = CapacitySettings(window="19s")
    assert "ecn_drift" not in outlook_of(store, settings).advisories
    store.save(TUNING_STATE, Tuning(end_ns=EPOCH, seen=seen, expected_peak_bytes=1_000_000))
    assert ("ecn_drift" in outlook_of(store, settings).advisories) == drifted
