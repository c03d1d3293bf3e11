"""When a worker lets rows through, by a clock that the test moves."""

from contextlib import closing
from itertools import count

import polars as pl
import pytest

from fabricscope.ingest.kafka.connect import KafkaSettings, connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.ingest.wire.intake import Intake
from fabricscope.model.schema import concat
from fabricscope.model.units import MS, SECOND
from tests.analytics.made_up import EPOCH, queues


@pytest.mark.parametrize(("many", "ends_ms"), [(10**6, [0, 500, 1000]), (6 * 24, [0, 300, 500, 800, 1000, 1300])])
def test_a_live_feed_goes_on_in_steps_that_end_where_the_correlator_looks(tmp_path, monkeypatch, many, ends_ms):
    monkeypatch.setattr("fabricscope.ingest.wire.intake._STEP_ROWS", many)
    settings, rows, clock, steps = KafkaSettings(partitions=1), queues(every=50 * MS), [100 * SECOND], []
    monkeypatch.setattr("time.monotonic_ns", lambda: clock[0])
    with closing(connect(f"file:{tmp_path}")) as log, closing(Publisher(log, settings)) as publisher:
        store = Store.create(tmp_path / "store")
        with closing(Intake(log, Topics(settings).layout(log), frozenset([0]), store, 500 * MS)) as intake:
            for sample in range(70):
                publisher.publish({"queues": rows.filter(ts_ns=EPOCH + sample * 50 * MS)})
                publisher.flush()
                clock[0] += 50 * MS
                if (released := intake.poll(0).get("queues")) is not None:
                    steps.append((sample * 50, released.select((pl.max("ts_ns") - EPOCH) // MS).item(), len(released)))
            assert intake.drained
    live = [(now_ms, through_ms) for now_ms, through_ms, _ in steps if now_ms < 2000]
    assert [through_ms for _, through_ms in live] == ends_ms
    assert {now_ms - through_ms for now_ms, through_ms in live} == {500}
    assert sum(size for *_, size in steps) == rows.height


def test_silence_proves_nothing_about_what_a_relay_has_yet_to_publish(tmp_path, monkeypatch):
    settings, clock = KafkaSettings(partitions=1), count(100 * SECOND, SECOND)
    monkeypatch.setattr("time.monotonic_ns", lambda: next(clock))
    with closing(connect(f"file:{tmp_path}")) as log, closing(Publisher(log, settings)) as publisher:
        publisher.publish({"queues": queues()})
        store = Store.create(tmp_path / "store")
        with closing(Intake(log, Topics(settings).layout(log), frozenset([0]), store, 500 * MS)) as intake:
            for fed_s, through_s in ((5, 5), (90, 39)):
                released = concat([intake.poll(0, EPOCH + fed_s * SECOND) for _ in range(4)])
                assert released["queues"]["ts_ns"].max() == EPOCH + through_s * SECOND
