import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest.mock import ANY

import pytest

from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.broker import LocalBroker
from fabricscope.ingest.kafka.broker.java import kafka_jars
from fabricscope.ingest.kafka.connect import connect
from fabricscope.model.errors import InputError, UnavailableError
from tests.environment import CLI, free_port, require
from tests.waiting import eventually


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Leaves on the PATH only the scripts that a test writes, and empties the cache of jars."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAVA_HOME", raising=False)

    def write(**scripts):
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
            (folder / name).chmod(0o755)

    return write


JAVA_17 = "echo 'openjdk version \"17.0.15\"' >&2"


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ({}, "needs java.*apt install default-jre-headless"),
        ({"java": "echo 'java version \"1.8.0_402\"' >&2"}, "is Java 8, which is too old"),
        ({"java": JAVA_17}, "needs mvn.*apt install maven"),
        ({"java": JAVA_17, "mvn": "echo '[ERROR] no route'; exit 1"}, "Maven could not fetch Kafka.*no route"),
    ],
)
def test_a_missing_program_says_what_to_install(programs, tmp_path, scripts, message):
    programs(**scripts)
    with pytest.raises(UnavailableError, match=message):
        LocalBroker(0, tmp_path / "data").start()
    assert not list(tmp_path.glob("cache/fabricscope/kafka-*"))


def test_starts_at_the_same_moment_fetch_the_jars_once(programs, tmp_path):
    programs(mvn='for last; do :; done; sleep 0.2; mkdir "${last#*=}"; touch "${last#*=}/kafka.jar"')
    said = []
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(kafka_jars, [said.append] * 3))
    assert len(said) == 1
    assert (folder / "kafka.jar").exists()


def test_a_port_that_is_taken_and_a_folder_that_is_a_file(programs, tmp_path):
    programs(java=JAVA_17)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UnavailableError, match="choose another port"):
        LocalBroker(taken.getsockname()[1], tmp_path / "data").start()
    with pytest.raises(InputError, match="cannot keep the broker's data"):
        LocalBroker(0, tmp_path / "bin" / "java").start()


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["parent", "group"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_tethered_child_dies_with_its_parent(tmp_path, kill, number):
    port = free_port()
    child = f"import socket, time; server = socket.create_server(('127.0.0.1', {port})); time.sleep(100)"
    script = (
        "import pathlib, signal, sys, time; from fabricscope.ingest.kafka.broker.tether import tethered\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "with tethered([sys.executable, '-c', sys.argv[1]], pathlib.Path('log')): print(flush=True); time.sleep(100)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-c", script, child], cwd=tmp_path, start_new_session=True, **pipes
    ) as parent:
        parent.stdout.readline()
        eventually(lambda: listens(port))
        kill(parent.pid, number)
    eventually(lambda: not listens(port))


def test_the_command_stops_cleanly_and_clients_carry_on_after_a_restart(tmp_path):
    require("java", "mvn")
    port, data, partition = free_port(), tmp_path / "dätä \\ 🙂", Partition("t", 0)
    command = [*CLI, "broker", "--port", str(port), "--data", data]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert any("Kafka is ready" in line for line in process.stderr)
            with pytest.raises(UnavailableError, match="another broker is using"):
                LocalBroker(0, data).start()
            transport = connect(f"127.0.0.1:{port}")
            transport.ensure_topics({"t": 1})
            topic_id, producer, consumer = (
                transport.topic_id("t"),
                transport.producer(),
                transport.consumer(["t"], "g", "m"),
            )
            eventually(lambda: consumer.assignment()[1])
            consumer.seek(partition, 0)
            producer.send(partition, b"before")
            producer.flush()
            assert eventually(lambda: consumer.poll(0.1)) == {partition: [(0, b"before", ANY)]}
            process.terminate()
            assert (process.wait(), process.stderr.read()) == (0, "")
            with pytest.raises(ProcessLookupError):
                os.killpg(process.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    assert consumer.poll(0.2) == {}
    with pytest.raises(UnavailableError):
        consumer.end_offsets()
    producer.send(partition, b"while down")
    with LocalBroker(port, data), closing(transport), closing(producer), closing(consumer):
        producer.flush()
        assert eventually(lambda: consumer.poll(0.1)) == {partition: [(1, b"while down", ANY)]}
        assert consumer.end_offsets() == {partition: 2}
        assert transport.topic_id("t") == topic_id
