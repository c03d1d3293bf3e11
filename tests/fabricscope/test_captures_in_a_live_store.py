"""What `analyze` finds is history, even in the store of a running service."""

from contextlib import closing

import polars as pl

from fabricscope.ingest.store.incident_log import diagnosed_through, last_revision, record_incidents, revise_incidents
from fabricscope.ingest.store.store import Store
from fabricscope.model.status import Role
from fabricscope.model.units import DAY, SECOND
from tests.alerts.harness import Hook, incident
from tests.analytics.made_up import EPOCH, STORM, links, queues
from tests.fabricscope.test_service import serving, stream
from tests.fabricscope.test_slices import load, moved, seconds
from tests.waiting import eventually

ROWS = {"queues": queues(STORM)}
OLD_SLICES = [moved(seconds(*part, ROWS), -365 * DAY) for part in ((14, 16), (0, 14))]


def states(store):
    return sorted((one.start_ns > EPOCH, one.state) for one in store.incidents())


def test_an_old_capture_pages_nobody_and_the_live_storm_at_its_root_does(tmp_path):
    with closing(Hook()) as hook:
        alerts = {"receivers": {"hook": {"type": "webhook", "url": hook.url}}}
        with serving(f"file:{tmp_path / 'log'}", tmp_path / "store", [Role.ALL], alerts=alerts) as (store, publisher):
            load(store.path, *OLD_SLICES)
            assert (states(store), diagnosed_through(store) or 0) == ([(False, "resolved")], 0)
            publisher.publish(seconds(0, 16, ROWS))
            publisher.flush()
            eventually(hook.events)
        assert states(store) == [(False, "resolved"), (True, "open")]
        assert hook.events() == [("firing", one.id) for one in store.incidents() if one.state == "open"]


def test_a_service_that_starts_later_adopts_nothing(tmp_path):
    assert states(load(tmp_path / "store", *OLD_SLICES)) == [(False, "open")]
    with closing(Hook()) as hook:
        alerts = {"receivers": {"hook": {"type": "webhook", "url": hook.url}}}
        store = stream(f"file:{tmp_path / 'log'}", tmp_path / "store", {"queues": queues()}, alerts=alerts)
    ((old,), events) = store.incidents(), hook.events()
    assert (old.state, old.end_ns, events) == ("resolved", old.last_seen_ns, [])


def test_a_capture_of_what_the_service_saw_leaves_its_incident_alone(tmp_path):
    early = queues(STORM).filter(pl.col("ts_ns") < EPOCH + 17 * SECOND)
    before = stream(f"file:{tmp_path / 'log'}", tmp_path / "store", {"links": links()}, {"queues": early}).incidents()
    assert [one.state for one in before] == ["open"]
    assert load(tmp_path / "store", seconds(12, 16, ROWS), seconds(11, 12, ROWS)).incidents() == before


def test_the_revision_of_a_withdrawn_incident_is_never_given_again(tmp_path):
    store = Store.create(tmp_path)
    revise_incidents(store, "first", lambda _: ([incident("old")], set()))
    revise_incidents(store, "second", lambda _: ([], {"old"}))
    assert (store.incidents(), last_revision(store)) == ([], 1)
    assert [entry.revision for entry in record_incidents(store, [incident("live")], 0)] == [2]
