"""Starts and stops one KRaft node, which is both broker and controller."""

import base64
import fcntl
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from fabricscope.ingest.kafka.broker.java import find_java, kafka_jars
from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.model.errors import InputError, UnavailableError

HOST = "127.0.0.1"
_START_S = 180
_STARTED = "Kafka Server started"
_JVM = (
    "-Xmx1g",
    # The optimising compiler and a concurrent collector cost more CPU than they save a broker that only moves bytes.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ssXXX",
)
_SINGLE_NODE = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "CLIENT",
    "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": "0",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    # Both shorten a start: a node is fenced until its second heartbeat, and after a crash until its session ends.
    "broker.heartbeat.interval.ms": "250",
    "broker.session.timeout.ms": "6000",
    "log.cleaner.dedupe.buffer.size": str(2**23),
    "log.segment.bytes": str(2**27),
}


class LocalBroker:
    """A context manager. Port 0 picks a free one. `properties` override Kafka's settings."""

    def __init__(
        self,
        port: int,
        data_dir: Path | str,
        properties: Mapping[str, str] | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.port, self.data_dir = port, Path(data_dir).absolute()
        self.log = self.data_dir / "local-broker.log"
        self._properties, self._progress = properties or {}, progress
        self._running = ExitStack()

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the broker serves clients. It may be started again after `stop`."""
        java = find_java()
        with ExitStack() as running:
            self._claim_folder(running)
            self.port = _free_port(self.port)
            jvm = [java, *_JVM, "-cp", str(kafka_jars(self._progress) / "*")]
            config = self._configure()
            if not (self.data_dir / "topics" / "meta.properties").exists():
                self._format(jvm, config)
            self._process = running.enter_context(tethered([*jvm, "kafka.Kafka", str(config)], self.log))
            self._await_start()
            self._running = running.pop_all()

    def wait(self) -> None:
        """Blocks while the broker runs, and raises if it fails."""
        # 143 is how a JVM ends after SIGTERM, which a supervisor may send to the whole process group.
        if (status := self._process.wait()) < 0:
            raise UnavailableError(f"the local Kafka broker was killed by signal {-status}; its log is {self.log}")
        if status not in (0, 143):
            raise self._failure("stopped by itself")

    def stop(self) -> None:
        self._running.close()

    def _claim_folder(self, running: ExitStack) -> None:
        if "," in str(self.data_dir):
            raise InputError(f"Kafka cannot keep its data in {self.data_dir}: choose a path without a comma")
        try:
            self.data_dir.mkdir(parents=True, exist_ok=True)
            lock = running.enter_context((self.data_dir / "local-broker.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(f"another broker is using {self.data_dir}: stop it, or use another folder") from None
        except OSError as error:
            raise InputError(f"cannot keep the broker's data in {self.data_dir}: {error.strerror}") from None

    def _configure(self) -> Path:
        while (controller := f"{HOST}:{_free_port(0)}") == self.address:
            pass
        properties = {
            **_SINGLE_NODE,
            "listeners": f"CLIENT://{self.address},CONTROLLER://{controller}",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": str(self.data_dir / "topics"),
            **self._properties,
        }
        path = self.data_dir / "local-broker.properties"
        path.touch(0o600)
        path.write_text("".join(f"{key}={_escaped(value)}\n" for key, value in properties.items()))
        return path

    def _format(self, jvm: list[str], config: Path) -> None:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        command = [*jvm, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", f"--config={config}"]
        with tethered(command, self.log) as tool:
            if tool.wait():
                raise self._failure("could not format its folder")

    def _await_start(self) -> None:
        deadline = time.monotonic() + _START_S
        while _STARTED not in self.log.read_text(errors="replace"):
            if time.monotonic() > deadline:
                raise self._failure(f"did not start within {_START_S} s")
            try:
                self._process.wait(0.05)
            except subprocess.TimeoutExpired:
                continue
            raise self._failure("did not start")

    def _failure(self, what: str) -> UnavailableError:
        lines = self.log.read_text(errors="replace").splitlines()
        causes = [line for line in lines if ("Exception" in line or "Error" in line) and not line.startswith("\t")]
        cause = (causes or lines or ["it gave no reason"])[-1]
        return UnavailableError(f"the local Kafka broker {what}: {cause[:300]}\nIts log is {self.log}")


def _free_port(port: int) -> int:
    try:
        with socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise UnavailableError(f"cannot listen on {HOST}:{port}: {cause}; choose another port") from None


def _escaped(value: str) -> str:
    """Java reads properties as Latin-1, with backslash escapes of UTF-16 units."""
    return "".join(
        char
        if " " <= char <= "~" and char != "\\"
        else "\\u" + char.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
        for char in value
    )
