"""What the service waits for, what it does not, and what it takes for data."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars as pl
from kafka import KafkaProducer

from fabricscope.config import Config
from fabricscope.ingest.counters.stream import Unwritten
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Topics
from fabricscope.ingest.wire.message import pack
from fabricscope.model.status import Role
from fabricscope.model.tables import PLACEMENT
from fabricscope.model.units import SECOND
from fabricscope.service import Service
from fabricscope.service.correlation import Correlation
from fabricscope.service.metrics import MetricsServer
from tests.alerts.harness import get
from tests.analytics.made_up import EPOCH, STORM, links, queues
from tests.fabricscope.test_service import serving, stream
from tests.waiting import eventually


def test_aborted_transactions_are_neither_data_nor_a_loss(kafka, kafka_settings, tmp_path):
    settings, polls = kafka_settings.model_copy(update={"partitions": 1}), queues(samples=4).partition_by("ts_ns")
    topic, garbage = f"{settings.topic_prefix}.queues", [one.with_columns(device=pl.lit("aborted")) for one in polls]
    with closing(connect(kafka)) as transport:
        Topics(settings).ensure(transport)
    with closing(KafkaProducer(bootstrap_servers=kafka, transactional_id=topic)) as producer:
        producer.init_transactions()
        for frames in (garbage, polls[:2], garbage, polls[2:], garbage):
            producer.begin_transaction()
            for frame in frames:
                producer.send(topic, pack(frame.to_arrow()))
            producer.flush()
            producer.abort_transaction() if frames is garbage else producer.commit_transaction()
    store = stream(kafka, tmp_path / "store", kafka=settings)
    assert store.read("queues", columns=polls[0].columns).equals(pl.concat(polls))
    assert (store.read("rejects").height, store.incidents(), store.statuses()[0].lost_messages) == (0, [], 0)


def test_it_is_not_ready_before_the_correlator_has_taken_up_its_state(tmp_path, monkeypatch):
    may_replay, stop, store = threading.Event(), threading.Event(), Store.create(tmp_path / "store")
    monkeypatch.setattr(
        Correlation, "_replay", lambda self, real=Correlation._replay: may_replay.is_set() and real(self)
    )
    with (
        closing(connect(f"file:{tmp_path / 'log'}")) as transport,
        closing(MetricsServer("127.0.0.1", 0)) as server,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(Service(Config(), store, transport, metrics=server).run, stop)
        try:
            eventually(lambda: any(one.correlator and one.partitions for one in store.statuses()))
            url = f"http://127.0.0.1:{server.port}"
            assert (get(f"{url}/healthz"), get(f"{url}/readyz")) == ("OK\n", None)
            may_replay.set()
            eventually(lambda: get(f"{url}/readyz"))
        finally:
            stop.set()


def test_a_placement_does_not_make_an_alert_wait_for_a_write_of_telemetry(tmp_path, monkeypatch):
    writing, may_write, real = threading.Event(), threading.Event(), Unwritten.write
    rows, early = queues(STORM), pl.col("ts_ns") < EPOCH + 5 * SECOND
    placed = PLACEMENT.complete(pl.DataFrame({"job": ["train"], "rank": [0], "host": ["host0"]}))

    def write(self, marks=None):
        if self.appended:
            writing.set()
            may_write.wait()
        real(self, marks)

    monkeypatch.setattr(Unwritten, "write", write)
    with serving(f"file:{tmp_path / 'log'}", tmp_path / "store", [Role.ALL]) as (store, publisher):
        try:
            publisher.publish({"links": links(), "queues": rows.filter(early)})
            publisher.flush()
            eventually(writing.is_set)
            publisher.publish({"placement": placed, "queues": rows.filter(~early)})
            publisher.flush()
            eventually(store.incidents)
            assert (store.read("placement").height, store.read("queues").height) == (1, 0)
        finally:
            may_write.set()
