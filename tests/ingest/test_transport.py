"""One suite for Apache Kafka and the embedded log."""

import gc
import os
import subprocess
import sys
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import ANY

import pytest
from confluent_kafka import Producer
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.admin import ConfigResource

from fabricscope.ingest.kafka import embedded
from fabricscope.ingest.kafka.base import SESSION_TIMEOUT_S, Partition, ReplacedError
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.wire import Topics
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.units import DAY
from tests.environment import free_port
from tests.waiting import eventually


class Log:
    """A topic of two partitions, and clients that are closed after the test."""

    def __init__(self, address, stack):
        self.address, self._stack = address, stack
        self.transport = self._own(connect(address))
        self.topic = f"t{uuid.uuid4().hex}"
        self.transport.ensure_topics({self.topic: 2})
        self.first, self.second = self.partitions = Partition(self.topic, 0), Partition(self.topic, 1)
        self.producer = self._own(self.transport.producer())

    def _own(self, client):
        return self._stack.enter_context(closing(client))

    def write(self, partition, *values):
        for value in values:
            self.producer.send(partition, value)
        self.producer.flush()

    def join(self, member="a", topics=None):
        consumer = self._own(self.transport.consumer(topics or [self.topic], self.topic, member))
        eventually(lambda: consumer.assignment()[1])
        return consumer


def read(consumer, partition, count):
    messages = []
    eventually(lambda: messages.extend(consumer.poll(0.1).get(partition, ())) or len(messages) >= count)
    return [message[:2] for message in messages]


@pytest.fixture(params=["embedded", "kafka"])
def log(request, tmp_path):
    with ExitStack() as stack:
        yield Log(request.getfixturevalue("kafka") if request.param == "kafka" else f"file:{tmp_path}", stack)


def test_an_existing_topic_keeps_its_partitions_and_its_id(log):
    before, other = log.transport.topic_id(log.topic), f"{log.topic}-other"
    assert log.transport.ensure_topics({log.topic: 5, other: 3}) == {log.topic: 2, other: 3}
    assert before == log.transport.topic_id(log.topic) != log.transport.topic_id(other)
    with pytest.raises(UnavailableError, match="no topic absent"):
        log.transport.topic_id("absent")


def test_an_empty_poll_keeps_nothing_of_its_callers_alive(log):
    def poll():
        rows = set()
        assert not consumer.poll(0.02)
        return weakref.ref(rows)

    consumer = log.join()
    consumer.seek(log.first, 0)
    gc.disable()
    try:
        held = [poll() for _ in range(20)]
        assert [rows() for rows in held] == [None] * 20
    finally:
        gc.enable()


def test_messages_come_in_order_and_only_after_a_seek(log):
    values = [b"%d" % number for number in range(300)] + [os.urandom(900_000)]
    log.write(log.first, *values)
    log.write(log.second, b"other")
    consumer = log.join()
    assert consumer.assignment()[1] == set(log.partitions)
    assert consumer.poll(0.2) == {}
    assert consumer.seek(log.first, 2) == consumer.position(log.first) == 2
    assert read(consumer, log.first, 299) == list(enumerate(values))[2:]
    assert consumer.position(log.first) == 301
    assert consumer.end_offsets() == {log.first: 301, log.second: 1}
    consumer.seek(log.first, 299)
    first = eventually(lambda: consumer.poll(0.1).get(log.first))[0]
    assert (first.offset, first.value, abs(time.time_ns() - first.written_ns) < 600e9) == (299, b"299", True)


def test_an_offset_beyond_the_end_reads_from_the_start(log):
    log.write(log.first, b"a", b"b")
    consumer = log.join()
    assert consumer.seek(log.first, 2) == 2
    assert consumer.seek(log.first, 3) == 0
    assert read(consumer, log.first, 2) == [(0, b"a"), (1, b"b")]


