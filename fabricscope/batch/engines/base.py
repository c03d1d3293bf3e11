"""What an engine does, and the diagnosis that every engine runs."""

from dataclasses import dataclass
from typing import Protocol

from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.ingest.wire.digest import Digest
from fabricscope.model.incident import Incident, by_harm
from fabricscope.model.schema import Batch, concat


@dataclass(frozen=True)
class Verdict:
    incidents: list[Incident]
    """Most harmful first."""
    detectors: dict[str, str]
    diagnosed_ns: int
    uncabled: list[PortName]


class Engine(Protocol):
    def push(self, batch: Batch) -> None:
        """Batches come in rising event time. It may return before this one is done."""

    def finish(self) -> Verdict:
        """Returns once everything is stored and diagnosed, and the recorder's tally is complete."""

    def close(self) -> None: ...


class Diagnosis:
    """Of telemetry that has an end."""

    def __init__(self, config: Config) -> None:
        self._correlator = Correlator(config.diagnosis)
        self._incidents: dict[str, Incident] = {}

    def describe(self, static: Batch) -> None:
        self._correlator.describe(static)

    def feed(self, *digests: Digest) -> None:
        """The digests of one batch, from each of its shards."""
        whole = Digest(concat([one.rows for one in digests]), frozenset().union(*(one.signals for one in digests)))
        self._incidents |= {incident.id: incident for incident in self._correlator.feed(whole, BEFORE_ALL)}

    def finish(self) -> Verdict:
        correlator = self._correlator
        self._incidents |= {incident.id: incident for incident in correlator.settle(last=True)}
        found = by_harm(list(self._incidents.values()))
        return Verdict(found, correlator.summary, correlator.diagnosed_ns, correlator.ports.uncabled())
