"""What a new correlator makes of faults that began before it."""

from contextlib import closing
from itertools import pairwise

import polars as pl
import pytest

from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.model.tables import PORTS
from fabricscope.model.units import SECOND
from tests.alerts.harness import Hook
from tests.analytics.made_up import EPOCH, STORM, analysis, job, links, queues
from tests.analytics.test_sick_links import UPLINK, ports
from tests.fabricscope.test_service import stream

SECONDS = (pl.col("ts_ns") - EPOCH) // SECOND


def in_parts(folder, cuts, rows, first=None, last=None, **sections):
    """The state of each incident after each part, which a new service reads."""
    states = []
    for start, end in zip([0, *cuts], cuts, strict=False):
        extra = {"links": links(), **(first or {})} if start == 0 else (last or {}) if end == cuts[-1] else {}
        batch = {"queues": rows.filter(SECONDS.is_between(start, end - 1)), **extra}
        store = stream(f"file:{folder / 'log'}", folder / "store", batch, **sections)
        states.append(sorted((one.kind, one.state) for one in store.incidents()))
    return states


def link_state(second, up):
    return PORTS.complete(pl.DataFrame({"ts_ns": EPOCH + second * SECOND, "device": "leaf1", "port": "p1", "up": up}))


def test_faults_that_show_only_as_silence_stay_open_until_their_end_is_seen(tmp_path):
    rows = queues(samples=420).filter((pl.col("device") != "host3") | ~SECONDS.is_between(10, 409))
    steps, last = job(steps=30), pl.col("seq") == 29
    hung = steps.filter(~last | (pl.col("rank") != 2)).with_columns(
        duration_ns=pl.when(~last | (pl.col("op") == "compute")).then("duration_ns")
    )
    first = {"collectives": hung, "ports": pl.concat([link_state(0, True), link_state(50, False)])}
    _, before, after, end = in_parts(tmp_path, [55, 380, 400, 420], rows, first, {"ports": link_state(405, True)})
    assert before == after == [("hang", "open"), ("link_down", "open"), ("telemetry_gap", "open")]
    assert end == [("hang", "open"), ("link_down", "resolved"), ("telemetry_gap", "resolved")]


@pytest.mark.parametrize(
    ("kind", "sick"),
    [
        ("degrading_link", {"spine0:p2": {"fec_corrected": 100_000}}),
        ("idle_link", {port: {"gbps": 0 if port in UPLINK else 80} for port in (*UPLINK, "leaf1:p4", "spine1:p2")}),
    ],
)
def test_a_link_that_is_sick_only_against_its_past_stays_so_until_it_recovers(tmp_path, kind, sick):
    rows, found = ports(lambda t, port: 90 < t <= 720 and sick.get(port), 3, 810), []
    for start, end in pairwise([0, 330, 510, 690, 811]):
        batch = {"links": links(), "ports": rows.filter(SECONDS.is_between(start, end - 1))}
        (incident,) = stream(f"file:{tmp_path / 'log'}", tmp_path / "store", batch).incidents()
        found.append((incident.kind, incident.relapses, incident.end_ns))
    assert found == [(kind, 0, None)] * 3 + [(kind, 0, EPOCH + 720 * SECOND)]


def test_a_rules_window_outlasts_restarts(tmp_path):
    sql = "SELECT device FROM queues WHERE device = 'leaf0' GROUP BY 1 HAVING min(ts_ns) < max(ts_ns) - 100e9"
    diagnosis = {"rules": [{"name": "long", "window": "120s", "sql": sql}]}
    states = in_parts(tmp_path, [80, 130], queues(samples=130), diagnosis=diagnosis)
    assert [[kind for kind, _ in one] for one in states] == [[], ["rule"]]


def test_a_fault_that_comes_and_goes_during_a_short_stop_is_not_history(tmp_path):
    rows, log = queues(STORM), f"file:{tmp_path / 'log'}"
    stream(log, tmp_path / "store", {"links": links(), "queues": rows.filter(SECONDS < 5)})
    store = stream(log, tmp_path / "store", {"queues": rows.filter(SECONDS >= 5)})
    assert [(one.kind, one.state) for one in store.incidents()] == [("pause_storm", "resolved")]
    assert not any(map(IncidentLog(store).is_history, store.read("incident_log")["revision"]))


def test_a_relapse_after_a_restart_reopens_its_incident_and_alerts_again(tmp_path):
    rows = queues(STORM, during=[*range(10, 20), *range(130, 140)], samples=400)
    with closing(Hook()) as hook:
        alerts = {"receivers": {"hook": {"type": "webhook", "url": hook.url}}}
        states = in_parts(tmp_path, [18, 120, 138, 400], rows, alerts=alerts)
    assert states == [[("pause_storm", "open")], [("pause_storm", "resolved")]] * 2
    (whole,) = analysis(queues=rows).incidents
    assert hook.events() == [("firing", whole.id), ("resolved", whole.id)] * 2
    assert hook.bodies[-1]["incident"]["episodes"] == [one.model_dump() for one in whole.episodes]
