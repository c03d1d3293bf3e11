"""Demand is the same whenever links change in its window, though each device is polled at its own moment."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.steadiness import steady_stretch
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.derived_tables import STORED
from fabricscope.model.units import SECOND
from tests.capacity.fabrics import clos, outlook_of, study_of

EPOCH, POLL_S, DUTY = 1_767_225_600 * SECOND, 10, 0.25
ORDER = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]
RING = [(f"host{a}", f"host{b}", 240) for a, b in zip(ORDER, [*ORDER[1:], 0], strict=True)]
TRUE = study_of(clos(4, 4, 4, planes=3), RING, True)


def record(path, states, seconds, heard=True, counted_in="ports", stalled=(0, 0)):
    """`states` gives what is down from each second on. A dead switch is silent, and `heard` filters the rows."""
    store, ports = Store.create(path), TRUE.topology.ports
    store.upsert("links", TRUE.topology.links)
    phases = np.random.default_rng(0).uniform(0, POLL_S, TRUE.topology.n_devices)[TRUE.topology.port_device]
    at = np.arange(0, seconds + POLL_S, POLL_S)[:, None] + phases
    (sent, received), (up, alive) = np.zeros((2, *at.shape)), np.ones((2, *at.shape), bool)
    for since, until in zip(states, [*list(states)[1:], np.inf], strict=True):
        rates, within = TRUE.after(states[since]).port_gbps, (since <= at) & (at < until)
        share = DUTY * (at.clip(since, until) - (at - POLL_S).clip(since, until)) / POLL_S
        share *= not stalled[0] <= since < stalled[1]
        sent += share * np.nan_to_num(rates)
        received += share * np.nan_to_num(rates)[np.arange(len(ports)) ^ 1]
        up &= ~(within & np.isnan(rates))
        alive &= ~(within & ports["device"].is_in(states[since]).to_numpy())
    rows = pl.concat([ports] * len(at)).with_columns(
        second=at.ravel(), up=up.ravel(), tx_gbps=sent.ravel(), rx_gbps=received.ravel(), interval_ns=POLL_S * SECOND
    )
    rows = rows.filter(alive.ravel(), heard, pl.col("second") <= seconds)
    rows = rows.with_columns(ts_ns=EPOCH + (pl.col("second") * SECOND).cast(pl.Int64))
    if counted_in == "queues":
        store.tables["queues"].append(STORED["queues"].complete(rows.with_columns(queue=3, gbps="tx_gbps")))
        rows = rows.filter(pl.col("up").ne_missing(pl.col("up").shift()).over("device", "port"))
        rows = rows.select("ts_ns", "device", "port", "up")
    store.tables["ports"].append(STORED["ports"].complete(rows))
    placed = pl.DataFrame({"job": "train", "rank": range(16), "host": [f"host{n}" for n in ORDER]})
    store.upsert("placement", placed)
    steps = pl.DataFrame({"seq": range(-POLL_S, seconds)}).filter(~pl.col("seq").is_between(*stalled, "left"))
    steps = steps.join(placed, how="cross")
    steps = steps.with_columns(op=pl.lit("all_reduce"), start_ns=EPOCH + pl.col("seq") * SECOND)
    store.tables["collectives"].append(STORED["collectives"].complete(steps.with_columns(duration_ns=DUTY * SECOND)))
    return store


def sent_gbps(study):
    return study.demand.sent_gbps[study.demand.cluster[study.topology.is_host]]


def stretch_s(store):
    start, end = window = store.time_range("ports")
    return [(at - EPOCH) / SECOND for at in steady_stretch(store, store.topology(), window, end - start)]


SWITCHES = pl.col("device").str.contains("leaf|spine")


@pytest.mark.parametrize("heard", [True, SWITCHES], ids=["all report", "only switches"])
@pytest.mark.parametrize("ago_s", [12, 25, 38, 70, 150, 290])
@pytest.mark.parametrize(("before", "after"), [([], ["leaf1"]), (["leaf1"], []), ([], ["spine0"])])
def test_a_switch_that_fails_or_returns_does_not_change_the_demand(tmp_path, before, after, ago_s, heard):
    store = record(tmp_path, {-POLL_S: before, 400 - ago_s: after}, 400, heard)
    study = Study.from_store(store)
    assert sent_gbps(study) == pytest.approx(240, rel=0.002)
    assert study.doubt is None
    if heard is True:
        true = replace(TRUE, fabric=TRUE.fabric.without(after)).rank().n1_utilization
        for settings in (CapacitySettings(), CapacitySettings(max_rows=1)):
            assert outlook_of(store, settings).n1_utilization == pytest.approx(true, rel=0.002)


@pytest.mark.parametrize("ago_s", [12, 38, 150])
@pytest.mark.parametrize(("before", "after"), [([], ["leaf1"]), (["leaf1"], []), ([], ["spine0"])])
def test_nor_does_it_if_only_queues_count_and_states_are_sent_as_they_change(tmp_path, before, after, ago_s):
    study = Study.from_store(record(tmp_path, {-POLL_S: before, 280 - ago_s: after}, 280, counted_in="queues"))
    assert sent_gbps(study) == pytest.approx(240, rel=0.002)
    assert study.doubt is None


@pytest.mark.parametrize("tidied", [False, True])
@pytest.mark.parametrize("mended_s", [None, 200, 850])
def test_a_state_that_was_sent_once_before_the_window_still_holds(tmp_path, mended_s, tidied):
    states = {-POLL_S: [], 100: ["leaf0:p5"]} | ({mended_s: []} if mended_s else {})
    store = record(tmp_path, states, 900, counted_in="queues")
    if tidied:
        StoreMaintenance(store, MaintenanceSettings(), thorough=True).round()
    study = Study.from_store(store)
    # As in a service that has been restarted since, and so has no news of it.
    assert outlook_of(store, CapacitySettings()).n1_utilization == pytest.approx(
        replace(TRUE, fabric=TRUE.fabric.without(states[max(states)])).rank().n1_utilization, rel=0.002
    )
    assert ("Already down: leaf0:p5." in study.notes) == (mended_s is None)
    assert sent_gbps(study) == pytest.approx(240, rel=0.002)
    assert study.doubt is None


def test_a_speed_that_was_sent_once_before_the_window_still_holds(tmp_path):
    store = record(tmp_path, {-POLL_S: []}, 900, counted_in="queues")
    told = pl.DataFrame({"ts_ns": [EPOCH, EPOCH + SECOND], "device": "leaf0", "port": "p5", "speed_gbps": [400.0, 100]})
    store.tables["ports"].append(STORED["ports"].complete(told))
    assert "Running below nominal speed: leaf0:p5." in Study.from_store(store).notes


def test_what_one_end_said_long_ago_yields_to_what_the_other_has_said_since(tmp_path):
    store = record(tmp_path, {-POLL_S: []}, 900, pl.col("device") != "host0", counted_in="queues")
    told = pl.DataFrame({"ts_ns": [EPOCH - 3600 * SECOND], "device": "host0", "port": "p1", "up": False})
    store.tables["ports"].append(STORED["ports"].complete(told))
    assert Study.from_store(store).fabric.up.all()


def test_a_steady_window_is_used_whole_though_a_link_is_down(tmp_path):
    store = record(tmp_path, {-POLL_S: ["leaf0:p5"]}, 300)
    assert stretch_s(store) == pytest.approx([0, 300], abs=1)
    assert not any("changed state" in note for note in Study.from_store(store).notes)


def test_a_note_gives_the_stretch(tmp_path):
    store = record(tmp_path, {-POLL_S: [], 250: ["spine0"]}, 300)
    assert stretch_s(store) == pytest.approx([0, 240], abs=2)
    assert any("demand is from 2026-01-01 00:00:00" in note for note in Study.from_store(store).notes)


@pytest.mark.parametrize("resumed_s", [200, 999], ids=["resumes", "hangs"])
@pytest.mark.parametrize("seconds", [125, 150, 190, 215, 260, 300, 350])
def test_jobs_that_a_failure_stalls_are_not_taken_to_want_nothing(tmp_path, seconds, resumed_s):
    store = record(tmp_path, {-POLL_S: [], 100: ["leaf1"], 200: []}, seconds, stalled=(100, resumed_s))
    assert outlook_of(store, CapacitySettings()).n1_utilization == pytest.approx(
        replace(TRUE, fabric=TRUE.fabric.without(["leaf1"] * (seconds < 200))).rank().n1_utilization, rel=0.002
    )
    assert sent_gbps(Study.from_store(store)) == pytest.approx(240, rel=0.002)


def test_a_switch_that_fails_and_returns_is_avoided_though_only_short_stretches_are_left(tmp_path):
    store = record(tmp_path, {-POLL_S: [], 60: ["leaf1"], 120: []}, 180)
    assert sent_gbps(Study.from_store(store)) == pytest.approx(240, rel=0.002)


def test_links_that_flap_all_the_time_do_not_hide_a_switch_that_fails(tmp_path):
    flaps = {at: [f"leaf{4 + at // 40}:p5"] for at in range(0, 300, 40)}
    states = {-POLL_S: []} | {at: down + ["leaf1"] * (at >= 240) for at, down in flaps.items()}
    start, end = stretch_s(record(tmp_path, states, 300))
    assert start + 100 <= end < 240


def test_a_time_when_the_collector_was_away_is_not_taken_for_a_steady_one(tmp_path):
    store = record(tmp_path, {-POLL_S: [], 280: ["leaf1"]}, 300, ~pl.col("second").is_between(130, 260))
    assert sent_gbps(Study.from_store(store)) == pytest.approx(240, rel=0.002)


@pytest.mark.parametrize(("changed_s", "known"), [(150, True), (295, False)])
def test_demand_is_not_taken_from_before_a_job_that_runs_now(tmp_path, changed_s, known):
    store = record(tmp_path, {-POLL_S: [], changed_s: ["spine0"]}, 300, stalled=(changed_s, 999))
    late = pl.DataFrame({"job": "late", "rank": [0, 1], "host": ["host0", "host4"], "start_ns": EPOCH + 299 * SECOND})
    store.upsert("placement", late)
    study = Study.from_store(store)
    assert (study.measured_in[1] > EPOCH + 299 * SECOND, study.doubt.most is not None) == (known, known)
    assert "late" in study.doubt.reason