def test_expired_messages_are_passed_over(log, monkeypatch):
    log.write(log.first, b"old", b"old")
    if log.address.startswith("file:"):
        later = time.time_ns() + 4 * DAY
        monkeypatch.setattr(embedded.time, "time_ns", lambda: later)
    else:
        with KafkaAdminClient(bootstrap_servers=log.address) as admin:
            admin.delete_records({TopicPartition(*log.first): 2})
    log.write(log.first, b"new")
    consumer = log.join()
    assert consumer.seek(log.first, 1) == 2
    assert read(consumer, log.first, 1) == [(2, b"new")]


def test_an_old_backlog_in_the_embedded_log_outlasts_writes_to_other_topics(tmp_path, monkeypatch):
    rows, digests = Partition("rows", 0), Partition("digests", 0)
    with closing(connect(f"file:{tmp_path}")) as transport, closing(transport.producer()) as producer:
        transport.ensure_topics({rows.topic: 1, digests.topic: 1}, permanent=())
        producer.send(rows, b"old")
        later = time.time_ns() + 4 * DAY
        monkeypatch.setattr(embedded.time, "time_ns", lambda: later)
        producer.send(digests, b"new")
        with closing(transport.reader()) as reader:
            assert reader.oldest_offset(rows) == 0


def test_a_held_partition_waits_and_loses_nothing(log):
    consumer = log.join()
    for partition in log.partitions:
        consumer.seek(partition, 0)
    assert consumer.poll(0.01) == {}
    consumer.hold(frozenset([log.first]))
    log.write(log.first, b"held")
    log.write(log.second, b"free")
    assert eventually(lambda: consumer.poll(0.1)) == {log.second: [(0, b"free", ANY)]}
    assert consumer.poll(0.2) == {}
    assert consumer.position(log.first) == 0
    consumer.hold(frozenset())
    assert read(consumer, log.first, 1) == [(0, b"held")]


def test_members_share_the_partitions_and_take_over_from_one_that_leaves(log):
    one = log.join("a")
    alone = one.assignment()[0]
    for partition in log.partitions:
        one.seek(partition, 0)
    two = log.join("b")
    eventually(lambda: len(one.assignment()[1]) == len(two.assignment()[1]) == 1)
    (kept,), (moved,) = one.assignment()[1], two.assignment()[1]
    assert kept != moved
    assert one.assignment()[0] > alone
    log.write(moved, b"moved")
    log.write(kept, b"kept")
    assert eventually(lambda: one.poll(0.1)) == {kept: [(0, b"kept", ANY)]}
    two.close()
    eventually(lambda: len(one.assignment()[1]) == 2, within_s=SESSION_TIMEOUT_S - 2)
    assert one.poll(0.2) == {}
    one.seek(moved, 0)
    assert read(one, moved, 1) == [(0, b"moved")]


def test_a_killed_member_gets_its_partitions_back_without_waiting_out_its_session(log):
    # A session that outlasts the test, so that only the name can bring the partitions back.
    script = (
        "import os, sys, time; from fabricscope.ingest.kafka import base; base.SESSION_TIMEOUT_S = 600\n"
        "from fabricscope.ingest.kafka.connect import connect\n"
        "consumer = connect(sys.argv[1]).consumer([sys.argv[2]], sys.argv[2], 'worker é')\n"
        "while not consumer.assignment()[1]: time.sleep(0.02)\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, log.address, log.topic], check=False).returncode == -9
    assert log.join("worker é").assignment()[1] == set(log.partitions)


def test_a_second_process_under_one_name_stops_the_first(log):
    one, two = log.join("same"), log.join("same")
    with pytest.raises(ReplacedError, match="their own --worker-id"):
        eventually(lambda: one.poll(0.05))
    one.close()
    log.write(log.first, b"x")
    two.seek(log.first, 0)
    assert read(two, log.first, 1) == [(0, b"x")]


def test_writers_on_several_threads_each_keep_their_order(log):
    def write(name):
        with closing(connect(log.address)) as transport, closing(transport.producer()) as producer:
            for number in range(50):
                producer.send(log.first, b"%s%02d" % (name, number))
            producer.flush()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [b"a", b"b", b"c"]))
    consumer = log.join()
    consumer.seek(log.first, 0)
    messages = read(consumer, log.first, 150)
    assert [offset for offset, _ in messages] == list(range(150))
    for name in b"abc":
        assert [int(value[1:]) for _, value in messages if value[0] == name] == list(range(50))


