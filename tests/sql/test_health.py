"""Stale or missing data must never look healthy."""

import polars as pl
import pytest

from fabricscope.analytics.sql.window import Window, extent
from fabricscope.analytics.views import health, incidents
from fabricscope.analytics.views.freshness import freshness
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.planning import headroom_reading
from fabricscope.model.incident import JobImpact, Root
from fabricscope.model.status import ServiceStatus
from fabricscope.model.units import MINUTE
from tests.analytics.made_up import analysis
from tests.sql.stores import append, at, collective_rows, queue_row, storm

NOW = at(1000)


def feed(store, newest=999, interval_ns=10**9, **status):
    append(
        store, "queues", [queue_row(newest - back, "leaf0", "p1") | {"interval_ns": interval_ns} for back in range(3)]
    )
    store.save_status(
        ServiceStatus(**{"worker_id": "one", "updated_ns": NOW, "detectors": {"pause": "healthy"}} | status)
    )


def judge(store, found=()):
    fresh, period = freshness(store, NOW), Period(store, extent(store))
    rules = [health.tail_rule(period, fresh.streaming), health.loss_rule(period)]
    return health.verdict(period, fresh, fresh.streaming, incidents.in_window(list(found), period.window), rules)


@pytest.mark.parametrize(
    ("fed", "status", "words"),
    [
        ({}, "healthy", "is healthy"),
        ({"newest": 880, "interval_ns": MINUTE}, "healthy", "is healthy"),
        ({"newest": 880}, "warning", "newest switch sample is 2 min old"),
        ({"newest": 5000}, "warning", "ahead of this machine's clock"),
        ({"updated_ns": at(900)}, "warning", "has not answered"),
        ({"running": False}, "warning", "has been stopped"),
        ({"correlator": False}, "warning", "No worker is the correlator"),
        ({"watermark_ns": at(600)}, "warning", "Diagnosis is"),
        ({"detectors": {"pause": "not_enough_data"}}, "unknown", "Too little data"),
        ({"detectors": {"pause": "error", "drops": "healthy"}}, "degraded", "Failing: pause"),
    ],
)
def test_only_live_and_checked_data_is_healthy(empty, fed, status, words):
    feed(empty, **fed)
    verdict = judge(empty)
    assert verdict.status == status
    assert words in verdict.headline + verdict.detail


@pytest.mark.parametrize(("died", "listed"), [(900, 2), (100, 1)])
def test_a_dead_worker_whose_duties_have_moved_does_not_count(empty, died, listed):
    feed(empty)
    empty.save_status(ServiceStatus(worker_id="dead", updated_ns=at(died), detectors={"pause": "error"}))
    assert judge(empty).status == "healthy"
    assert len(freshness(empty, NOW).services) == listed


def test_fresh_job_timings_do_not_hide_stale_counters(empty):
    feed(empty, newest=500)
    append(empty, "collectives", list(collective_rows("train", 999)))
    assert "not known" in judge(empty).headline


def test_nothing_jobs_alone_and_recordings_are_not_healthy(empty):
    assert judge(empty).headline == "No telemetry yet."
    append(empty, "collectives", list(collective_rows("train", 999)))
    assert "network is not measured" in judge(empty).headline
    append(empty, "queues", [queue_row(999, "leaf0", "p1")])
    assert (judge(empty).status, judge(empty).headline) == ("unknown", "No fault was found in this range.")


def test_the_verdict_names_the_worst_open_incident_and_then_the_recovery(empty):
    feed(empty)
    slow = storm(id="b", kind="slow_link", layer="fabric", root=Root(device="spine0", port="p2"), harm=9)
    over = storm(id="c", state="resolved", end_ns=at(990), harm=99)
    verdict = judge(empty, [storm(), over, slow])
    assert verdict.headline == "It is the network: slow link at spine0:p2."
    assert verdict.detail.endswith("1 more incident below.")
    assert judge(empty, [over, storm(severity="info")]).detail.endswith("pause storm at host3:p1 ended 9 s ago.")


def test_a_breached_rule_shows_without_an_incident(empty):
    feed(empty)
    append(empty, "queues", [queue_row(999, "leaf0", "p2") | {"drops": 4}])
    assert judge(empty).status == "degraded"
    over = storm(state="resolved", end_ns=at(999))
    assert judge(empty, [over]).headline == "The fabric has recovered."
    rows = [row for step in range(994, 1000) for row in collective_rows("train", step)]
    append(empty, "collectives", [*rows[:-1], rows[-1] | {"duration_ns": 10**10}])
    assert judge(empty, [over]).status == "degraded"


