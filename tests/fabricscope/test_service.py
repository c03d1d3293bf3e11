import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import polars as pl
import pytest
from kafka import KafkaAdminClient, TopicPartition

import fabricscope
from fabricscope.config import Config
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.status import Role
from fabricscope.model.units import DAY, MS, SECOND
from fabricscope.service import Service
from tests.analytics.made_up import EPOCH, STORM, analysis, job, links, queues
from tests.environment import REPOSITORY
from tests.waiting import eventually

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


@contextmanager
def serving(address, store, roles, **sections):
    """Gives the store and a publisher once the services have shared out the work; they finish when the block ends."""
    config, opened, limits = Config(pipeline={"lateness": "1s"}, **sections), Store.create(store), [None]
    with closing(connect(address, config.kafka)) as transport, ThreadPoolExecutor() as pool:
        services = [Service(config, opened, transport, f"w{n}", role=role) for n, role in enumerate(roles)]
        stop = threading.Event()
        running = [pool.submit(service.run, stop, lambda: limits[0]) for service in services]
        workers = sum(role is not Role.CORRELATOR for role in roles)

        def shared():
            held = [one.shards for one in opened.statuses() if one.shards and not one.catching_up]
            return len(held) == workers and sum(map(len, held)) == config.kafka.partitions

        try:
            eventually(shared)
            with closing(Publisher(transport, config.kafka)) as publisher:
                yield opened, publisher
                publisher.flush()
            eventually(lambda: sum(one.rows.get("queues", 0) for one in opened.statuses()) >= publisher.rows["queues"])
            limits[0] = 200 * MS
            for one in running:
                one.result(60)
        finally:
            stop.set()


@pytest.fixture
def log(tmp_path):
    return f"file:{tmp_path / 'log'}"


def test_three_workers_on_real_kafka_give_the_incidents_of_analyze(kafka, kafka_settings, tmp_path):
    inputs = open_inputs([CAPTURE])
    with serving(kafka, tmp_path / "store", [Role.ALL] * 3, kafka=kafka_settings) as (store, publisher):
        for batch in (inputs.static, *inputs.batches()):
            publisher.publish(batch)
    assert [(one.kind, str(one.root)) for one in store.incidents()] == [("pause_storm", "host6:p1")]
    assert store.incidents() == fabricscope.analyze(CAPTURE).incidents
    # Each worker stored a part, so the pause tree lay across them.
    counts = [status.rows["queues"] for status in store.statuses()]
    assert (len(counts), sum(counts)) == (3, store.read("queues").height)


def test_a_correlator_of_its_own_runs_a_rule_over_the_rows_of_all_workers(log, tmp_path):
    rule = {"name": "all", "sql": "SELECT count(DISTINCT device) AS devices, sum(tx_bytes)::DOUBLE AS sent FROM queues"}
    roles, diagnosis = [Role.WORKER, Role.WORKER, Role.CORRELATOR], {"rules": [rule]}
    with serving(log, tmp_path / "store", roles, diagnosis=diagnosis) as (store, publisher):
        publisher.publish({"links": links(), "queues": queues(STORM)})
    expected = analysis(queues=queues(STORM), config={"diagnosis": diagnosis}).incidents
    assert {one.kind for one in expected} == {"rule", "pause_storm"}
    assert {one.id: one for one in store.incidents()} == {one.id: one for one in expected}
    assert [(one.correlator, bool(one.rows)) for one in store.statuses()] == [
        (False, True),
        (False, True),
        (True, False),
    ]


def test_two_stores_on_the_same_topics_each_get_everything(log, tmp_path):
    rows = queues(STORM)
    first, second = stream(log, tmp_path / "a", {"links": links()}, {"queues": rows}), stream(log, tmp_path / "b")
    assert first.read("queues").height == second.read("queues").height == rows.height
    assert len(first.incidents()) == 1
    assert first.incidents() == second.incidents()


