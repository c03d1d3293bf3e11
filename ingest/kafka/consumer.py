"""Reading from Kafka, and membership of a consumer group.

They are separate clients. One only keeps the membership, on a thread of its own: kafka-python throws away a join that
completes between two polls, so a busy caller with short polls could rejoin for ever. One fetches. One asks for
offsets, which would otherwise wait on the same connection behind a fetch.
"""

import logging
import threading
import time
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from kafka import ConsumerRebalanceListener, KafkaAdminClient, OffsetAndMetadata, TopicPartition, errors
from kafka import KafkaConsumer as Client
from kafka.admin import MemberToRemove

from fabricscope.ingest.kafka.base import SESSION_TIMEOUT_S, Message, Partition, ReplacedError
from fabricscope.ingest.kafka.client import Cluster
from fabricscope.ingest.kafka.fetch import fetch_whole, messages_of, positions_of
from fabricscope.model.errors import FabricscopeError, UnavailableError

log = logging.getLogger(__name__)

_ASK_MS = 2000
_SEEK_MS = 15_000
_JOIN_POLL_MS = 250
_REPORT_S = 2


def _client(cluster: Cluster, **options: Any) -> Any:
    with cluster.errors("connect"):
        return Client(
            **cluster.options(),
            **options,
            allow_auto_create_topics=False,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            isolation_level="read_committed",
            metrics_enabled=False,
        )


class KafkaMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Learns which partitions are this member's, and fetches none of them."""

    def __init__(self, cluster: Cluster, topics: Sequence[str], group: str, member: str) -> None:
        self._assigned: tuple[int, frozenset[Partition]] = (0, frozenset())
        self._positions: Mapping[Partition, int] = {}
        self._failure: Exception | None = None
        self._cluster, self._group, self._member, self._closing = cluster, group, member, threading.Event()
        # Kafka hands a returning member its old partitions, even if it now wants other topics.
        self._instance = f"{_legal(member)}-{zlib.crc32(repr((member, sorted(topics))).encode()):08x}"
        self._client = _client(
            cluster,
            group_id=group,
            group_instance_id=self._instance,
            session_timeout_ms=SESSION_TIMEOUT_S * 1000,
            heartbeat_interval_ms=500,
        )
        self._client.subscribe(list(topics), listener=self)
        self._unlooked = list(topics)
        self._thread = threading.Thread(target=self._keep, name="kafka-membership", daemon=True)
        self._thread.start()

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        if self._failure:
            raise self._failure
        return self._assigned

    def report(self, positions: Mapping[Partition, int]) -> None:
        self._positions = positions

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._client.pause(*assigned)
        self._assigned = self._assigned[0] + 1, frozenset(Partition(*partition) for partition in assigned)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Most come straight back, so reading goes on until the new assignment says otherwise."""
        # kafka-python 3.0 forgets a rejoin that a change of topics began, if the poll times out part of the way.
        self._client._coordinator.request_rejoin()

    def on_partitions_lost(self, lost: Iterable[TopicPartition]) -> None:
        self._assigned = self._assigned[0] + 1, frozenset()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        member_id = self._client.group_metadata().member_id
        with suppress(errors.KafkaError):
            self._client.close(timeout_ms=_ASK_MS)
        if member_id and not self._failure:
            # A static member does not leave by itself, and the others would wait out its session.
            with suppress(errors.KafkaError, FabricscopeError):
                admin = KafkaAdminClient(**self._cluster.options(), bootstrap_timeout_ms=1000, request_timeout_ms=2000)
                with admin:
                    admin.remove_group_members(self._group, [MemberToRemove(member_id, self._instance)])

    def _keep(self) -> None:
        reported = time.monotonic()
        while not self._closing.is_set() and not self._failure:
            try:
                with self._cluster.errors(f"join the group {self._group}"):
                    # A leader shares out only the topics that it has heard of, and Kafka remembers the result.
                    while self._unlooked:
                        self._client.partitions_for_topic(self._unlooked[-1])
                        self._unlooked.pop()
                    self._client.poll(timeout_ms=_JOIN_POLL_MS)
                    if time.monotonic() - reported > _REPORT_S:
                        reported = time.monotonic()
                        self._report()
            except ReplacedError as error:
                self._failure = error
            except UnavailableError as error:
                log.warning("%s; trying again", error)
                self._closing.wait(1)
            except Exception as error:  # noqa: BLE001  raised again in the caller's thread, which would never know
                self._failure = error

    def _report(self) -> None:
        """A commit also shows a takeover, so there is one even before anything has been read."""
        positions = self._positions or dict.fromkeys(self._assigned[1], 0)
        offsets = {TopicPartition(*partition): OffsetAndMetadata(at, "", -1) for partition, at in positions.items()}
        try:
            self._client.commit(offsets, timeout_ms=500)
        except errors.FencedInstanceIdError:
            raise ReplacedError(self._group, self._member) from None
        except errors.KafkaError as error:
            log.debug("positions were not reported: %s", error)


def _legal(name: str) -> str:
    return "".join(char if char.isascii() and char.isalnum() else "_" for char in name)[:200]


class KafkaReader:
    def __init__(self, cluster: Cluster, poll_bytes: int) -> None:
        self._cluster = cluster
        self._positions: dict[Partition, int] = {}
        self._held: frozenset[Partition] = frozenset()
        self._fetching: frozenset[Partition] = frozenset()
        with ExitStack() as opened:
            self._asker = _client(cluster)
            opened.callback(self._asker.close)
            self._fetcher = _client(
                cluster,
                fetch_max_wait_ms=100,
                max_partition_fetch_bytes=poll_bytes,
                fetch_max_bytes=4 * poll_bytes,
                max_poll_records=100_000,
            )
            opened.callback(self._fetcher.close)
            fetch_whole(self._fetcher)
            self._opened = opened.pop_all()

    def poll(self, timeout_s: float) -> dict[Partition, Sequence[Message]]:
        self._fetch_only(frozenset(self._positions) - self._held)
        if not self._fetching:
            time.sleep(min(timeout_s, 0.1))
            return {}
        try:
            with self._cluster.errors("read"):
                fetched = self._fetcher.poll(timeout_ms=timeout_s * 1000)
        except UnavailableError as error:
            log.warning("%s; trying again", error)
            time.sleep(timeout_s)
            return {}
        # Transaction markers, and aborted and expired messages move the position without giving a message.
        self._positions |= positions_of(self._fetcher)
        return {Partition(*partition): messages_of(records) for partition, records in fetched.items()}

    def seek(self, partition: Partition, offset: int) -> int:
        theirs, oldest = TopicPartition(*partition), self.oldest_offset(partition)
        with self._cluster.errors(f"find the ends of {partition}"):
            if offset < oldest or offset > self._asker.end_offsets([theirs], _SEEK_MS)[theirs]:
                offset = oldest
        if theirs not in (known := self._fetcher.assignment()):
            self._fetcher.assign([*known, theirs])
            self._fetcher.pause(theirs)
        self._fetcher.seek(theirs, offset)
        self._positions[partition] = offset
        return offset

    def positions(self) -> dict[Partition, int]:
        return dict(self._positions)

    def oldest_offset(self, partition: Partition) -> int:
        theirs = TopicPartition(*partition)
        with self._cluster.errors(f"find the ends of {partition}"):
            return int(self._asker.beginning_offsets([theirs], _SEEK_MS)[theirs])

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        asked = [TopicPartition(*partition) for partition in partitions]
        with self._cluster.errors("find the ends of the partitions"):
            return {Partition(*partition): end for partition, end in self._asker.end_offsets(asked, _ASK_MS).items()}

    def hold(self, partitions: frozenset[Partition]) -> None:
        self._held = partitions

    def close(self) -> None:
        self._opened.close()

    def _fetch_only(self, wanted: frozenset[Partition]) -> None:
        self._fetcher.pause(*(TopicPartition(*partition) for partition in self._fetching - wanted))
        self._fetcher.resume(*(TopicPartition(*partition) for partition in wanted - self._fetching))
        self._fetching = wanted
