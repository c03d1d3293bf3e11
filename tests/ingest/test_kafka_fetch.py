"""Fetches that are kept whole must give what kafka-python's own records give."""

import random
import struct
import uuid
from contextlib import closing

import pytest
from crc32c import crc32c
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.admin import ConfigResource
from kafka.net import KafkaTCPTransport
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from fabricscope.ingest.kafka import fetch as kafka_fetch
from fabricscope.ingest.kafka import record_batches
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.kafka.record_batches import split
from tests.waiting import eventually

# Value, key and headers. The lengths take one, two and three bytes to write.
RECORDS = [
    (b"plain", None, []),
    (None, b"tombstone", []),
    (b"", b"", [("trace", b"x" * 200), ("empty", b"")]),
    (b"\x80" * 70, b"k" * 300, [("é", b"\xff")]),
    (bytes(range(256)) * 40, None, []),
]


@pytest.fixture
def partition(kafka):
    topic = f"t{uuid.uuid4().hex}"
    with closing(connect(kafka)) as transport:
        transport.ensure_topics({topic: 1})
    return Partition(topic, 0)


def ours(kafka, partition, start):
    """Up to the partition's end, with the library's own parser out of reach."""
    with (
        closing(connect(kafka)) as transport,
        closing(transport.reader()) as reader,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.delattr(DefaultRecordBatch, "_read_msg")
        reader.seek(partition, start)
        found, ends = [], reader.end_offsets([partition])
        eventually(lambda: found.extend(reader.poll(0.1).get(partition, ())) or reader.positions() == ends)
    return found


def theirs(kafka, partition):
    with closing(KafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest", fetch_max_wait_ms=10)) as client:
        client.assign([one := TopicPartition(*partition)])
        found, end = [], client.end_offsets([one])[one]
        eventually(lambda: found.extend(client.poll(100).get(one, ())) or client.position(one) == end)
    return [(record.offset, record.value or b"") for record in found]


def test_every_codec_and_kind_of_record_from_the_middle_of_a_batch(kafka, partition, monkeypatch):
    for codec in (None, "gzip", "snappy", "lz4", "zstd"):
        with closing(KafkaProducer(bootstrap_servers=kafka, compression_type=codec, linger_ms=10_000)) as producer:
            for value, key, headers in RECORDS:
                producer.send(partition.topic, value, key, headers)
            producer.flush()
    sent = list(enumerate([value or b"" for value, _, _ in RECORDS] * 5))
    assert ours(kafka, partition, 2) == sent[2:]
    monkeypatch.setattr(record_batches, "MOST_UNPACKED_BYTES", 1)
    assert ours(kafka, partition, 7) == sent[7:]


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
    assert (found, theirs(kafka, partition)) == ([(0, b"kept")], [(0, b"kept"), (2, b"aborted")])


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
    assert found[2].offset > 3
    assert ours(kafka, partition, 3)[0].offset > 3


def batch(base):
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**20)
    for delta, (value, key, headers) in enumerate(RECORDS[:4]):
        builder.append(delta, 1000 * delta, key, value, headers)
    return struct.pack(">q", base) + bytes(builder.build())[8:]


def taken(fetched):
    return kafka_fetch._WholeRecords(0, TopicPartition("t", 0), MemoryRecords(fetched))


def test_a_last_batch_that_is_cut_short_is_left_for_the_next_fetch():
    for length in (0, 5, 12, 70):
        messages, next_offset, _ = split(batch(0) + batch(4)[:length], 0)
        assert (messages.offsets.tolist(), next_offset) == ([0, 1, 2, 3], 4)


def test_a_wrong_checksum_is_an_error_after_the_sound_batches():
    records = taken(batch(0) + batch(4).replace(b"plain", b"plane"))
    assert [message.offset for message in kafka_fetch.messages_of(records.take())] == [0, 1, 2, 3]
    with pytest.raises(errors.CorruptRecordError, match="crc"):
        records.take()


def test_the_format_before_kafka_0_11_is_still_read():
    builder = LegacyRecordBatchBuilder(1, 0, 2**20)
    builder.append(0, 0, None, b"old")
    assert kafka_fetch.messages_of(taken(bytes(builder.build())).take()) == [(0, b"old")]


def test_a_malformed_batch_with_a_right_checksum_never_points_outside_itself():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        damaged = bytearray(batch(0))
        damaged[rng.choice([22, rng.randrange(57, 90), rng.randrange(57, len(damaged))])] = rng.randrange(256)
        damaged[17:21] = struct.pack(">I", crc32c(damaged[21:]))
        if (fetched := split(bytes(damaged), 0)) is None:
            refused += 1
        else:
            found = fetched.messages
            assert ((found.starts >= 0) & (found.starts <= found.stops) & (found.stops < len(found.data))).all()
    assert refused > 500


def test_the_library_reads_its_sockets_through_us(kafka, monkeypatch):
    assert KafkaTCPTransport._sock_recv is kafka_fetch._receive
    calls = []
    monkeypatch.setattr(KafkaTCPTransport, "_sock_recv", lambda self: calls.append(1) or kafka_fetch._receive(self))
    connect(kafka).close()
    assert calls