def test_offsets_lost_to_retention_are_a_gap(kafka, kafka_settings, tmp_path):
    settings, rows, second = kafka_settings.model_copy(update={"partitions": 1}), queues(), pl.col("ts_ns") - EPOCH
    before, lost, after = (rows.filter(second // (10 * SECOND) == part) for part in range(3))
    stream(kafka, tmp_path / "store", {"links": links()}, {"queues": before}, kafka=settings)
    with closing(connect(kafka)) as transport, closing(Publisher(transport, settings)) as publisher:
        for part in (lost[:24], lost[24:], after):
            publisher.publish({"queues": part})
        publisher.flush()
    with KafkaAdminClient(bootstrap_servers=kafka) as admin:
        admin.delete_records({TopicPartition(f"{settings.topic_prefix}.queues", 0): 3})
    store = stream(kafka, tmp_path / "store", kafka=settings)
    (gap,) = [one for one in store.incidents() if "offsets 1 to 2" in one.summary]
    assert (gap.kind, gap.start_ns, gap.end_ns) == ("telemetry_gap", before["ts_ns"].max(), after["ts_ns"].min())
    assert store.read("queues").height == before.height + after.height
    assert store.read("rejects")["position"].to_list() == ["offset 1"]
    assert store.statuses()[0].lost_messages == 2


def test_partitions_that_are_added_are_read(kafka, kafka_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("fabricscope.service.service._CHECK_TOPICS_S", 1)
    rows = queues()
    with serving(kafka, tmp_path / "store", [Role.ALL], kafka=kafka_settings) as (store, publisher):
        publisher.publish({"queues": rows[:24]})
        eventually(lambda: store.read("queues").height)
        with KafkaAdminClient(bootstrap_servers=kafka) as admin:
            admin.create_partitions({f"{kafka_settings.topic_prefix}.queues": 7})
        eventually(lambda: any(one.partition == 6 for one in store.statuses()[0].partitions))
        with closing(connect(kafka)) as transport, closing(Publisher(transport, kafka_settings)) as wider:
            wider.publish({"queues": rows[24:]})
            wider.flush()
        eventually(lambda: store.read("queues").height == rows.height)
    assert store.read("queues")["gbps"].null_count() == 24


def test_a_topic_that_is_made_again_is_read_from_its_start(kafka, kafka_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("fabricscope.service.service._CHECK_TOPICS_S", 0.2)
    rows, topic = queues(samples=10), f"{kafka_settings.topic_prefix}.queues"
    with serving(kafka, tmp_path / "store", [Role.ALL], kafka=kafka_settings) as (store, publisher):
        for start in range(0, 120, 24):
            publisher.publish({"queues": rows[start : start + 24]})
        publisher.flush()
        eventually(lambda: store.read("queues").height == 120)
        with closing(connect(kafka)) as transport, KafkaAdminClient(bootstrap_servers=kafka) as admin:
            old = transport.topic_id(topic)
            admin.delete_topics([topic])
            eventually(lambda: transport.ensure_topics({topic: 4}) and transport.topic_id(topic) != old)
            with closing(Publisher(transport, kafka_settings)) as again:
                again.publish({"queues": rows[120:]})
                again.flush()
        eventually(lambda: store.read("queues").height >= 240)
    assert store.read("queues", columns=rows.columns).sort(rows.columns).equals(rows.sort(rows.columns))


def test_services_of_different_groups_do_not_fight_over_a_store_for_ever(log, tmp_path, monkeypatch):
    monkeypatch.setattr("fabricscope.service.service._RETRY_S", 0)
    config, store, stop = Config(pipeline={"commit_every": "50ms"}), Store.create(tmp_path / "store"), threading.Event()
    with closing(connect(log)) as transport, closing(Publisher(transport)) as publisher, ThreadPoolExecutor() as pool:
        running, rows = pool.submit(Service(config, store, transport, role=Role.WORKER).run, stop), queues(samples=1)

        def given_up():
            store.tables["rejects"].claim(["share/0"])
            publisher.publish({"queues": rows.with_columns(device=None)[:1]})
            return running.done()

        try:
            eventually(given_up)
        finally:
            stop.set()
    assert "keeps taking the store over" in str(running.exception())


@pytest.mark.parametrize(("role", "lack"), [(Role.WORKER, "no correlator"), (Role.CORRELATOR, "no worker")])
def test_a_process_with_one_role_says_that_the_other_is_missing(log, tmp_path, monkeypatch, caplog, role, lack):
    monkeypatch.setattr("fabricscope.service.service._PATIENCE_NS", 500 * MS)
    store, stop = Store.create(tmp_path / "store"), threading.Event()
    with closing(connect(log)) as transport, ThreadPoolExecutor() as pool:
        running = pool.submit(Service(Config(), store, transport, role=role).run, stop)
        try:
            eventually(lambda: f"{lack} is running" in caplog.text)
        finally:
            stop.set()
    assert (running.exception(), caplog.text.count("is running")) == (None, 1)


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


def test_workers_share_a_store_on_s3(log, s3):
    with serving(log, s3, [Role.ALL] * 2) as (store, publisher):
        publisher.publish({"links": links(), "queues": queues(STORM)})
    assert store.read("queues").height == queues(STORM).height
    assert store.incidents() == analysis(queues=queues(STORM)).incidents
