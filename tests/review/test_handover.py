"""Acknowledging, annotating and closing, and what that does to alerts."""

import json
import re

import polars as pl
import pytest
from typer.testing import CliRunner

import fabricscope
from fabricscope.cli.main import build_app
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.ingest.store.maintenance.expiry import forget_incidents
from fabricscope.model.incident import Episode, JobImpact, Root
from fabricscope.model.status import Role
from fabricscope.model.tables import TRANSCEIVERS
from fabricscope.model.units import HOUR, MINUTE, SECOND
from tests.alerts.conftest import hook, service  # noqa: F401
from tests.alerts.harness import T0, alertmanager, incident
from tests.alerts.test_alertmanager import firing
from tests.analytics.made_up import EPOCH, STORM, queues
from tests.environment import REPOSITORY
from tests.fabricscope.test_service import serving
from tests.fabricscope.test_slices import CABLES, load, seconds
from tests.waiting import eventually


def holding(path, *incidents):
    store = Store.create(path)
    record_incidents(store, list(incidents), T0)
    return store


def command(store, *words):
    result = CliRunner().invoke(build_app(words[0]), [*words, "--store", store.location], catch_exceptions=False)
    return result.stdout


def storm(desk):
    (found,) = desk.list(kind="pause_storm")
    return found


def test_notes_follow_an_incident_whose_id_changes_with_more_data(tmp_path):
    desk = fabricscope.incidents(load(tmp_path, seconds(15.001, 99)))
    first = desk.ack(storm(desk).id, "on it", by="ana")
    load(tmp_path, seconds(0, 15))
    assert storm(desk).id != first.id
    assert (storm(desk).acknowledged_by, [note.text for note in storm(desk).notes]) == ("ana", ["on it"])


def test_a_closed_incident_stays_so_until_newer_data_shows_the_fault(tmp_path):
    desk = fabricscope.incidents(load(tmp_path, seconds(0, 14)))
    assert storm(desk).status == "new"
    desk.close(storm(desk).id, by="ana")
    load(tmp_path, seconds(0, 14))
    assert (storm(desk).state, storm(desk).status, storm(desk).closed_by) == ("resolved", "closed", "ana")
    load(tmp_path, seconds(14.001, 19))
    assert (storm(desk).state, storm(desk).status, storm(desk).closed_by) == ("open", "reopened", None)


def back_after(lull_ns, severity):
    first = Episode(start_ns=T0, end_ns=T0 + 5 * SECOND)
    return {"episodes": (first, Episode(start_ns=first.end_ns + lull_ns)), "relapses": 1, "severity": severity}


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ({}, {"last_seen_ns": T0 + HOUR}, "acknowledged"),
        ({"severity": "warn"}, {}, "worsened"),
        ({}, {"kind": "pause_deadlock"}, "worsened"),
        ({}, back_after(MINUTE, "page"), "acknowledged"),
        ({}, back_after(HOUR, "page"), "worsened"),
        ({"severity": "warn"}, back_after(HOUR, "warn"), "acknowledged"),
    ],
)
def test_what_counts_as_worse(tmp_path, before, after, status):
    desk = fabricscope.incidents(holding(tmp_path, incident(**before)))
    desk.ack("a", by="ana")
    holding(tmp_path, incident(**after))
    assert (desk.show("a").status, desk.show("a").acknowledged_by) == (status, "ana" if status != "worsened" else None)


def test_an_acknowledged_incident_alerts_again_only_if_it_worsens(service, hook):  # noqa: F811
    receivers, desk = {"hook": {"type": "webhook", "url": hook.url}}, fabricscope.incidents(service.store)
    service.start(receivers)
    service.record(incident(severity="warn"))
    eventually(hook.events)
    desk.ack("a", "on it", by="ana")
    service.start(receivers)
    service.record(incident(severity="warn", root=Root(device="host7")))
    service.start(receivers)
    assert [event for event, _ in hook.events()] == ["firing", "acknowledged"]
    assert hook.bodies[-1]["note"]["author"] == "ana"
    service.record(incident())
    service.stop()
    assert (hook.events()[2:], hook.bodies[-1]["incident"]["severity"]) == ([("firing", "a")], "page")


@pytest.mark.parametrize(("false_alarm", "then"), [(False, ["firing"]), (True, [])])
def test_a_fault_that_lasts_alerts_again_unless_it_was_called_false(service, hook, false_alarm, then):  # noqa: F811
    receivers = {"hook": {"type": "webhook", "url": hook.url}}
    service.start(receivers)
    holding(service.store.path, incident())
    service.start(receivers)
    fabricscope.incidents(service.store).close("a", by="ana", false_alarm=false_alarm)
    service.start(receivers)
    holding(service.store.path, incident(last_seen_ns=T0 + MINUTE))
    service.stop()
    assert [event for event, _ in hook.events()] == ["firing", "resolved", *then]


