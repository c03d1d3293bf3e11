"""A worker's side of the `digests` topic: each shard has a partition of its own, for reports of how far it has come.

All of a worker's rows go to the partition of its first shard. A message for each would cost several times as much.
"""

import time
import uuid
from collections.abc import Mapping

from fabricscope.ingest.event_time.times import event_times
from fabricscope.ingest.kafka.base import Partition, Transport
from fabricscope.ingest.wire.digest import Digest, DigestFormat, Loss, Progress, Rows, pack_rows
from fabricscope.ingest.wire.digest_tables import DEVICE_SUMMARIES, PORT_TABLES
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.schema import Table
from fabricscope.model.units import MS, SECOND

# An idle shard holds up the others until it says that it is idle. After a long silence it says so less often.
_SOONEST_REPEAT_NS, _LATEST_REPEAT_NS = 150 * MS, 2 * SECOND


class DigestPublisher:
    def __init__(
        self, transport: Transport, layout: Layout, shards: frozenset[int], store_id: str, tables: Mapping[str, Table]
    ) -> None:
        """`tables` describes the digests' rows, by name."""
        self._tables = tables
        self._format, self._assignment = DigestFormat(store_id), uuid.uuid4().hex[:12]
        self._partitions = [Partition(layout.topics.digests, shard) for shard in sorted(shards)]
        self._producer = transport.producer()
        self._said: tuple[object, ...] = ()
        self._changed_ns = self._said_ns = 0

    def send(self, digest: Digest, resuming: bool) -> None:
        for name, rows in digest.rows.items():
            sources = PORT_TABLES if name == DEVICE_SUMMARIES.name else [name]
            signals = sorted(signal for signal in digest.signals if signal.split(".")[0] in sources)
            times = event_times(self._tables[name], rows)
            for part, payload in pack_rows(rows):
                header = Rows(
                    assignment=self._assignment,
                    table=name,
                    count=part.stop - part.start,
                    earliest_ns=int(times[part].min()),
                    latest_ns=int(times[part].max()),
                    signals=signals,
                    resuming=resuming,
                )
                self._producer.send(self._partitions[0], self._format.encode(header, payload))
            self._said = ()

    def report(self, through_ns: int, current_ns: int | None, idle: bool, described: int, losses: list[Loss]) -> None:
        """Sent if it says anything new, and now and then if not."""
        now_ns, saying = time.monotonic_ns(), (through_ns, current_ns is None, idle, described)
        if saying != self._said or losses:
            self._changed_ns = now_ns
        elif now_ns - self._said_ns < min(_SOONEST_REPEAT_NS + (now_ns - self._changed_ns) // 60, _LATEST_REPEAT_NS):
            return
        self._said, self._said_ns = saying, now_ns
        common = Progress(
            assignment=self._assignment,
            through_ns=through_ns,
            sent_ns=time.time_ns(),
            current_ns=current_ns,
            idle=idle,
            described=described,
        )
        first, *others = self._partitions
        self._producer.send(first, self._format.encode(common.model_copy(update={"losses": losses})))
        if others:  # which may pass to another worker, and so must not report rows that could still be lost
            self.flush()
        for partition in others:
            self._producer.send(partition, self._format.encode(common))

    def flush(self) -> None:
        self._producer.flush()

    def close(self) -> None:
        self._producer.close()
