"""Where the agent's lines of JSON go: a file for each rank, or a Kafka topic that the service relays."""

import atexit
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fabricscope.agent.settings import Settings

# A full disk would cost the job its checkpoints, so a rank keeps two files of this size at most.
FILE_BYTES = 64 * 2**20
_CONFIRMED_WITHIN_S = 30
_OPTIONS = {"acks": "all", "compression_type": "gzip", "max_block_ms": 5000}
_NO_TOPIC = "no broker lists the topic. The service creates those that its readers.topics names"


class FileSink:
    def __init__(self, folder: Path, job: str, attempt: int, rank: int) -> None:
        self._path = folder / re.sub(r"^\.|[^\w.-]", "_", job)[:60] / f"rank{rank}-{attempt}.jsonl"
        self._torn = False

    def __str__(self) -> str:
        return str(self._path)

    def write(self, lines: bytes) -> None:
        """Closing the file each time is what shows the lines to other hosts of a network file system."""
        if self._torn or not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
        elif self._path.stat().st_size >= FILE_BYTES:
            self._path.replace(f"{self._path}.1")
        with self._path.open("ab") as file:
            torn, self._torn = self._torn, True
            file.write(b"\n" * torn + lines)
        self._torn = False


class KafkaSink:
    def __init__(self, settings: Settings, job: str, at_exit: Callable[[], None]) -> None:
        self._settings, self._key, self._at_exit = settings, job.encode(errors="replace"), at_exit
        self._producer: Any = None

    def __str__(self) -> str:
        return f"the topic {self._settings.topic} at {self._settings.kafka}"

    def write(self, lines: bytes) -> None:
        from kafka import KafkaProducer
        from kafka.errors import KafkaTimeoutError

        if self._producer is None:
            options = _OPTIONS | self._settings.kafka_options
            self._producer = KafkaProducer(bootstrap_servers=str(self._settings.kafka).split(","), **options)
            # The client closes itself at exit, and what was registered last runs first.
            atexit.register(self._at_exit)
        try:
            sent = self._producer.send(self._settings.topic, lines, self._key)
        except KafkaTimeoutError:
            raise TimeoutError(_NO_TOPIC) from None
        sent.get(_CONFIRMED_WITHIN_S)
