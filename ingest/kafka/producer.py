"""Apache Kafka as the transport: topics and the producer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kafka import KafkaAdminClient, errors
from kafka import KafkaProducer as Client

from fabricscope.ingest.kafka.base import POLL_BYTES, Partition, Transport
from fabricscope.ingest.kafka.client import Cluster
from fabricscope.ingest.kafka.consumer import KafkaMembership, KafkaReader
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.units import MS

Result = TypeVar("Result")

_IN_FLIGHT_BYTES = 32 * 2**20
_DELIVERY_S = 60


class KafkaTransport(Transport):
    def __init__(self, address: str, settings: KafkaSettings, wait_s: float) -> None:
        self._cluster, self._wait_s, self._lock = Cluster(address, settings), wait_s, threading.Lock()
        options = self._cluster.options()
        with self._cluster.connecting(wait_s):
            self._admin = KafkaAdminClient(**options, bootstrap_timeout_ms=int(wait_s * 1000))

    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        def attempt() -> dict[str, int]:
            found = self._describe(list(partitions))
            # Only missing topics are asked for, so that a user without the right to create them can still run.
            if missing := {topic: count for topic, count in partitions.items() if topic not in found}:
                self._create(missing, permanent)
                self._admin.wait_for_topics(list(missing))
                found = self._describe(list(partitions))
            if unseen := partitions.keys() - found.keys():
                raise errors.UnknownTopicOrPartitionError(", ".join(unseen))
            return {topic: len(found[topic]["partitions"]) for topic in partitions}

        return self._retry("create topics", attempt)

    def topic_id(self, topic: str) -> str:
        found = self._retry(f"look up the topic {topic}", lambda: self._describe([topic]))
        if topic not in found:
            raise UnavailableError(f"Kafka at {self._cluster.address} has no topic {topic}")
        return str(found[topic].get("topic_id"))

    def producer(self) -> "KafkaProducer":
        return KafkaProducer(self._cluster)

    def reader(self, poll_bytes: int = POLL_BYTES) -> KafkaReader:
        return KafkaReader(self._cluster, poll_bytes)

    def join(self, topics: Sequence[str], group: str, member: str) -> KafkaMembership:
        return KafkaMembership(self._cluster, topics, group, member)

    def close(self) -> None:
        self._admin.close()

    def _describe(self, topics: list[str]) -> dict[str, Any]:
        """The topics that exist."""
        found = {}
        for topic in self._admin.describe_topics(topics):
            problem = errors.for_code(topic["error_code"])
            if problem is errors.NoError:
                found[topic["name"]] = topic
            elif problem is not errors.UnknownTopicOrPartitionError:
                raise problem(topic["name"])
        return found

    def _create(self, partitions: Mapping[str, int], permanent: Collection[str]) -> None:
        settings = self._cluster.settings
        forever = {"retention.ms": "-1", "retention.bytes": "-1"}
        expiring = {"retention.ms": str(settings.retention // MS)}
        wanted = {
            topic: {
                "num_partitions": count,
                "replication_factor": settings.replication_factor or -1,
                "configs": {"cleanup.policy": "delete", **(forever if topic in permanent else expiring)},
            }
            for topic, count in partitions.items()
        }
        for topic in self._admin.create_topics(wanted, raise_errors=False)["topics"]:
            problem = errors.for_code(topic["error_code"])
            if issubclass(problem, errors.RetriableError):
                raise problem(topic["name"])
            if problem not in (errors.NoError, errors.TopicAlreadyExistsError):
                reason = topic.get("error_message") or problem.__name__
                raise InputError(f"Kafka at {self._cluster.address} would not create {topic['name']}: {reason}")

    def _retry(self, doing: str, attempt: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + self._wait_s
        with self._lock, self._cluster.errors(doing):
            while True:
                try:
                    return attempt()
                except errors.RetriableError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)


class KafkaProducer:
    """Idempotent, so that a retry across a broker's restart neither repeats nor reorders a message."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pending: deque[tuple[Any, Partition, int]] = deque()
        self._pending_bytes = 0
        with cluster.errors("connect"):
            self._client = Client(
                **cluster.options(),
                allow_auto_create_topics=False,
                delivery_timeout_ms=_DELIVERY_S * 1000,
                max_block_ms=_DELIVERY_S * 1000,
                # Several in flight can overtake each other when a new partition refuses the first.
                max_in_flight_requests_per_connection=1,
                metrics_enabled=False,
            )

    def send(self, partition: Partition, value: bytes, key: bytes | None = None) -> None:
        # kafka-python queues without limit.
        while self._pending and (self._pending_bytes > _IN_FLIGHT_BYTES or self._pending[0][0].is_done):
            self._settle_oldest()
        with self._cluster.errors(f"write to {partition}"):
            try:
                future = self._client.send(partition.topic, value, key, partition=partition.number)
            except ValueError as error:
                raise errors.UnknownTopicOrPartitionError(str(error)) from None
        self._pending.append((future, partition, len(value)))
        self._pending_bytes += len(value)

    def flush(self) -> None:
        while self._pending:
            self._settle_oldest()

    def close(self) -> None:
        with suppress(errors.KafkaError):
            self._client.close(timeout=2)

    def _settle_oldest(self) -> None:
        future, partition, size = self._pending.popleft()
        self._pending_bytes -= size
        try:
            with self._cluster.errors(f"write to {partition}"):
                future.get(_DELIVERY_S + 5)
        except UnavailableError:
            # One error stands for all that was queued: the caller cannot count on any of it.
            self._pending.clear()
            self._pending_bytes = 0
            raise
