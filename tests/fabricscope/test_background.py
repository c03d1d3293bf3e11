import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fabricscope.analytics.tails import refresh_tails
from fabricscope.background import give_way
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import Tally, Unwritten
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.ingest.wire.digest_publisher import DigestPublisher
from fabricscope.model.errors import UnavailableError
from fabricscope.recorder import Recorder
from fabricscope.service.assignment import InterruptedAssignmentError
from fabricscope.service.worker import Worker
from tests.analytics.made_up import job, queues


def niceness():
    return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_only_the_calling_thread_gives_way():
    before = niceness()
    with ThreadPoolExecutor(1, initializer=give_way, initargs=(3,)) as pool:
        assert (pool.submit(niceness).result(), niceness()) == (min(19, before + 3), before)


def begun(stack, folder, store, tally):
    config = Config(pipeline={"commit_every": "1ms", "lateness": "1ms"})
    transport = stack.enter_context(closing(connect(f"file:{folder / 'log'}")))
    publisher, layout = stack.enter_context(closing(Publisher(transport))), Topics().layout(transport)
    worker = Worker(config, store, transport, layout, frozenset(range(layout.shards)), tally, "", lambda: AFTER_ALL)
    worker.begin(stack)
    return worker, publisher


def test_a_slow_write_does_not_hold_up_the_next_rows(tmp_path, monkeypatch):
    began, released, gave_up, write = threading.Event(), threading.Event(), [], Unwritten.write

    def slow(*given):
        began.set()
        gave_up.append(not released.wait(30))
        write(*given)

    monkeypatch.setattr(Unwritten, "write", slow)
    store, tally, rows = Store.create(tmp_path / "store"), Tally(), queues(samples=4)
    with ExitStack() as stack:
        worker, publisher = begun(stack, tmp_path, store, tally)
        stack.callback(released.set)
        for part in rows.partition_by("ts_ns"):
            wanted = tally.rows["queues"] + part.height
            publisher.publish({"queues": part})
            publisher.flush()
            while tally.rows["queues"] < wanted or not began.is_set():
                worker.turn()
        assert not gave_up
        released.set()
        worker.end(input_ended=True)
    assert store.read("queues").height == rows.height


@pytest.mark.parametrize("failing", ["send", "flush"])
def test_rows_whose_digests_failed_are_not_stored_so_that_they_are_read_again(tmp_path, monkeypatch, failing):
    def refuse(self, *given):
        if tally.rows["queues"]:
            raise UnavailableError("Kafka is away")

    monkeypatch.setattr(DigestPublisher, failing, refuse)
    store, tally = Store.create(tmp_path / "store"), Tally()
    with ExitStack() as stack:
        worker, publisher = begun(stack, tmp_path, store, tally)
        publisher.publish({"queues": queues(samples=4)})
        publisher.flush()
        with suppress(InterruptedAssignmentError):
            while not worker.drained or not tally.rows["queues"]:
                worker.turn()
        with pytest.raises(InterruptedAssignmentError):
            worker.end(input_ended=True)
    assert store.read("queues").is_empty()


def test_slow_tails_hold_up_no_write_but_the_last(tmp_path, monkeypatch):
    released, gave_up = threading.Event(), []

    def slow(*given):
        gave_up.append(not released.wait(30))
        return refresh_tails(*given)

    monkeypatch.setattr("fabricscope.tail_keeper.refresh_tails", slow)
    store, rows = Store.create(tmp_path), job(steps=30)
    with closing(Recorder(Config(), store)) as recorder:
        for third in range(3):
            recorder.take({"collectives": rows.filter(pl.col("seq") // 10 == third)})
            recorder.write()
        recorder.writer.wait()
        assert (store.read("collectives").height, store.read("tails").height) == (rows.height, 0)
        released.set()
        recorder.write(last=True)
        recorder.writer.wait()
        assert store.read("tails")["n"].sum() == rows.filter(op="all_reduce").height
    assert not any(gave_up)


def test_tails_that_were_put_off_come_out_the_same(tmp_path, monkeypatch):
    timed = job(steps=60)
    rows = pl.concat([timed, timed.with_columns(job=pl.lit("untimed"), start_ns=None)])

    def tails(name, parts):
        store = Store.create(tmp_path / name)
        with closing(Recorder(Config(pipeline={"tail_window": "5s"}), store)) as recorder:
            for part in parts:
                recorder.take({"collectives": part})
                recorder.write()
            recorder.write(last=True)
            recorder.writer.wait()
        return store.read("tails")

    at_once = tails("once", [rows])
    monkeypatch.setattr("fabricscope.tail_keeper._SHARE", 1e-9)
    monkeypatch.setattr("fabricscope.tail_keeper._DUE_NS", 2**62)
    put_off = tails("later", [rows.filter(pl.col("seq") // 10 == tenth) for tenth in range(6)])
    assert at_once["job"].n_unique() == 2 < at_once["start_ns"].n_unique()
    assert_frame_equal(put_off, at_once, check_row_order=False)
