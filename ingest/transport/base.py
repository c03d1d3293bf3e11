"""What the pipeline needs from a partitioned log. Kafka and the embedded log both provide it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from fabricmodel.errors import UnavailableError

# How long a member that has died keeps its partitions from the others.
SESSION_TIMEOUT_S = 10


class ReplacedError(UnavailableError):
    """Another process has joined under this member's name. Trying again cannot help."""

    def __init__(self, group: str, member: str) -> None:
        super().__init__(
            f"another process joined the group {group} as {member}, and has taken over; "
            "services on different stores each need their own --worker-id"
        )


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"


class Message(NamedTuple):
    offset: int
    value: bytes


class Producer(Protocol):
    def send(self, partition: Partition, value: bytes, key: bytes | None = None) -> None:
        """Queues a message, stamped by the wall clock. Blocks while the queue is full."""

    def flush(self) -> None:
        """Returns once the log has every message sent; raises `UnavailableError` if one could not be delivered."""

    def close(self) -> None: ...


class Consumer(Protocol):
    """A member of a group. It keeps no offsets of its own: the store does, with the data."""

    def poll(self, timeout_s: float) -> dict[Partition, list[Message]]:
        """The next messages of each partition, in order. A newly assigned partition gives none until `seek`.

        Gives nothing while the log does not answer. Raises `ReplacedError`, or `InputError` if access is refused.
        """

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        """A number that changes with each rebalance, and this member's partitions. Number 0: not joined yet."""

    def seek(self, partition: Partition, offset: int) -> int:
        """Reads on from `offset`, or from the oldest message if that is gone or beyond the end. Returns which."""

    def position(self, partition: Partition) -> int:
        """The offset that the next poll reads from."""

    def end_offsets(self) -> dict[Partition, int]:
        """Asks the log where each assigned partition ends. Raises `UnavailableError` soon if it does not answer."""

    def hold(self, partitions: frozenset[Partition]) -> None:
        """Stops fetching these partitions, and resumes any others that were held."""

    def close(self) -> None: ...


class Transport(Protocol):
    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        """Creates the topics that are missing; `permanent` ones never expire. Returns how many partitions each has."""

    def topic_id(self, topic: str) -> str:
        """Differs for a topic that was deleted and made again, or lives in another cluster: offsets belong to it."""

    def producer(self) -> Producer: ...

    def consumer(self, topics: Sequence[str], group: str, member: str) -> Consumer:
        """A member that comes back under the same name takes its partitions again at once."""

    def close(self) -> None: ...
