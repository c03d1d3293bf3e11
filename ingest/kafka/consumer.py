"""Reading from Kafka, and membership of a consumer group.

They are separate clients, so that a rebalance never waits for a busy reader.
"""

import logging
import math
import threading
import time
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from fabricscope.ingest.kafka.base import SESSION_TIMEOUT_S, Message, Partition, ReplacedError
from fabricscope.ingest.kafka.cluster import Cluster
from fabricscope.model.errors import UnavailableError
from fabricscope.model.units import MS

log = logging.getLogger(__name__)

_ASK_S, _SEEK_S, _REPORT_S = 2, 15, 2
_JOIN_POLL_S = 0.1
# A broker that has restarted can fence a member which once took a killed one's place, though nobody has replaced it.
_AFTER_OUTAGE_S = 120
# A fetch, and a poll, hold at most this many partitions' worth of bytes.
_PARTITIONS_A_POLL = 4
_OWN_OFFSETS = {"enable.auto.commit": False, "enable.auto.offset.store": False, "auto.offset.reset": "earliest"}


class KafkaMembership:
    """Learns which partitions are this member's, on a thread of its own, and fetches none of them."""

    def __init__(self, cluster: Cluster, topics: Sequence[str], group: str, member: str) -> None:
        self._assigned: tuple[int, frozenset[Partition]] = (0, frozenset())
        self._positions: Mapping[Partition, int] = {}
        self._failure: Exception | None = None
        self._cluster, self._group, self._member, self._closing = cluster, group, member, threading.Event()
        legal = "".join(char if char.isascii() and char.isalnum() else "_" for char in member)[:200]
        self._topics, self._options = (
            list(topics),
            {
                "group.id": group,
                "error_cb": self._on_error,
                # Kafka hands a returning member its old partitions, even if it now wants other topics.
                "group.instance.id": f"{legal}-{zlib.crc32(repr((member, sorted(topics))).encode()):08x}",
                "session.timeout.ms": SESSION_TIMEOUT_S * 1000,
                "max.poll.interval.ms": 6 * SESSION_TIMEOUT_S * 1000,
                "heartbeat.interval.ms": 500,
            },
        )
        self._join()
        self._thread = threading.Thread(target=self._keep, name="kafka-membership", daemon=True)
        self._thread.start()

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        if self._failure:
            raise self._failure
        return self._assigned

    def report(self, positions: Mapping[Partition, int]) -> None:
        self._positions = positions

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_ASK_S)  # without a broker, leaving takes a whole session

    def _join(self) -> None:
        self._in_doubt_until_s, self._report_at_s = -math.inf, math.inf
        self._client = Consumer(self._cluster.options | _OWN_OFFSETS | self._options)
        self._client.subscribe(self._topics, on_assign=self._on_assign, on_lost=self._on_lost)

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._TRANSPORT:
            self._in_doubt_until_s = time.monotonic() + _AFTER_OUTAGE_S

    def _on_assign(self, client: Consumer, assigned: list[TopicPartition]) -> None:
        """Most partitions come straight back after a rebalance, so reading goes on until this says otherwise."""
        client.assign([])
        self._report_at_s = time.monotonic() + _REPORT_S
        self._assigned = self._assigned[0] + 1, frozenset(Partition(one.topic, one.partition) for one in assigned)

    def _on_lost(self, *_: Any) -> None:
        """While Kafka is down nobody can take over, and the correlator has to keep its alerts firing."""
        self._report_at_s = math.inf
        if not self._closing.is_set() and self._cluster.answers(1):
            self._assigned = self._assigned[0] + 1, frozenset()

    def _keep(self) -> None:
        while not self._closing.is_set() and not self._failure:
            try:
                with self._cluster.errors(f"join the group {self._group}"):
                    self._poll()
                    self._commit()
            except Exception as error:  # noqa: BLE001  raised again in the caller's thread, which would never know
                if type(error) is UnavailableError:
                    log.warning("%s; trying again", error)
                else:
                    self._failure = error
        with suppress(KafkaException):
            # A static member that merely closes keeps its place, and the others would wait out its session.
            self._client.unsubscribe()
            self._client.poll(_JOIN_POLL_S)
        self._client.close()

    def _commit(self) -> None:
        """Never while it may be joining again, as after being frozen: Kafka would fence it off as its own double."""
        now_s = time.monotonic()
        if now_s - self._report_at_s > _REPORT_S:
            self._report_at_s = now_s + SESSION_TIMEOUT_S
        elif now_s >= self._report_at_s:
            self._report_at_s = now_s + _REPORT_S
            if positions := self._positions:
                self._client.commit(offsets=[TopicPartition(*one, at) for one, at in positions.items()])

    def _poll(self) -> None:
        if (event := self._client.poll(_JOIN_POLL_S)) is not None and (error := event.error()):
            if error.code() not in (KafkaError._FATAL, KafkaError.FENCED_INSTANCE_ID):
                raise KafkaException(error)
            if time.monotonic() > self._in_doubt_until_s:
                raise ReplacedError(self._group, self._member)
            log.warning("Kafka is back, and does not know %s in the group %s; joining again", self._member, self._group)
            self._client.close()
            self._join()


