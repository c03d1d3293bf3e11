import base64
import os
import random
import struct
from contextlib import closing

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from fabricscope.ingest.kafka.base import Message, Partition
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.ingest.wire import Publisher, Topics, decode
from fabricscope.ingest.wire.message import MAX_EXPANSION, pack
from fabricscope.ingest.wire.publisher import partition_of
from fabricscope.model.tables import COLLECTIVES, LINKS, PROBES, QUEUES, REJECTS, SWITCH_SETTINGS
from fabricscope.model.units import SECOND
from tests.environment import REPOSITORY, cli
from tests.waiting import eventually

T0 = 1_767_225_600 * SECOND
HERE = Partition("f.queues", 2)
ROW = {"ts_ns": [T0], "device": ["leaf0"], "port": ["p1"], "queue": [3], "tx_bytes": [7]}


class Recorder:
    """A transport that only notes what it is given, in order."""

    def __init__(self):
        self.events = []

    def ensure_topics(self, partitions, permanent):
        return dict(partitions)

    def producer(self):
        return self

    def send(self, partition, value):
        self.events.append((partition, value))

    def flush(self):
        self.events.append(("flush", None))

    def frames(self):
        for partition, value in self.events:
            if value:
                table = Topics().table_of(partition.topic)
                yield partition, decode(table, {partition: [Message(0, value)]})[partition][table.name]


def published(batch):
    Publisher(recorder := Recorder()).publish(batch)
    return recorder


def queues(seconds, devices, ports=1):
    second, device, port = np.indices((seconds, devices, ports)).reshape(3, -1)
    frame = pl.DataFrame({"ts_ns": T0 + second * SECOND, "device": device, "port": port, "tx_bytes": second * port})
    return QUEUES.complete(frame.with_columns(device=pl.format("leaf{}", "device"), queue=3))


def envelope(stream, version=1, size=None):
    body = pa.compress(stream, "zstd", asbytes=True)
    return b"FSCP" + struct.pack("<BI", version, len(stream) if size is None else size) + body


def arrow(columns, **options):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def decoded(*values):
    return decode(QUEUES, {HERE: [Message(10 + index, value) for index, value in enumerate(values)]})[HERE]


def test_the_partition_hash_is_kafkas():
    # From the test vectors of Kafka's Java client, with the sign bit cleared as its partitioner does.
    vectors = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}
    assert [partition_of(key, 4093) for key in vectors] == [(value & 0x7FFFFFFF) % 4093 for value in vectors.values()]


def test_a_version_1_message_stays_readable():
    batch = decoded((REPOSITORY / "tests/fixtures/queues-v1.message").read_bytes())
    assert batch.keys() == {"queues"}
    assert batch["queues"].select("ts_ns", "device", "port", "queue", "tx_bytes", "pfc_rx_pause_ns").rows() == [
        (T0, "leaf0", "Ethernet1/1", 3, 2**62, None),
        (T0 + SECOND, "häst", "p1", 4, 0, 5),
    ]


def test_rows_keep_their_device_on_one_partition_in_time_order_and_partitions_advance_together():
    sent = queues(100, 40, 30).sample(fraction=1, shuffle=True, seed=1)
    probes = PROBES.complete(pl.DataFrame({"ts_ns": T0 + np.arange(100) * SECOND, "src": "a", "dst": "b"}))
    frames = list(published({"queues": sent, "probes": probes}).frames())
    received = pl.concat(frame for partition, frame in frames if partition.topic.endswith("queues"))
    assert_frame_equal(received, sent, check_row_order=False)
    assert len(frames) < 40
    reached = {partition: T0 for partition, _ in frames}
    assert len(reached) == 5
    for partition, frame in frames:
        assert frame["ts_ns"].is_sorted()
        assert frame["ts_ns"][0] >= reached[partition]
        reached[partition] = frame["ts_ns"][-1]
        assert max(reached.values()) - min(reached.values()) <= 22 * SECOND
        if "device" in frame.columns:
            assert {partition_of(device, 4) for device in frame["device"].unique()} == {partition.number}


def test_topology_is_flushed_before_telemetry_and_rejects_travel():
    links = LINKS.complete(pl.DataFrame({"a_device": ["a"], "a_port": ["1"], "b_device": ["b"], "b_port": ["1"]}))
    rejects = rejects_frame("in.csv", 4, "queue is empty", "x")
    recorder = published({"rejects": rejects, "queues": queues(1, 1), "links": links, "ports": pl.DataFrame()})
    order = [getattr(partition, "topic", partition) for partition, _ in recorder.events]
    assert order == ["fabricscope.links", "flush", "fabricscope.queues", "fabricscope.rejects"]
    assert_frame_equal(list(recorder.frames())[-1][1], rejects)


