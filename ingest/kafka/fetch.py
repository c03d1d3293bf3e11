"""Private parts of kafka-python 3.0, replaced or read to save time and memory. Connections and retries stay its own.

It makes several objects for each record, about 20 us; here a partition's fetch stays whole. And it reads sockets 4 kB
at a time, each time giving up the interpreter lock and then waiting for it behind any busy thread.
"""

import ssl
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kafka import errors
from kafka.consumer.fetcher import Fetcher
from kafka.net import KafkaSSLTransport, KafkaTCPTransport

from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.messages import Messages

_RECEIVE_BYTES = 2**20


class _Whole(NamedTuple):
    """Stands in for a record, of which the client reads only the offset."""

    offset: int
    messages: Messages


class _WholeRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    """For a client that has no deserializers. The library itself reads a fetch that holds an aborted transaction."""

    def _unpack_records(self, partition: Any, records: Any, *deserializers: Any) -> Iterator[Any]:
        # Numba takes a moment to load, which a command that only writes need not wait for.
        from fabricscope.ingest.kafka.record_batches import split

        if self.aborted_transactions or (fetched := split(records._buffer, self.fetch_offset)) is None:
            yield from super()._unpack_records(partition, records, *deserializers)
            return
        messages, self.next_fetch_offset, self.leader_epoch = fetched
        self.bytes_read = len(messages.data)
        if messages:
            yield _Whole(messages[0].offset, messages)
        self.drain()


def fetch_whole(client: Any) -> None:
    """From now on, what this consumer polls must go through `messages_of`."""
    client._fetcher.PartitionRecords = _WholeRecords
    client._fetcher._net.run = partial(_without_cycle, client._fetcher._net.run)


def _without_cycle(run: Callable[..., Any], *arguments: Any) -> Any:
    """An empty poll leaves its timeout in a cycle, whose traceback would keep every caller's rows in memory."""
    try:
        return run(*arguments)
    except errors.KafkaTimeoutError as error:
        reason = error.with_traceback(None).args
    raise errors.KafkaTimeoutError(*reason)


def messages_of(records: list[Any]) -> Messages:
    parts = [each.messages if isinstance(each, _Whole) else [(each.offset, each.value or b"")] for each in records]
    return Messages.of(parts[0] if len(parts) == 1 else (message for part in parts for message in part))


def positions_of(client: Any) -> dict[Partition, int]:
    """As the last poll left them. Asking for one would check the state of all, each time."""
    states = client._subscription.assignment.items()
    return {Partition(*partition): at.offset for partition, state in states if (at := state.position) is not None}


def _receive(transport: Any) -> tuple[bytes, Exception | None]:
    parts = []
    try:
        while part := transport._sock.recv(_RECEIVE_BYTES):
            parts.append(part)
    except (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return b"".join(parts), None
    except Exception as error:  # noqa: BLE001  the client closes the connection with it
        return b"", errors.KafkaConnectionError(error)
    return b"", errors.KafkaConnectionError("socket disconnected")


# The library has no way to choose this for one client.
KafkaTCPTransport._sock_recv = KafkaSSLTransport._sock_recv = _receive
