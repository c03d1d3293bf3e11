"""A topic for each table."""

from fabricmodel.schema import Table
from fabricmodel.tables import COLLECTIVES, PORTS, QUEUES, REJECTS, TABLES
from ingest.transport.base import Transport
from ingest.transport.settings import KafkaSettings


class Topics:
    def __init__(self, settings: KafkaSettings | None = None) -> None:
        self._settings = settings or KafkaSettings()
        self._tables = {self.of(table): table for table in (*TABLES.values(), REJECTS)}
        self.incidents = self.of("incidents")
        self.telemetry = list(self._tables)
        """The topics that carry tables: all but `incidents`."""

    def of(self, table: Table | str) -> str:
        return f"{self._settings.topic_prefix}.{table if isinstance(table, str) else table.name}"

    def table_of(self, topic: str) -> Table:
        return self._tables[topic]

    def ensure(self, transport: Transport) -> dict[str, int]:
        """Creates every topic that is missing. Returns the partition count of each of `telemetry`."""
        wide = self._settings.partitions
        counts = {QUEUES.name: wide, PORTS.name: wide, COLLECTIVES.name: min(2, wide)}
        wanted = {topic: counts.get(table.name, 1) for topic, table in self._tables.items()}
        # Topology is sent once, and a new store needs it however much later it starts.
        permanent = [self.of(table) for table in TABLES.values() if table.time is None]
        found = transport.ensure_topics({**wanted, self.incidents: 1}, [*permanent, self.incidents])
        return {topic: found[topic] for topic in wanted}
