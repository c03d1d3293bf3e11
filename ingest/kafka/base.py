"""What the pipeline needs from a partitioned log. Kafka and the embedded log both provide it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple, Protocol

from fabricscope.model.errors import UnavailableError

# How long a member that has died keeps its partitions from the others.
SESSION_TIMEOUT_S = 10
# About how much one poll gives of one partition.
POLL_BYTES = 2**20


class ReplacedError(UnavailableError):
    """Another process has joined under this member's name. Trying again cannot help."""

    def __init__(self, group: str, member: str) -> None:
        super().__init__(
            f"another process joined the group {group} as {member}, and has taken over; "
            "workers that share a store each need their own --worker-id"
        )


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"


class Message(NamedTuple):
    offset: int
    value: bytes
    written_ns: int = 0
    """The record's timestamp, by the wall clock of its producer or the broker; 0 if it has none."""


class Producer(Protocol):
    def send(self, partition: Partition, value: bytes, key: bytes | None = None) -> None:
        """Queues a message, stamped by the wall clock. Blocks while the queue is full."""

    def flush(self) -> None:
        """Returns once the log has every message sent; raises `UnavailableError` if one could not be delivered."""

    def close(self) -> None: ...


class Reader(Protocol):
    """Reads the partitions that it is pointed at. It keeps no offsets of its own: the store does, with the data."""

    def poll(self, timeout_s: float) -> dict[Partition, Sequence[Message]]:
        """The next messages of each partition, in order. A partition gives none until `seek`.

        Gives nothing while the log does not answer. Raises `InputError` if access is refused.
        """

    def seek(self, partition: Partition, offset: int) -> int:
        """Reads on from `offset`, or from the oldest message if that is gone or beyond the end. Returns which."""

    def positions(self) -> dict[Partition, int]:
        """The offsets that the next poll reads from."""

    def oldest_offset(self, partition: Partition) -> int:
        """All before it has expired. Offsets that a poll skips after it are of transactions, or were compacted."""

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        """Asks the log where they end. Raises `UnavailableError` soon if it does not answer."""

    def hold(self, partitions: frozenset[Partition]) -> None:
        """Stops fetching these partitions, and resumes any others that were held."""

    def close(self) -> None: ...


class Membership(Protocol):
    """A place in a group, among whose members the log shares out partitions."""

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        """A number that changes with each rebalance, and this member's partitions. Number 0: not joined yet.

        Raises `ReplacedError`, or `InputError` if access is refused.
        """

    def report(self, positions: Mapping[Partition, int]) -> None:
        """How far this member has read, of any topics, for the log's own lag tools. It is never read back."""

    def close(self) -> None: ...


class Consumer:
    """A member that reads what it is assigned. A newly assigned partition gives nothing until `seek`."""

    def __init__(self, reader: Reader, membership: Membership) -> None:
        self._reader, self._membership = reader, membership
        self._sought: set[Partition] = set()
        self._held: frozenset[Partition] = frozenset()

    def poll(self, timeout_s: float) -> dict[Partition, Sequence[Message]]:
        wanted = (self._membership.assignment()[1] & self._sought) - self._held
        self._reader.hold(frozenset(self._reader.positions().keys() - wanted))
        polled = self._reader.poll(timeout_s)
        self._membership.report({partition: self.position(partition) for partition in self._sought})
        return polled

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        generation, mine = self._membership.assignment()
        self._sought &= mine
        return generation, mine

    def seek(self, partition: Partition, offset: int) -> int:
        found = self._reader.seek(partition, offset)
        self._sought.add(partition)
        return found

    def position(self, partition: Partition) -> int:
        return self._reader.positions()[partition]

    def end_offsets(self) -> dict[Partition, int]:
        return self._reader.end_offsets(self._sought | self._membership.assignment()[1])

    def hold(self, partitions: frozenset[Partition]) -> None:
        self._held = partitions

    def close(self) -> None:
        with closing(self._reader):
            self._membership.close()


class Transport(Protocol):
    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        """Creates the topics that are missing; `permanent` ones never expire. Returns how many partitions each has."""

    def topic_id(self, topic: str) -> str:
        """Differs for a topic that was deleted and made again, or lives in another cluster: offsets belong to it."""

    def producer(self) -> Producer: ...

    def reader(self, poll_bytes: int = POLL_BYTES) -> Reader: ...

    def join(self, topics: Sequence[str], group: str, member: str) -> Membership:
        """A member that comes back under the same name takes its partitions again at once."""

    def consumer(self, topics: Sequence[str], group: str, member: str, poll_bytes: int = POLL_BYTES) -> Consumer:
        with ExitStack() as opened:
            consumer = Consumer(
                opened.enter_context(closing(self.reader(poll_bytes))), self.join(topics, group, member)
            )
            opened.pop_all()
        return consumer

    def close(self) -> None: ...
