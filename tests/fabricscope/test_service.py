import threading
from contextlib import closing

import polars as pl
import pytest

import fabricscope
from fabricmodel.units import DAY, MS, SECOND
from fabricscope.config import Config
from fabricscope.service import Service
from ingest.readers import open_inputs
from ingest.store import Store
from ingest.transport.connect import connect
from ingest.wire import Publisher
from tests.analytics.made_up import EPOCH, STORM, analysis, job, links, queues
from tests.environment import REPOSITORY

CAPTURE = REPOSITORY / "examples" / "pause-storm"


def stream(address, store, *batches, **sections):
    """Publishes, then runs a new service until it has nothing left to read."""
    config = Config(pipeline={"lateness": "200ms"}, **sections)
    with closing(connect(address, config.kafka)) as transport:
        with closing(Publisher(transport, config.kafka)) as publisher:
            for batch in batches:
                publisher.publish(batch)
            publisher.flush()
        Service(config, Store.create(store), transport).run(threading.Event(), lambda: 200 * MS)
    return Store.open(store)


@pytest.fixture
def log(tmp_path):
    return f"file:{tmp_path / 'log'}"


def test_the_storm_capture_through_real_kafka_gives_the_incidents_of_analyze(kafka, kafka_settings, tmp_path):
    inputs = open_inputs([CAPTURE])
    store = stream(kafka, tmp_path / "store", inputs.static, *inputs.batches(), kafka=kafka_settings)
    assert [(one.kind, str(one.root)) for one in store.incidents()] == [("pause_storm", "host6:p1")]
    assert store.incidents() == fabricscope.analyze(CAPTURE).incidents


def test_jobs_and_fabric_streamed_give_the_incidents_of_analyze(log, tmp_path):
    tables = {"queues": queues(STORM), "collectives": job(lambda step, rank: 900 if rank == 3 and step > 45 else 400)}
    streamed = stream(log, tmp_path / "store", {"links": links()}, tables).incidents()
    assert len(streamed) == 2
    assert {one.id: one for one in streamed} == {one.id: one for one in analysis(**tables).incidents}


@pytest.mark.parametrize("stopped_at", [11, 15, 21])
def test_a_restart_keeps_the_incident_and_the_rates(log, tmp_path, stopped_at):
    rows = queues(STORM)
    early = pl.col("ts_ns") <= EPOCH + stopped_at * SECOND
    stream(log, tmp_path / "store", {"links": links()}, {"queues": rows.filter(early)})
    store = stream(log, tmp_path / "store", {"queues": rows.filter(~early)})
    (storm,), (expected,) = store.incidents(), analysis(queues=rows).incidents
    assert (storm.id, storm.start_ns, storm.end_ns, storm.victims) == (
        expected.id,
        expected.start_ns,
        expected.end_ns,
        expected.victims,
    )
    assert (store.read("queues").height, store.read("queues")["gbps"].null_count()) == (rows.height, 24)


def test_a_new_log_is_read_from_its_start_whatever_offsets_the_store_has(tmp_path):
    rows = queues(samples=6)
    stream(f"file:{tmp_path / 'old'}", tmp_path / "store", {"queues": rows[:72]})
    assert stream(f"file:{tmp_path / 'new'}", tmp_path / "store", {"queues": rows[72:]}).read("queues").height == 144


def test_an_absurd_timestamp_is_rejected_and_moves_no_clock(log, tmp_path):
    rows = queues(STORM)
    absurd = rows[:1].with_columns(pl.col("ts_ns") + 30 * DAY)
    store = stream(
        log, tmp_path / "store", {"links": links()}, {"queues": rows[:120]}, {"queues": absurd}, {"queues": rows[120:]}
    )
    assert [(one.kind, one.state) for one in store.incidents()] == [("pause_storm", "resolved")]
    assert store.read("queues").height == rows.height
    assert ["ahead" in reason for reason in store.read("rejects")["reason"]] == [True]