def test_a_collective_without_a_time_is_sent_too():
    rows = {"job": "j", "op": "all_reduce", "seq": [1, 2, 3], "rank": 0, "start_ns": [T0 + 1, None, T0]}
    ((_, frame),) = published({"collectives": COLLECTIVES.complete(pl.DataFrame(rows))}).frames()
    assert frame["seq"].to_list() == [3, 1, 2]


def test_messages_stay_under_kafkas_limit_and_a_row_that_cannot_is_a_reject():
    noise = [base64.b64encode(os.urandom(size)).decode() for size in [1000] * 3000 + [2_000_000]]
    settings = SWITCH_SETTINGS.complete(pl.DataFrame({"device": map(str, range(3001)), "pool": noise}))
    recorder = published({"switch_settings": settings})
    assert max(len(value or b"") for _, value in recorder.events) < 1_000_000
    *good, (_, rejects) = recorder.frames()
    assert_frame_equal(pl.concat(frame for _, frame in good), settings[:-1])
    assert rejects["reason"].to_list() == ["the row is too large for a message"]


def test_rows_that_compress_very_well_are_padded_and_still_read():
    same = QUEUES.complete(pl.DataFrame(ROW)).sample(8000, with_replacement=True)
    message = pack(same.to_arrow())
    assert len(message) * MAX_EXPANSION >= same.to_arrow().nbytes
    assert_frame_equal(decoded(message)["queues"], same)


def test_other_columns_and_other_types_are_read():
    newer = {**ROW, "future": [[1, 2]]}
    narrow = {
        **ROW,
        "ts_ns": pa.array([T0 // 1000], pa.timestamp("us", "UTC")),
        "device": pa.array(["leaf0"]).dictionary_encode(),
        "port": pa.array(["p1"], pa.string_view()),
        "queue": pa.array([3], pa.uint8()),
        "depth_bytes": pa.nulls(1),
    }
    batch = decoded(envelope(arrow(newer)), envelope(arrow(narrow)), envelope(arrow(ROW)))
    assert batch.keys() == {"queues"}
    assert_frame_equal(batch["queues"], pl.concat([QUEUES.complete(pl.DataFrame(ROW))] * 3))


def test_a_bad_row_is_named_by_offset_and_row_however_the_poll_falls():
    rows = {name: values * 3 for name, values in ROW.items()}
    good = envelope(arrow({**rows, "tx_bytes": pa.array([1, 2, 3], pa.uint64())}))
    bad = envelope(arrow({**rows, "tx_bytes": pa.array([4, 2**63, 6], pa.uint64())}))
    batch = decoded(good, bad, good)
    assert batch["queues"]["tx_bytes"].to_list() == [1, 2, 3, 4, 6, 1, 2, 3]
    assert batch["rejects"].select("source", "position").rows() == [("f.queues[2]", "offset 11 row 2")]
    alone = decode(QUEUES, {HERE: [Message(11, bad)]})[HERE]["rejects"]
    assert_frame_equal(alone.select(REJECTS.keys), batch["rejects"].select(REJECTS.keys))


def test_partitions_that_are_polled_together_keep_their_own_rows_and_rejects():
    def message(offset, *counts):
        rows = {name: values * len(counts) for name, values in ROW.items()}
        return Message(offset, envelope(arrow({**rows, "tx_bytes": list(counts)})), written_ns=offset)

    polled = {
        Partition("t", 0): [message(1, 10, -1), message(2, 11)],
        Partition("t", 1): [message(3, 20), Message(4, b"junk")],
        Partition("t", 2): [message(5, -1), message(6, -1, 30, -1)],
    }
    found = decode(QUEUES, polled, with_times=True).values()
    assert [one["queues"]["tx_bytes", "written_ns"].rows() for one in found] == [
        [(10, 1), (11, 2)],
        [(20, 3)],
        [(30, 6)],
    ]
    assert [one["rejects"]["source", "position"].rows() for one in found] == [
        [("t[0]", "offset 1 row 2")],
        [("t[1]", "offset 4")],
        [("t[2]", "offset 5 row 1"), ("t[2]", "offset 6 row 1"), ("t[2]", "offset 6 row 3")],
    ]


def repeated_text():
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 3000, pa.int8()), [os.urandom(10_000).hex()])
    return {"device": text}


