"""From an address to a transport."""

from pathlib import Path

from fabricmodel.errors import InputError
from ingest.transport.base import Transport
from ingest.transport.settings import KafkaSettings

__all__ = ["KafkaSettings", "connect"]


def connect(address: str, settings: KafkaSettings | None = None, wait_s: float = 30) -> Transport:
    """`host:port[,host:port...]` is Kafka, which gets `wait_s` to answer. `file:DIR` is the embedded log."""
    settings = settings or KafkaSettings()
    if address.startswith("file:"):
        from ingest.transport.embedded import EmbeddedLog

        if not (folder := address.removeprefix("file:")):
            raise InputError("the address file: names no folder; write file:DIR")
        return EmbeddedLog(Path(folder).expanduser(), settings.retention)

    from ingest.transport.kafka import KafkaTransport

    return KafkaTransport(address, settings, wait_s)