class KafkaReader:
    def __init__(self, cluster: Cluster, poll_bytes: int) -> None:
        self._cluster, self._most_bytes = cluster, _PARTITIONS_A_POLL * poll_bytes
        self._positions: dict[Partition, int] = {}
        self._held: frozenset[Partition] = frozenset()
        self._fetching: set[Partition] = set()
        options = {
            "group.id": f"{cluster.settings.consumer_group}.reader",  # the library wants one, and never joins it
            "isolation.level": "read_committed",
            "enable.partition.eof": True,
            "check.crcs": True,
            "fetch.wait.max.ms": 100,
            "max.partition.fetch.bytes": poll_bytes,
            "fetch.max.bytes": self._most_bytes,
            "queued.max.messages.kbytes": poll_bytes // 1024,
            "fetch.queue.backoff.ms": 5,
        }
        self._client = Consumer(cluster.options | _OWN_OFFSETS | options)

    def poll(self, timeout_s: float) -> dict[Partition, Sequence[Message]]:
        self._fetch_only(self._positions.keys() - self._held)
        polled: dict[tuple[Any, ...], list[Message]] = {}
        records: list[Any] = self._client.consume(1, timeout_s)
        size = 0
        while records:
            for record in records:
                partition, offset = (record.topic(), record.partition()), record.offset()
                if (error := record.error()) is None:
                    value, written_ms = record.value() or b"", record.timestamp()[1]
                    written_ns = written_ms * MS if 0 < written_ms < 2**63 // MS else 0
                    polled.setdefault(partition, []).append(Message(offset, value, written_ns))
                    self._positions[partition], size = offset + 1, size + len(value)  # type: ignore[index]
                elif error.code() == KafkaError._PARTITION_EOF:
                    # Transaction markers, and aborted and expired messages move the position and give no message.
                    self._positions[Partition(*partition)] = offset
                else:
                    self._complain(error)
            records = self._client.consume(500, 0) if size < self._most_bytes else []
        return {Partition(*partition): messages for partition, messages in polled.items()}

    def seek(self, partition: Partition, offset: int) -> int:
        oldest = self.oldest_offset(partition)
        if not oldest <= offset <= self._cluster.offsets([partition], OffsetSpec.latest(), _SEEK_S)[partition]:
            offset = oldest
        self._fetch_only(self._fetching - {partition})
        self._positions[partition] = offset
        return offset

    def positions(self) -> dict[Partition, int]:
        return dict(self._positions)

    def oldest_offset(self, partition: Partition) -> int:
        return self._cluster.offsets([partition], OffsetSpec.earliest(), _SEEK_S)[partition]

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._cluster.offsets(partitions, OffsetSpec.latest(), _ASK_S)

    def hold(self, partitions: frozenset[Partition]) -> None:
        self._held = partitions

    def close(self) -> None:
        self._client.close()

    def _fetch_only(self, wanted: set[Partition]) -> None:
        """What had been fetched ahead of a partition that stops is dropped, and fetched again later."""
        if stopping := self._fetching - wanted:
            self._client.incremental_unassign([TopicPartition(*one) for one in stopping])
        if starting := wanted - self._fetching:
            self._client.incremental_assign([TopicPartition(*one, self._positions[one]) for one in starting])
        self._fetching = wanted

    def _complain(self, error: KafkaError) -> None:
        """The library tries again by itself. A reader needs no right to its unused group."""
        if error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
            try:
                with self._cluster.errors("read"):
                    raise KafkaException(error)
            except UnavailableError as unavailable:
                log.warning("%s; trying again", unavailable)
