"""When a worker lets rows through, by a clock that the test moves."""

from contextlib import closing

import polars as pl

from fabricscope.ingest.kafka.connect import KafkaSettings, connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.ingest.wire.intake import Intake
from fabricscope.model.units import MS, SECOND
from tests.analytics.made_up import EPOCH, queues


def test_a_live_feed_goes_on_in_steps_that_end_where_the_correlator_looks(tmp_path, monkeypatch):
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
    assert [through_ms for _, through_ms in live] == [0, 500, 1000]
    assert {now_ms - through_ms for now_ms, through_ms in live} == {500}
    assert sum(count for *_, count in steps) == rows.height
