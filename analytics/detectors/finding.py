"""What a detector is, what it is given, and what it returns."""

from collections.abc import Callable, Hashable, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.analytics.state.ports.fabric import Fabric, Sample
from fabricscope.analytics.state.ports.pause_graph import PauseGraph, PauseSettings
from fabricscope.analytics.state.probes import Probes
from fabricscope.analytics.state.reuse import Reuse
from fabricscope.analytics.state.topology.wiring import PortName, Wiring
from fabricscope.model.incident import Evidence, JobImpact, Kind, Layer, RemedyAction, Root, Severity, Victim
from fabricscope.model.schema import Batch
from fabricscope.model.settings import Settings
from fabricscope.model.text import sql_literal
from fabricscope.model.topology import Floats, Mask

Limits = TypeVar("Limits", bound=Settings)
State = TypeVar("State")
Key = tuple[str, ...]
# direct: a fault in itself. pattern: healthy fabrics do it too, so it is only information while no job suffers.
# hint: it might be nothing, so it is no incident at all until harm is seen.
Proof = Literal["direct", "pattern", "hint"]
# fabric: it reaches the jobs whose traffic crosses it, and can slow their transfers; any other reaches its host's jobs.
# outage: a part is down. stoppage: it holds traffic by pause. congestion: too much traffic meets. cable: a link's
# optics or cable is sick, which may show as any kind of that family. job: it is found in a job's own timings.
Family = Literal["fabric", "outage", "stoppage", "congestion", "cable", "job"]
# A fabric of millions of ports always has many that might be something. A detector follows this many at a time.
MOST_HINTS = 64
UNTRACED = ("untraced",)
"""The key of pause that leads to no root."""
RESENDING = ("resending",)
"""The key of retransmits at many hosts, and the start of that at one."""
LINKS_DOWN = "links down"
"""The evidence of an outage that says how large it is."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that a detector may look at."""

    fabric: Fabric
    reuse: Reuse
    jobs: Jobs
    probes: Probes
    pause_settings: PauseSettings
    tick_ns: int
    """The time between snapshots."""
    recorded_ns: int
    """Up to when anything is known to have been recorded. A collective's end may lie beyond a recording's."""
    paced_ns: int
    """The present by samples and timings alone. A log that goes on after them shows no job to be waiting."""
    rows: Batch
    """The rows since the previous snapshot, of each timed table but those of ports, probes and collectives."""
    states: dict[Any, Any]
    restored: Callable[[Key, Kind], bool]
    """Whether such an incident was open before a restart, and no finding has shown it since."""
    last: bool = False
    """The input has ended, so nothing that is waiting will be completed."""

    @property
    def wiring(self) -> Wiring:
        return self.fabric.wiring

    @property
    def beat_ns(self) -> int:
        """What a wait is counted in, however often snapshots come."""
        return self.fabric.beat_ns

    @cached_property
    def pauses(self) -> PauseGraph:
        return PauseGraph(self.fabric, self.pause_settings, self.reuse)

    @property
    def by_queue(self) -> list["Snapshot"]:
        """One for each lossless priority that is backed up, if several are."""
        return self._queue_views or [self]

    @cached_property
    def _queue_views(self) -> list["Snapshot"]:
        return [replace(self, fabric=fabric) for fabric in self.fabric.queue_views()]

    def state(self, make: Callable[[], State]) -> State:
        """A detector's own, which is made at its first use and kept until the service restarts."""
        kept: State = self.states[make] if make in self.states else self.states.setdefault(make, make())
        return kept

    def finding(self, make: Callable[..., "Finding"], port: int, *given: Hashable) -> "Finding":
        """`make(self, port, *given)`, or what that gave a moment ago if nothing on the port's link has changed."""
        key = make, port, self.fabric.queue, self.fabric.version(port), *given
        return self.reuse.kept(key, partial(make, self, port, *given))


@dataclass(frozen=True)
class Query:
    """SQL for the evidence, to which the incident adds its time range."""

    select: str
    where: str = ""
    """Without a condition, `select` is the whole query."""
    time: str = "ts_ns"
    tail: str = "ORDER BY ALL"

    def over(self, start_ns: int, end_ns: int) -> str:
        if not self.where:
            return self.select
        if start_ns <= 0:  # the rows have no times
            return f"{self.select}\nWHERE {self.where}\n{self.tail}"
        return f"{self.select}\nWHERE ({self.where})\n  AND {self.time} BETWEEN {start_ns} AND {end_ns}\n{self.tail}"


class Measurement(NamedTuple):
    """Evidence as it was measured. Most findings are never published, so it is validated only if one is."""

    what: str
    value: Any
    unit: Any
    normal: Any
    device: str
    port: str

    def as_evidence(self) -> Evidence:
        normal = plain(self.normal) if self.normal == self.normal else None
        return Evidence(**self._asdict() | {"value": plain(self.value), "normal": normal})


class Reported(NamedTuple):
    """What a job's log says that it has lost, once that is past."""

    since_ns: int
    until_ns: int
    """The latest at which its cause can have shown."""
    hosts: frozenset[str]
    """Where that cause may lie. Empty if anywhere."""
    are_suspects: bool
    """They are the hosts that are blamed, and not simply all of the job's."""
    cost: JobImpact


