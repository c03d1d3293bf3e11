"""Topics whose offsets have gaps."""

import uuid
from contextlib import closing
from unittest.mock import ANY

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource

from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.connect import connect
from tests.waiting import eventually


@pytest.fixture
def partition(kafka):
    topic = f"t{uuid.uuid4().hex}"
    with closing(connect(kafka)) as transport:
        transport.ensure_topics({topic: 1})
    return Partition(topic, 0)


def ours(kafka, partition, start):
    with closing(connect(kafka)) as transport, closing(transport.reader()) as reader:
        reader.seek(partition, start)
        found, ends = [], reader.end_offsets([partition])
        eventually(lambda: found.extend(reader.poll(0.1).get(partition, ())) or reader.positions() == ends)
    return [message[:2] for message in found]


def theirs(kafka, partition):
    with closing(KafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest", fetch_max_wait_ms=10)) as client:
        client.assign([one := TopicPartition(*partition)])
        found, end = [], client.end_offsets([one])[one]
        eventually(lambda: found.extend(client.poll(100).get(one, ())) or client.position(one) == end)
    return [(record.offset, record.value or b"") for record in found]


def test_markers_and_aborted_transactions_move_the_position_and_give_no_message(kafka, partition):
    with closing(KafkaProducer(bootstrap_servers=kafka, transactional_id=partition.topic)) as producer:
        producer.init_transactions()
        for value, end in ((b"kept", producer.commit_transaction), (b"aborted", producer.abort_transaction)):
            producer.begin_transaction()
            producer.send(partition.topic, value)
            producer.flush()
            end()
    with closing(connect(kafka)) as transport, closing(transport.reader()) as reader:
        eventually(lambda: reader.end_offsets([partition]) == {partition: 4})
        reader.seek(partition, 0)
        found = []
        eventually(lambda: found.extend(reader.poll(0.1).get(partition, ())) or reader.positions() == {partition: 4})
    assert (found, theirs(kafka, partition)) == ([(0, b"kept", ANY)], [(0, b"kept"), (2, b"aborted")])


def test_a_compacted_topic_has_gaps(kafka, partition):
    compacted = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    with closing(KafkaAdminClient(bootstrap_servers=kafka)) as admin:
        admin.alter_configs([ConfigResource("topic", partition.topic, compacted)])
        admin.alter_configs([ConfigResource("broker", "1", {"log.cleaner.backoff.ms": "200"})])
    with closing(KafkaProducer(bootstrap_servers=kafka, linger_ms=10_000)) as producer:

        def send(*keys):
            for key in keys:
                producer.send(partition.topic, key, key)
            producer.flush()

        send(b"a", b"x", b"b", b"x")
        # The cleaner leaves the newest segment alone.
        eventually(lambda: send(b"x") or theirs(kafka, partition)[2][0] > 3)
    assert (found := ours(kafka, partition, 0))[:2] == [(0, b"a"), (2, b"b")]
    assert found[2][0] > 3
    assert ours(kafka, partition, 3)[0][0] > 3
