"""The way from workers to the correlator, one message at a time."""

import sqlite3
from contextlib import ExitStack, closing

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.connect import KafkaSettings, connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.ingest.wire import Topics, digest_intake
from fabricscope.ingest.wire import digest as digest_format
from fabricscope.ingest.wire.digest import Digest, DigestFormat, Rows, pack_rows, unpack_rows
from fabricscope.ingest.wire.digest_intake import DigestIntake
from fabricscope.ingest.wire.digest_publisher import DigestPublisher
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES
from fabricscope.ingest.wire.message import pack
from fabricscope.model.keys import NAME
from fabricscope.model.tables import QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, STORM, links, queues

RATES = TableStream(QUEUES, Topology.build(links()), None).take(queues(STORM))
ROWS = DIGEST_TABLES["queues"].complete(RATES)


class Wire:
    def __init__(self, stack, folder):
        self._stack, self.transport = stack, stack.enter_context(closing(connect(f"file:{folder}")))
        self.layout = Topics(KafkaSettings(partitions=2)).layout(self.transport)
        self.store = Store.create(folder / "store")
        self.store_id = self.store.tables["incident_log"].identity()
        self.intake = self._correlator(0)

    def _correlator(self, diagnosed_ns):
        intake = DigestIntake(self.transport, self.layout, DIGEST_TABLES, self.store, diagnosed_ns)
        return self._stack.enter_context(closing(intake))

    def hand_over(self, diagnosed_ns):
        record_incidents(
            self.store, [], diagnosed_ns, WriterState(progress=self.intake.checkpoints(diagnosed_ns, 60 * SECOND))
        )
        self.intake = self._correlator(diagnosed_ns)

    def worker(self, shard, store_id=None):
        publisher = DigestPublisher(
            self.transport, self.layout, frozenset([shard]), store_id or self.store_id, DIGEST_TABLES
        )
        return self._stack.enter_context(closing(publisher))

    def seconds(self, only_replayed=False):
        """The second of each sample that is let through now, once for each time that it came."""
        self.intake.poll(0)
        rows = self.intake.release(self.intake.through_ns, only_replayed)[0].rows.get("queues", ROWS.clear())
        return sorted((rows.filter(device="host0")["ts_ns"] - EPOCH) // SECOND)


@pytest.fixture
def wire(tmp_path):
    with ExitStack() as stack:
        yield Wire(stack, tmp_path)


def send(worker, seconds, resuming=False, current_ns=None):
    rows = ROWS.filter(((pl.col("ts_ns") - EPOCH) // SECOND).is_in(seconds))
    worker.send(Digest({"queues": rows}), resuming)
    worker.report(EPOCH + max(seconds) * SECOND, current_ns, False, 0, [])


def rest(worker, at_ns):
    worker.report(-1, at_ns, True, at_ns, [])


def test_rows_wait_for_the_shard_that_is_furthest_behind(wire):
    send(wire.worker(0), [0, 1, 2, 3])
    assert wire.seconds() == []
    send(wire.worker(1), [1])
    assert wire.seconds() == [0, 1, 1]


def test_an_idle_shard_counts_as_far_as_the_others_were_when_it_was_last_caught_up(wire, monkeypatch):
    ahead, other = wire.worker(0), wire.worker(1)
    for at_ns, seconds in ((100, [1, 2]), (300, [3, 4])):
        monkeypatch.setattr("time.time_ns", lambda at_ns=at_ns: at_ns)
        send(ahead, seconds)
    rest(other, 200)
    assert wire.seconds() == [1, 2]
    send(other, [0], current_ns=400)
    assert wire.seconds() == [0, 3, 4], "a busy shard whose devices' clocks are behind holds nothing up"


def test_what_a_successor_sends_again_is_diagnosed_once_and_what_is_new_is_kept_however_late(wire):
    correlator, added = Correlator(DiagnosisSettings()), []
    correlator.ports.devices.add = lambda rows, part, devices, now_ns: added.append(len(devices))
    rest(wire.worker(1), 2**62)
    first = wire.worker(0)
    send(first, [1, 2, 3], resuming=True)
    first.report(EPOCH + 120 * SECOND, None, False, 0, [])
    for worker in (None, wire.worker(0)):
        if worker:
            send(worker, [2, 3, 4], resuming=True)
        wire.intake.poll(0)
        correlator.feed(*wire.intake.release(wire.intake.through_ns))
    assert added == [ROWS["device"].n_unique()] * 4


def test_rows_whose_watermark_never_came_go_on_once_their_shard_is_idle(wire):
    rest(wire.worker(1), 2**62)
    wire.worker(0).send(Digest({"queues": ROWS[:24].with_columns(shard=0)}), False)
    assert wire.seconds() == []
    rest(wire.worker(0), 1)
    assert (wire.seconds(), wire.intake.idle) == ([0], True)


def test_a_late_row_that_comes_during_a_replay_is_not_taken_for_history(wire):
    rest(wire.worker(1), 2**62)
    send(worker := wire.worker(0), [1, 3])
    assert wire.seconds() == [1, 3]
    send(worker, [2])
    wire.hand_over(EPOCH + 3 * SECOND)
    assert wire.seconds(only_replayed=True) == [1, 3]
    assert wire.seconds() == [2]


@pytest.mark.parametrize(("stored_s", "lost"), [(1, []), (2, [(2, 4, True)])])
def test_digests_that_expired_unread_are_a_loss_if_the_store_has_undiagnosed_rows(wire, tmp_path, stored_s, lost):
    rest(wire.worker(1), 2**62)
    send(worker := wire.worker(0), [1])
    assert wire.seconds() == [1]
    send(worker, [2])
    wire.store.tables["queues"].append(queues(samples=stored_s + 1))
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as sql, sql:
        sql.execute("DELETE FROM messages WHERE number = 0")
        sql.execute("UPDATE partitions SET oldest = next WHERE number = 0")
    wire.hand_over(EPOCH + SECOND)
    assert wire.seconds() == []
    assert [(one.first_offset, one.next_offset, one.stored) for one in wire.intake.losses] == lost


def test_a_workers_other_shards_report_no_rows_that_could_still_be_lost(wire, monkeypatch):
    class Producer:
        def send(self, partition, value):
            done.append((partition.number, DigestFormat(wire.store_id).decode(value)[0].kind))

        def flush(self):
            done.append("flushed")

    done = []
    monkeypatch.setattr(wire.transport, "producer", Producer)
    send(DigestPublisher(wire.transport, wire.layout, frozenset([1, 0]), wire.store_id, DIGEST_TABLES), [0, 1])
    assert done == [(0, "rows"), (0, "promise"), "flushed", (1, "promise")]


def test_other_stores_digests_and_damaged_ones_are_passed_over(wire, caplog):
    rest(wire.worker(1), 2**62)
    send(wire.worker(0, "another store"), [0, 9])
    header = Rows(assignment="x", table="queues", count=1, earliest_ns=0, latest_ns=0, signals=[], resuming=False)
    whole = DigestFormat(wire.store_id).encode(header, b"no rows")
    plain = DigestFormat(wire.store_id).encode(header, pack(ROWS.cast({NAME: pl.String}).to_arrow()))
    with closing(wire.transport.producer()) as producer:
        for damaged in (b"", whole[:30], whole, plain):
            producer.send(Partition(wire.layout.topics.digests, 0), damaged)
    send(wire.worker(0), [1])
    assert wire.seconds() == [1]
    assert caplog.text.count("is passed over") == 3, "of four: the log tells of the 1st, 2nd, 4th, 8th..."


def test_rows_come_back_from_digests_as_they_went(monkeypatch):
    monkeypatch.setattr(digest_format, "pack", lambda rows: pack(rows) if rows.num_rows < 60 else None)
    rows = ROWS[:300].with_columns(queue=pl.int_range(pl.len()) * 100, interval_ns=pl.col("interval_ns") // SECOND)
    messages = list(pack_rows(rows, 130))
    assert [part.stop for part, _ in messages] == [50, 100, 150, 200, 250, 300]
    for part, payload in messages:
        assert_frame_equal(unpack_rows(DIGEST_TABLES["queues"], payload), rows[part])


def test_a_backlog_comes_out_in_pieces_and_in_order(wire, monkeypatch):
    monkeypatch.setattr(digest_intake, "_ROWS_AT_ONCE", 48)
    rest(wire.worker(1), 2**62)
    worker = wire.worker(0)
    for second in range(5):
        send(worker, [second])
    assert [wire.seconds() for _ in range(3)] == [[0, 1], [2, 3], [4]]
