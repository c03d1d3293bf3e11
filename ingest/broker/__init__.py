"""A real Apache Kafka on loopback, for demos, tests and a single machine."""

from ingest.broker.local import LocalBroker

__all__ = ["LocalBroker"]