@dataclass(frozen=True)
class Finding:
    """One sample's worth of a fault. It becomes an incident once it has persisted."""

    kind: Kind
    layer: Layer
    severity: Severity
    root: Root
    key: Key
    """Findings with the same key are the same fault, whatever their kind."""
    sample: Sample
    summary: str
    action: str
    evidence: tuple[Evidence | Measurement, ...] = ()
    query: Query | None = None
    victims: tuple[Victim, ...] = ()
    missing: tuple[str, ...] = ()
    ports: Set[PortName] = field(default_factory=frozenset)
    """Both ends of the links at the root."""
    devices: frozenset[str] = field(default_factory=frozenset)
    """Devices that are at fault, or silent, as a whole."""
    weight: float = 1.0
    """How much harm it does each second, in ports."""
    samples_to_open: int | None = None
    """By default, the configured persistence."""
    least_clear_ns: int = 0
    """It comes and goes by nature, so it is not over until it has been absent for this long."""
    onset_ns: int | None = None
    """By default, the start of the first sample's interval."""
    proof: Proof = "direct"
    grace_ns: int = 0
    """It is often the first sign of something else, which gets this long to show itself."""
    lost_share: float | None = None
    """The share of its job's time that is lost, where the job's own baseline cannot tell."""
    in_transfers: bool | None = None
    """Whether a job's time goes to transfers, which the fabric can slow. None if that is unknown."""
    drain: PortName | None = None
    """The link that the action would take out of service."""
    remedy: RemedyAction | None = None
    """By default, that of its kind."""
    standing: bool = False
    """The part has never been seen to work."""
    level: float | None = None
    """How bad it is, to tell when it grows worse. By default, its weight."""
    is_a_change: bool = False
    """Each such finding is a new event, and not a state that goes on."""
    end_is_told: bool = False
    """It is found until a log says that it is over, so an input that ends with that line has shown the recovery."""
    least_samples: int = 1
    """However long they are. A sample that covers only the start of another fault may look the same."""
    members: frozenset[str] = frozenset()
    """Of a group that can grow and shrink. Findings that share one are the same fault, and keep its first key."""
    reported: Reported | None = None
    far_end_unknown: bool = False
    """It is at a switch's port that no topology has."""
    effects: tuple[Kind, ...] | None = None
    """Of the kinds that its kind `explains`, those that this one can. By default, all. With none, it harms nothing."""


class FaultKind(NamedTuple):
    """What the causal model needs to know of a kind of incident."""

    name: Kind
    precedence: float
    """Lower is graver. Where two findings share a place or could explain each other, the lower is the cause."""
    families: tuple[Family, ...] = ()
    explains: tuple[Kind, ...] = ()
    """Beyond what its families do: the kinds that it can cause on its ports, on its host or in that host's jobs."""
    remedy: RemedyAction = "inspect"
    """`drain_node` holds where the root is a host, and `drain_link` for a cable's port or a finding's `drain`."""


@dataclass(frozen=True)
class Detector(Generic[Limits]):
    name: str
    limits: type[Limits]
    needs: tuple[str, ...]
    """Each entry is a `table.column`, or alternatives separated by `|`."""
    detect: Callable[[Snapshot, Limits], Iterable[Finding]]
    kinds: tuple[FaultKind, ...] = ()
    """Those that it finds, unless another detector declares them."""
    follows_pause: bool = False
    """It is run for each lossless priority that is backed up, since each has pause trees of its own."""

    def findings(self, snapshot: Snapshot, limits: Limits) -> list[Finding]:
        views = snapshot.by_queue if self.follows_pause else [snapshot]
        return [finding for view in views for finding in self.detect(view, limits)]

    def can_run(self, signals: set[str]) -> bool:
        return not any(signals.isdisjoint(need.split("|")) for need in self.needs)


def on_link(wiring: Wiring, port: int, **instead: Any) -> dict[str, Any]:
    """The fields of a finding whose root is this port."""
    ends = [wiring.names[end] for end in wiring.ends(port)]
    root = Root(device=ends[0][0], port=ends[0][1])
    return {"root": root, "key": ("link", *min(ends)), "ports": frozenset(ends), **instead}


def lasting(sample: Sample, ns: int) -> dict[str, Any]:
    """The fields of a finding that has to go on for this long, and for two samples however long they are."""
    return dict.fromkeys(("samples_to_open", "least_samples"), max(2, -(-ns // sample.interval_ns)))


def port_query(table: str, columns: str, ports: Iterable[PortName]) -> Query:
    listed = " OR ".join(f"(device = {sql_literal(d)} AND port = {sql_literal(p)})" for d, p in sorted(ports))
    return Query(f"SELECT ts_ns, device, port, {columns}\nFROM {table}", listed)


def measured(wiring: Wiring, port: int, *readings: tuple[str, Any, Any, Any]) -> tuple[Measurement, ...]:
    """Evidence at a port from `(what, value, unit, normal)`, leaving out what is unknown."""
    name = wiring.names[port]
    return tuple([Measurement(*reading, *name) for reading in readings if reading[1] == reading[1]])


def plain(value: Any) -> float:
    """A measure without the digits that widening it from single precision would make up."""
    return float(str(value))


def worth_following(weights: Floats | Reals, hints: Mask) -> Mask:
    """All but the hints beyond the weightiest. Of equals, the first are kept."""
    if np.count_nonzero(hints) <= MOST_HINTS:
        return np.ones(len(hints), np.bool_)
    least = np.partition(weights[hints], -MOST_HINTS)[-MOST_HINTS]
    followed, close = ~hints, np.flatnonzero(hints & (weights >= least))
    followed[close[np.argsort(-weights[close], kind="stable")[:MOST_HINTS]]] = True
    return followed