def test_alertmanager_stops_calling(service, hook, tmp_path):  # noqa: F811
    with alertmanager(tmp_path / "am", hook) as url:
        service.start({"am": {"type": "alertmanager", "url": url}})
        service.record(incident())
        eventually(lambda: firing(url))
        fabricscope.incidents(service.store).ack("a", by="ana")
        eventually(lambda: len(hook.notifications("pager")) == 2)
        service.stop()
        assert not firing(url)


def test_the_commands_and_the_tables(tmp_path):
    hit = (JobImpact(job="4711", gpus=8, slowdown=2, gpu_hours_lost=1.5),)
    hang = incident("abce2", kind="hang", root=Root(job="4711"), resolved=True)
    store = holding(
        tmp_path, incident("abcd1"), incident("abcd1", jobs=hit), hang, incident("z", root=Root(device="x"))
    )
    command(store, "incidents", "ack", "abcd", "--by", "ana")
    command(store, "incidents", "note", "abcd", "=1+1 \x1b[2J", "--by", "bo")
    command(store, "incidents", "close", "z", "--false-alarm", "--by", "bo")
    command(store, "silence", "add", "--all", "--duration", "1h", "--reason", "work", "--by", "cy")

    def listed(*flags):
        return [
            one["id"]
            for one in json.loads(command(store, "incidents", "list", "--format", "json", *flags))["incidents"]
        ]

    assert listed("--job", "4711") == ["abcd1", "abce2"]
    assert listed("--state", "open") == listed("--device", "host6") == ["abcd1"]
    assert listed("--state", "false_alarm", "--last", "1h") == ["z"]
    assert "'=1+1" in command(store, "incidents", "list", "--format", "csv")
    shown = command(store, "incidents", "show", "abcd1")
    assert "acknowledged by ana" in shown
    assert "bo  note  =1+1 \\x1b[2J" in shown
    sql = fabricscope.connect(store).sql
    assert sql("FROM incident_jobs ORDER BY ALL").fetchall() == [
        ("abcd1", "4711", 8, 2, 1.5),
        ("abce2", "4711", None, None, None),
    ]
    assert sql("SELECT author FROM silences").fetchall() == [("cy",)]
    holding(tmp_path, incident("newest"))
    forget_incidents(store, T0 + HOUR)
    assert sql("SELECT incident, author FROM incident_notes ORDER BY ts_ns").fetchall() == [
        ("abcd1", "ana"),
        ("abcd1", "bo"),
    ]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda desk: desk.ack("abcd"), "2 incidents"),
        (lambda desk: desk.ack(""), "no incident"),
        (lambda desk: desk.note("abcd1", " "), "needs some text"),
        (lambda desk: desk.note("abcd1", "\udcff"), "UTF-8"),
        (lambda desk: desk.close("abcd1", by=""), "who you are"),
        (lambda desk: desk.list(state="opne"), "one of open"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, attempt, message):
    desk = fabricscope.incidents(holding(tmp_path, incident("abcd1"), incident("abcd2")))
    with pytest.raises(fabricscope.InputError, match=message):
        attempt(desk)
    assert [(one.status, one.notes) for one in desk.list()] == [("new", ())] * 2


@pytest.mark.slow
def test_a_running_service_reopens_what_is_still_there_and_stores_transceivers(tmp_path):
    lasting = {"queues": queues(STORM, during=range(10, 40))}
    optic = TRANSCEIVERS.complete(pl.DataFrame({"ts_ns": EPOCH, "device": "leaf0", "port": "p1", "rx_power_dbm": -3.0}))
    with serving(f"file:{tmp_path}/log", tmp_path / "store", [Role.ALL]) as (store, publisher):
        desk = fabricscope.incidents(store)
        for batch in (CABLES, {"transceivers": optic}, seconds(0, 15, lasting)):
            publisher.publish(batch)
        publisher.flush()
        eventually(lambda: desk.list(kind="pause_storm"))
        assert desk.close(storm(desk).id, by="ana").state == "resolved"
        publisher.publish(seconds(15.001, 40, lasting))
    assert storm(desk).status == "reopened"
    assert store.read("transceivers").equals(optic)


def test_the_examples_run(tmp_path):
    store = load(tmp_path, seconds(0, 15))
    pages = "".join((REPOSITORY / "docs" / name).read_text(encoding="utf-8") for name in ("incidents.md", "review.md"))
    for code in re.findall(r"(?s)```python\n(.*?)```", pages):
        exec(code.replace('"store"', repr(store.location)), {})
    assert storm(fabricscope.incidents(store)).acknowledged_by == "ana"
    (query,) = re.findall(r"(?s)```sql\n(.*?)```", pages)
    assert fabricscope.connect(store).sql(query).fetchall() == []
