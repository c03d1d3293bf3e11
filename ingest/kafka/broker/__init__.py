"""A real Apache Kafka on loopback, for demos, tests and a single machine."""

from fabricscope.ingest.kafka.broker.local import LocalBroker

__all__ = ["LocalBroker"]
