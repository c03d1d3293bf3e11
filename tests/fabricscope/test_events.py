"""The `events` table on its way through files, Kafka, the store and SQL."""

import time

import polars as pl
import pytest

import fabricscope
from fabricscope.ingest.event_time.times import event_times
from fabricscope.model.tables import EVENTS
from fabricscope.model.units import DAY, HOUR
from tests.analytics.made_up import EPOCH
from tests.fabricscope.test_service import stream

ROWS = pl.DataFrame(
    [
        {"ts_ns": EPOCH, "device": "gpu07", "kind": "xid", "code": 45, "message": "Ch 8"},
        {"ts_ns": EPOCH, "device": "gpu07", "kind": "xid", "code": 45, "message": "Ch 9"},
        {"ts_ns": EPOCH + 1, "job": "4711", "rank": 3, "kind": "step", "message": "step 1"},
        {"ts_ns": EPOCH + 3 * DAY, "device": "gpu08", "kind": "xid", "code": 45, "message": "days later"},
    ]
)
MESSAGES = [(one,) for one in ROWS["message"]]


def stored(store):
    return fabricscope.connect(store).sql("SELECT message FROM events ORDER BY ts_ns, message").fetchall()


def test_two_events_in_one_instant_stay_two_and_a_file_read_twice_adds_none(tmp_path):
    ROWS[:1].write_csv(tmp_path / "start.csv")
    ROWS.write_csv(tmp_path / "events.csv")
    for name in ("start.csv", "events.csv", "events.csv"):
        assert fabricscope.analyze(tmp_path / name, store=tmp_path / "store").rejects.is_empty()
    assert stored(tmp_path / "store") == MESSAGES
    fabricscope.analyze(tmp_path / "store", store=tmp_path / "copy")
    assert stored(tmp_path / "copy") == MESSAGES


@pytest.mark.slow
def test_events_that_are_sent_again_after_a_restart_are_stored_once(tmp_path):
    for rows in (ROWS[1:], ROWS):
        stream(f"file:{tmp_path}/log", tmp_path / "store", {EVENTS.name: EVENTS.complete(rows)})
    assert stored(tmp_path / "store") == MESSAGES


def test_a_local_time_that_passes_for_utc_does_not_take_the_clock_into_the_future():
    ahead = pl.DataFrame({"ts_ns": [EPOCH, time.time_ns() + 9 * HOUR]})
    first, last = event_times(EVENTS, ahead)
    assert first == EPOCH
    assert last <= time.time_ns()