POISON = {
    "empty": (b"", "not a fabricscope message"),
    "json": (b'{"device": "leaf0", "\xff": 1}', "not a fabricscope message"),
    "newer version": (envelope(arrow(ROW), version=2), "version 2 is unknown"),
    "cut short": (envelope(arrow(ROW))[:-20], "damaged"),
    "not arrow": (envelope(b"hello, world" * 3), "damaged"),
    "understated size": (envelope(bytes(10**7), size=1000), "damaged"),
    "huge": (envelope(bytes(10**7)), "would unpack to more"),
    "compressed buffers": (envelope(arrow(ROW, compression="zstd")), "must not compress"),
    "old metadata": (envelope(arrow(ROW, metadata_version=pa.ipc.MetadataVersion.V4)), "metadata version 5"),
    "endless nulls": (envelope(arrow({"device": pa.nulls(10**8)})), "would unpack to more"),
    "repeated text": (envelope(arrow(repeated_text())), "would unpack to more"),
    "many batches": (envelope(arrow({"device": pa.chunked_array([[os.urandom(8).hex()] for _ in range(300)])})), "256"),
    "invalid text": (envelope(arrow(ROW).replace(b"leaf0", b"le\xff\xfe0")), "damaged"),
    "nested": (envelope(arrow({**ROW, "port": [["p1"]]})), "port has the Arrow type list"),
    "another table": (envelope(arrow({"job": ["j"]})), "no column of the table queues"),
    "column twice": (envelope(arrow({**ROW, "devicf": ["x"]}).replace(b"devicf", b"device")), "a column twice"),
}


@pytest.mark.parametrize("case", POISON)
def test_poison_is_a_reject_and_its_neighbours_are_read(case):
    message, reason = POISON[case]
    good = envelope(arrow(ROW))
    batch = decoded(good, message, good)
    assert batch["queues"].height == 2
    assert batch["rejects"].schema == REJECTS.schema
    ((source, position, said),) = batch["rejects"].select("source", "position", "reason").rows()
    assert (source, position) == ("f.queues[2]", "offset 11")
    assert reason in said


def test_no_damage_to_the_arrow_data_raises_or_goes_unaccounted():
    rng = random.Random(0)
    stream = arrow({**ROW, "device": pa.array(["leaf0"]).dictionary_encode()})
    damaged = []
    for _ in range(600):
        copy = bytearray(stream)
        copy[rng.randrange(len(copy))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        damaged.append(envelope(bytes(copy)))
    batch = decoded(*damaged)
    assert batch["queues"].schema == QUEUES.schema
    assert batch["rejects"].height > 100
    # Damage that sets a length to zero leaves a sound message with no rows.
    assert 570 < batch["queues"].height + batch["rejects"].height <= 600


def test_send_publishes_a_capture_with_its_topology(kafka, kafka_settings, tmp_path):
    (capture := tmp_path / "capture").mkdir()
    queues(3, 8).write_parquet(capture / "queues.parquet")
    (tmp_path / "links.csv").write_text("a_device,a_port,b_device,b_port\nleaf0,0,leaf1,0\nleaf2,,leaf3,0\n")
    (tmp_path / "config.yaml").write_text(f"kafka: {{topic_prefix: {kafka_settings.topic_prefix}, partitions: 3}}")
    done = cli("send", capture, "--kafka", kafka, "--topology", "links.csv", "--config", "config.yaml", cwd=tmp_path)
    assert "1 link, 24 queues" in done.stdout
    assert "Sent as rejects, each with its reason: 1." in done.stderr

    topics, rows = Topics(kafka_settings), {}
    with closing(connect(kafka)) as transport:
        assert topics.ensure(transport)[topics.of(QUEUES)] == 3
        with closing(transport.consumer(topics.telemetry, kafka_settings.consumer_group, "test")) as consumer:
            for partition in eventually(lambda: consumer.assignment()[1]):
                consumer.seek(partition, 0)

            def all_read():
                for partition, messages in consumer.poll(0.1).items():
                    for name, frame in decode(topics.table_of(partition.topic), {partition: messages})[
                        partition
                    ].items():
                        rows[name] = rows.get(name, 0) + frame.height
                return all(consumer.position(partition) == end for partition, end in consumer.end_offsets().items())

            eventually(all_read)
    assert rows == {"links": 1, "queues": 24, "rejects": 1}