def test_even_a_minor_gap_is_not_healthy(empty):
    feed(empty)
    assert judge(empty, [storm(kind="telemetry_gap", layer="telemetry", severity="info")]).status == "unknown"


def test_a_stalled_job_has_no_healthy_ratio(empty):
    rows = [row for step in range(980, 990) for row in collective_rows("train", step)]
    append(empty, "collectives", [*rows, *(row | {"duration_ns": None} for row in collective_rows("train", 990))])
    period, stall = Period(empty, extent(empty)), storm(jobs=(JobImpact(job="train", gpus=4, gpu_hours_lost=0.0),))
    assert health.tail_rule(period, True).status == "healthy"
    assert health.tail_rule(period, True, [stall]).value == "stalled"
    unmeasured = health.tail_rule(period, True, [storm(jobs=(JobImpact(job="placed", gpus=4),))])
    assert (unmeasured.status, unmeasured.detail.endswith("placed is hit, but not measured")) == ("unknown", True)
    assert health.tail_rule(Period(empty, Window(at(980), at(2000))), True).status == "unknown"


def test_drops_count_only_in_lossless_queues(empty):
    assert health.loss_rule(Period(empty, extent(empty))).status == "unknown"
    row = {"ts_ns": at(1), "device": "leaf0", "port": "p1"}
    lossy, paused = {"queue": 0, "drops": 500, "pfc_rx_frames": 0}, {"queue": 6, "drops": 2, "pfc_rx_frames": 9}
    rows = [row | lossy, row | paused, row | {"queue": 3, "drops": 1}]
    # Analysing works the drops out again, from their counter.
    append(empty, "queues", [row | {"ts_ns": at(0), "queue": one["queue"], "dropped_packets": 0} for one in rows])
    append(empty, "queues", [one | {"dropped_packets": one["drops"]} for one in rows])
    assert health.loss_rule(Period(empty, extent(empty))).value == "3"
    analysis({"diagnosis": {"lossless_queues": [0]}}, empty)
    assert health.loss_rule(Period(empty, extent(empty))).value == "502"
    said = [{"device": "leaf0", "queue": 0, "pfc": False}, {"device": "leaf1", "queue": 3, "pfc": True}]
    append(empty, "switch_settings", said)
    assert health.loss_rule(Period(empty, extent(empty))).value == "2"


def test_without_a_topology_oversubscription_is_unknown(empty):
    assert health.oversubscription_rule(Period(empty, extent(empty))).detail == "No topology"


@pytest.mark.parametrize(
    ("uplink_gbps", "status", "value"),
    [(400.0, "healthy", "1:1"), (200.0, "degraded", "2:1"), (100.0, "warning", "4:1"), (None, "unknown", "no data")],
)
@pytest.mark.parametrize("told_by", ["links", "ports"])
def test_oversubscription(empty, told_by, uplink_gbps, status, value):
    links = [
        *((f"host{n}", "p1", "leaf0", f"p{n}", 100.0) for n in range(4)),
        ("leaf0", "up", "spine0", "p1", uplink_gbps),
    ]
    frame = pl.DataFrame(links, ["a_device", "a_port", "b_device", "b_port", "speed_gbps"], orient="row")
    append(empty, "links", frame if told_by == "links" else frame.drop("speed_gbps"))
    if told_by == "ports":
        append(empty, "ports", frame.select("speed_gbps", ts_ns=at(0), device="a_device", port="a_port"))
    reading = health.oversubscription_rule(Period(empty, extent(empty)))
    assert (reading.status, reading.value) == (status, value)


@pytest.mark.parametrize(
    ("load", "status", "value"),
    [(0.8, "healthy", "20%"), (0.95, "degraded", "5%"), (1.4, "warning", "none"), (None, "unknown", "no data")],
)
def test_live_headroom_is_the_services_own(empty, load, status, value):
    append(empty, "links", [{"a_device": "leaf0", "a_port": "p1", "b_device": "spine0", "b_port": "p1"}])
    feed(empty, n1_utilization=load)
    reading = headroom_reading(Period(empty, extent(empty)), freshness(empty, NOW), True)
    assert (reading.status, reading.value) == (status, value)
