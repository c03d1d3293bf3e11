"""A topic for each table, and how their partitions are dealt into the shards that workers take."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fabricscope.ingest.kafka.base import Partition, Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.model.schema import Table
from fabricscope.model.tables import COLLECTIVES, PORTS, QUEUES, REJECTS, TABLES


class Topics:
    def __init__(self, settings: KafkaSettings | None = None) -> None:
        self._settings = settings or KafkaSettings()
        self._tables = {self.of(table): table for table in (*TABLES.values(), REJECTS)}
        self.incidents, self.digests = self.of("incidents"), self.of("digests")
        self.telemetry = list(self._tables)
        """The topics that carry tables: all but `incidents` and `digests`."""
        # Topology is sent once, and a new store needs it however much later it starts.
        self.permanent = [*(self.of(table) for table in TABLES.values() if table.time is None), self.incidents]

    def of(self, table: Table | str) -> str:
        return f"{self._settings.topic_prefix}.{table if isinstance(table, str) else table.name}"

    def table_of(self, topic: str) -> Table:
        return self._tables[topic]

    def ensure(self, transport: Transport) -> dict[str, int]:
        """Creates every topic that is missing but `digests`. Returns the partition count of each of `telemetry`."""
        wide = self._settings.partitions
        counts = {QUEUES.name: wide, PORTS.name: wide, COLLECTIVES.name: min(2, wide)}
        wanted = {topic: counts.get(table.name, 1) for topic, table in self._tables.items()}
        found = transport.ensure_topics({**wanted, self.incidents: 1}, self.permanent)
        return {topic: found[topic] for topic in wanted}

    def layout(self, transport: Transport) -> "Layout":
        counts = self.ensure(transport)
        shards = transport.ensure_topics({self.digests: counts[self.of(QUEUES)]})[self.digests]
        return Layout(self, counts, {topic: transport.topic_id(topic) for topic in (*counts, self.digests)}, shards)


@dataclass(frozen=True)
class Layout:
    """Shard n is partition n of every timed topic, so all rows of a device meet. Shard 0 also has the topology."""

    topics: Topics = field(compare=False)
    counts: dict[str, int]
    ids: dict[str, str]
    shards: int
    """As many as `digests` has partitions. Further partitions of other topics wrap around."""

    def partitions(self) -> Iterator[tuple[Partition, Table, int]]:
        """Each partition of telemetry, with its table and shard."""
        for topic, count in self.counts.items():
            table = self.topics.table_of(topic)
            for number in range(count):
                yield Partition(topic, number), table, number % self.shards if table.time else 0

    def key(self, partition: Partition, what: str = "offset") -> str:
        """The name of an offset in the store. A topic that is made again has another id, and so starts afresh."""
        return f"{what}/{partition.topic}/{self.ids[partition.topic]}/{partition.number}"
