"""Cuts telemetry down to what the correlator needs. Every way of running uses it, so detectors see the same in each."""

import polars as pl

from fabricscope.analytics.detectors.rules import Rule
from fabricscope.analytics.state.worker.watcher import PortWatcher
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES, FOR_RULES, PORT_TABLES
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES, TRANSCEIVERS
from fabricscope.model.topology import Topology


class Digester:
    def __init__(self, rules: tuple[Rule, ...], topology: Topology) -> None:
        self._whole = [name for name in PORT_TABLES if any(rule.reads(name) for rule in rules)]
        self.watcher = PortWatcher(topology)

    def digest(self, batch: Batch, topology: Topology | None = None) -> Digest:
        """`batch` has rows with their rates. `topology` holds from them on."""
        if topology and topology is not self.watcher.roster.topology:
            self.watcher.roster.use(topology)
        batch = {name: frame for name, frame in batch.items() if name != TRANSCEIVERS.name}
        rows = self.watcher.watch(batch) | {name: frame for name, frame in batch.items() if name not in PORT_TABLES}
        rows |= {FOR_RULES + name: batch[name] for name in self._whole if name in batch}
        signals = frozenset(signal for name, frame in batch.items() for signal in signals_in(name, frame))
        return Digest({name: DIGEST_TABLES[name].complete(frame) for name, frame in rows.items()}, signals)


def signals_in(table: str, frame: pl.DataFrame) -> set[str]:
    """A counter is no signal until it has been sampled twice."""
    once = table in RATES_OF and frame["interval_ns"].null_count() == frame.height
    unusable = [*TABLES[table].names("counter"), "ts_ns"] if once else []
    return {f"{table}.{one.name}" for one in frame if one.null_count() < frame.height and one.name not in unusable}