def test_a_partition_that_does_not_exist_is_an_error(log):
    with pytest.raises(UnavailableError, match=r"\[7\]"):
        log.write(Partition(log.topic, 7), b"x")
    log.write(log.first, b"the producer still works")
    assert log.join().end_offsets()[log.first] == 1


def test_kafka_gives_a_topic_the_id_under_which_stores_keep_its_offsets(kafka):
    with ExitStack() as stack, KafkaAdminClient(bootstrap_servers=kafka) as admin:
        log = Log(kafka, stack)
        assert log.transport.topic_id(log.topic) == str(admin.describe_topics([log.topic])[0]["topic_id"])


def test_kafka_takes_messages_for_a_partition_that_has_just_been_added(kafka):
    with ExitStack() as stack, KafkaAdminClient(bootstrap_servers=kafka) as admin:
        log = Log(kafka, stack)
        log.write(log.first, b"x")
        admin.create_partitions({log.topic: 3})
        eventually(lambda: log.transport.ensure_topics({log.topic: 1}) == {log.topic: 3})
        log.write(third := Partition(log.topic, 2), b"y")
        assert log.join().end_offsets()[third] == 1


def test_kafka_keeps_topology_for_ever_and_stamps_by_the_wall_clock(kafka, kafka_settings):
    with ExitStack() as stack:
        log, topics = Log(kafka, stack), Topics(kafka_settings)
        topics.ensure(log.transport)
        admin = stack.enter_context(KafkaAdminClient(bootstrap_servers=kafka))
        asked = [ConfigResource("topic", topics.of(table), ["retention.ms"]) for table in ("links", "queues")]
        found = admin.describe_configs(asked)["topic"]
        assert [found[one.name]["retention.ms"]["value"] for one in asked] == ["-1", str(3 * 86_400_000)]
        before = time.time() * 1000
        log.write(log.first, b"x")
        plain = stack.enter_context(closing(KafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest")))
        plain.assign([TopicPartition(*log.first)])
        assert before - 1 <= next(plain).timestamp <= time.time() * 1000


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_kafka_reads_what_other_producers_compress(kafka, codec):
    with ExitStack() as stack:
        log = Log(kafka, stack)
        with Producer({"bootstrap.servers": kafka, "compression.type": codec}) as producer:
            producer.produce(log.topic, b"a" * 5000, partition=0)
            producer.produce(log.topic, None, key=b"tombstone", partition=0)
        consumer = log.join()
        consumer.seek(log.first, 0)
        assert read(consumer, log.first, 2) == [(0, b"a" * 5000), (1, b"")]


def test_the_embedded_log_gives_a_dead_members_partitions_away(tmp_path, monkeypatch):
    with ExitStack() as stack:
        log = Log(f"file:{tmp_path}", stack)
        monkeypatch.setattr(embedded, "SESSION_TIMEOUT_S", 0.5)
        with monkeypatch.context() as patch:
            patch.setattr(embedded.EmbeddedMembership, "_beat", lambda _: None)
            log.join("dead")
        alive = log.join("alive")
        assert eventually(lambda: len(alive.assignment()[1]) == 2)


def test_no_broker_is_an_error_with_the_cause():
    with pytest.raises(UnavailableError, match=r"no Kafka broker answered at 127.0.0.1:\d+ within 2 s.*(?i:refused)"):
        connect(f"127.0.0.1:{free_port()}", wait_s=2)


@pytest.mark.parametrize("address", ["", "broker", "broker:0", "broker:99999", "kafka://broker:9092", "a:1,", "file:"])
def test_a_bad_address_says_how_to_write_one(address):
    with pytest.raises(InputError, match="write"):
        connect(address)


def test_a_damaged_embedded_log_is_named(tmp_path):
    (tmp_path / "log.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(UnavailableError, match=r"log\.sqlite cannot be used"):
        connect(f"file:{tmp_path}")
