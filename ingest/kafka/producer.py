"""Apache Kafka as the transport: topics and the producer."""

import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import NewTopic

from fabricscope.ingest.kafka.base import POLL_BYTES, Partition, Transport
from fabricscope.ingest.kafka.cluster import Cluster
from fabricscope.ingest.kafka.consumer import KafkaMembership, KafkaReader
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.units import MS

_PASSING = (KafkaError._TIMED_OUT, KafkaError._TRANSPORT, KafkaError.REQUEST_TIMED_OUT, KafkaError.NOT_CONTROLLER)
_PRODUCING = {
    # So that a retry across a broker's restart neither repeats nor reorders a message.
    "enable.idempotence": True,
    # Several in flight can overtake each other when a new partition refuses the first.
    "max.in.flight": 1,
    "delivery.timeout.ms": 60_000,
    "delivery.report.only.error": True,
    "message.max.bytes": 2**20,
    "queue.buffering.max.kbytes": 32 * 1024,
    "linger.ms": 1,
}


class KafkaTransport(Transport):
    def __init__(self, address: str, settings: KafkaSettings, wait_s: float) -> None:
        self._cluster, self._wait_s = Cluster(address, settings, wait_s), wait_s

    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        deadline = time.monotonic() + self._wait_s
        while (found := self._describe(list(partitions))).keys() < partitions.keys():
            # Only missing topics are asked for, so that a user without the right to create them can still run.
            missing = {topic: count for topic, count in partitions.items() if topic not in found}
            if time.monotonic() > deadline:
                raise UnavailableError(f"could not create {', '.join(missing)} at {self._cluster.address} in time")
            self._create(missing, permanent)
            time.sleep(0.05)
        return {topic: len(found[topic].partitions) for topic in partitions}

    def topic_id(self, topic: str) -> str:
        if not (found := self._describe([topic]).get(topic)):
            raise UnavailableError(f"Kafka at {self._cluster.address} has no topic {topic}")
        high, low = found.topic_id.get_most_significant_bits(), found.topic_id.get_least_significant_bits()
        return str(uuid.UUID(int=(high % 2**64) << 64 | low % 2**64))

    def producer(self) -> "KafkaProducer":
        return KafkaProducer(self._cluster)

    def reader(self, poll_bytes: int = POLL_BYTES) -> KafkaReader:
        return KafkaReader(self._cluster, poll_bytes)

    def join(self, topics: Sequence[str], group: str, member: str) -> KafkaMembership:
        return KafkaMembership(self._cluster, topics, group, member)

    def close(self) -> None:
        self._cluster.close()

    def _describe(self, topics: list[str]) -> dict[str, Any]:
        """The topics that exist."""
        absent = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE)
        with self._cluster.errors("look up topics"):
            asked = self._cluster.admin.describe_topics(TopicCollection(topics), request_timeout=self._wait_s)
            return {
                topic: answer.result()
                for topic, answer in asked.items()
                if not (error := answer.exception()) or error.args[0].code() not in absent
            }

    def _create(self, partitions: Mapping[str, int], permanent: Collection[str]) -> None:
        settings = self._cluster.settings
        copies = settings.replication_factor or -1
        forever = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
        expiring = {"cleanup.policy": "delete", "retention.ms": str(settings.retention // MS)}
        wanted = [
            NewTopic(topic, count, copies, config=forever if topic in permanent else expiring)
            for topic, count in partitions.items()
        ]
        for topic, answer in self._cluster.admin.create_topics(wanted, request_timeout=self._wait_s).items():
            error = answer.exception()
            if error and error.args[0].code() not in (KafkaError.TOPIC_ALREADY_EXISTS, *_PASSING):
                raise InputError(f"Kafka at {self._cluster.address} would not create {topic}: {error.args[0].str()}")


class KafkaProducer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._open()

    def send(self, partition: Partition, value: bytes, key: bytes | None = None) -> None:
        if partition.number >= self._counts.get(partition.topic, 0):
            # The library would refuse a partition that was added since it last looked.
            with self._cluster.errors(f"write to {partition}"):
                topics = self._client.list_topics(partition.topic, timeout=10).topics
            self._counts[partition.topic] = len(topics[partition.topic].partitions)
        while True:
            try:
                return self._client.produce(partition.topic, value, key, partition.number)
            except BufferError:
                self._client.poll(0.01)
            except KafkaException as error:
                self._failures.append((partition, error.args[0]))
            finally:
                self._raise_failure()

    def flush(self) -> None:
        while self._client.flush(0.2) and not self._failures:  # in short waits, during which no signal is handled
            pass
        self._raise_failure()

    def close(self) -> None:
        self._client.flush(2)
        self._client.purge()

    def _open(self) -> None:
        self._counts: dict[str, int] = {}
        self._failures = failures = list[tuple[Partition, KafkaError]]()

        def failed(error: KafkaError, message: Any) -> None:
            failures.append((Partition(message.topic(), message.partition()), error))

        self._client = Producer(self._cluster.options | _PRODUCING | {"on_delivery": failed})

    def _raise_failure(self) -> None:
        """One error stands for all that was queued. Some end a client for good, so a new one takes over."""
        self._client.poll(0)
        if self._failures:
            partition, error = self._failures[0]
            self._client.purge()
            self._open()
            with self._cluster.errors(f"write to {partition}"):
                raise KafkaException(error)
