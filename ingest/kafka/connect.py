"""From an address to a transport."""

from pathlib import Path

from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.errors import InputError

__all__ = ["KafkaSettings", "connect"]


def connect(address: str, settings: KafkaSettings | None = None, wait_s: float = 30) -> Transport:
    """`host:port[,host:port...]` is Kafka, which gets `wait_s` to answer. `file:DIR` is the embedded log."""
    settings = settings or KafkaSettings()
    if address.startswith("file:"):
        from fabricscope.ingest.kafka.embedded import EmbeddedLog

        if not (folder := address.removeprefix("file:")):
            raise InputError("the address file: names no folder; write file:DIR")
        return EmbeddedLog(Path(folder).expanduser(), settings.retention)

    from fabricscope.ingest.kafka.producer import KafkaTransport

    return KafkaTransport(address, settings, wait_s)
