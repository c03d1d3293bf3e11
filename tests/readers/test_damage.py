"""Truncated, garbled and oversized input: a message or a reject, and never a crash."""

import gzip
import io
import json
import os
import random

import polars as pl
import pytest

from fabricscope.ingest.readers import ReaderSettings, registry
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.model.derived_tables import STORED
from fabricscope.model.errors import InputError
from tests.readers.examples import EXAMPLES, QUEUES
from tests.readers.harness import SNAPSHOT, T0, octets, read, write

# FUZZ_ROUNDS=2000 searches further; the seeds stay the same.
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "20"))
GIVEN = SNAPSHOT | {"interface": "eth2"}
NOISE = [
    b"\0",
    b"\xff",
    b'"',
    b"\\",
    b"\n",
    b",",
    b"{",
    b"[",
    b"-",
    b":",
    b" ",
    b"9" * 30,
    b"e99",
    b"\\ud800",
    "²".encode(),
]
STRANGE = [None, True, -1, 0, 2**70, 1e308, "", "x", "NaN", "1e999999", "\ud800", [], [[]], [None], {}, {"a": {"b": 1}}]


def parquet():
    pl.read_csv(QUEUES.encode()).write_parquet(file := io.BytesIO())
    return file.getvalue()


INPUTS = {name: text if isinstance(text, bytes) else text.encode() for name, (_, text) in EXAMPLES.items()}
INPUTS |= {"queues.parquet": parquet(), "queues.csv.gz": gzip.compress(QUEUES.encode(), mtime=0)}


def garbled(data, rng):
    if data[:1] in b"{[" and rng.random() < 0.6:
        try:
            documents = [json.loads(data)]
        except ValueError:
            documents = [json.loads(line) for line in data.splitlines()]
        return "\n".join(json.dumps(retyped(document, rng)) for document in documents).encode()
    for _ in range(rng.randint(1, 3)):
        at, span = rng.randrange(len(data) + 1), rng.randint(1, 12)
        data = rng.choice(
            [
                data[:at],
                data[:at] + data[at + span :],
                data[:at] + rng.choice(NOISE) + data[at:],
                data[:at] + rng.randbytes(1) + data[at + 1 :],
                data[: at + span] + data[at:],
            ]
        )
    return data


def retyped(value, rng):
    """Still JSON, with one part missing or of another type."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(STRANGE)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = retyped(value[key], rng)
    return value


def assert_sound(batch):
    for name, frame in batch.items():
        assert list(frame.schema.items()) == list(STORED[name].schema.items())[: frame.width]
        assert not any(frame[key].has_nulls() for key in STORED[name].names("key"))
        assert all((frame[counter] >= 0).all() for counter in STORED[name].names("counter"))


@pytest.mark.parametrize("name", INPUTS)
def test_no_reader_crashes_on_a_garbled_file(tmp_path, name):
    for seed in range(ROUNDS):
        file = write(tmp_path, name, garbled(INPUTS[name], random.Random(f"{name} {seed}")))
        try:
            tables, message = read(file, **GIVEN).tables, str(file)
        except InputError as error:
            tables, message = {}, str(error)
        assert_sound(tables)
        assert str(file) in message, seed


@pytest.mark.parametrize(
    "name", ["events", "neighbours", "notifications", "metrics", "lines", "inspector", "queues.jsonl"]
)
def test_no_message_stops_a_stream(name):
    batches = []
    session = Session(ReaderSettings(), batches.append, streaming=True)
    reading = InputReading(session, "topic[0]")
    for reading.position in range(10 * ROUNDS):
        registry.read_message(garbled(INPUTS[name], random.Random(f"{name} {reading.position}")), reading)
    registry.read_message(json.dumps(octets(7, source="last")).encode(), reading)
    reading.flush()
    session.finish()
    for batch in batches:
        assert_sound(batch)
    assert reading.report.rejected
    assert any("last" in batch["ports"]["device"] for batch in batches if "ports" in batch)


def test_a_broken_line_costs_only_itself(tmp_path):
    lines = [json.dumps(octets(n, T0 + n)) for n in range(4)]
    lines[1], lines[3] = lines[1][:60], lines[3][:-1]
    result = read(write(tmp_path, "events", "\n".join(lines)))
    assert (result["ports"]["tx_bytes"].to_list(), result["rejects"]["position"].to_list()) == ([0, 2], ["2", "4"])


def test_a_cut_archive_gives_its_whole_rows_and_a_note(tmp_path):
    text = "ts_ns,device,port,queue,tx_bytes\n" + "".join(f"{T0 + n},a,p,3,123456789\n" for n in range(5000))
    result = read(write(tmp_path, "queues.csv.gz", gzip.compress(text.encode())[:-2000]))
    assert (set(result["queues"]["tx_bytes"]), "breaks off" in result.notes) == ({123456789}, True)


@pytest.mark.parametrize(
    ("content", "limits", "name"),
    [
        (lambda: gzip.compress(b"\n" * 10**6) * 10_000, {}, "expansion"),
        (lambda: QUEUES + "x" * 2000 + "\n", {"message_bytes": 1000}, "message_bytes"),
        (lambda: '{"traceEvents": [\n' + "1,\n" * 1000 + "1]}", {"document_bytes": 1000}, "document_bytes"),
        (lambda: "[" * 100_000, {}, "nesting"),
        (lambda: '{"updates":[{"values":{"a":' + '{"a":' * 70 + "1" + "}" * 72 + "]}", {}, "nesting"),
        (lambda: [octets(1, port=str(n)) for n in range(11)], {"series": 10}, "series"),
    ],
    ids=["bomb", "line", "document", "brackets", "values", "series"],
)
def test_beyond_a_limit_is_refused_by_its_name(tmp_path, content, limits, name):
    content = content()
    if name == "expansion":
        content = gzip.compress(QUEUES.encode()) + content
    with pytest.raises(InputError, match=f"readers.limits.{name}"):
        read(write(tmp_path, "input", content), limits=limits)


def test_a_message_beyond_a_limit_is_a_reject():
    batches = []
    reading = InputReading(Session(ReaderSettings(limits={"message_bytes": 10**4}), batches.append, True), "topic[0]")
    for value in (b" " * 10**5, b"[" * 5000, b"\x0a\xff\xfe"):
        registry.read_message(value, reading)
    reading.flush()
    reasons = batches[0]["rejects"]["reason"]
    assert [word in reason for word, reason in zip(("message_bytes", "nesting", "not text"), reasons, strict=True)] == [
        True
    ] * 3
