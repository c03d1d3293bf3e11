"""Matches alerts to faults, one to one: a second alert for the same fault counts against precision."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fabricscope.model.incident import Incident, Root
from fabricscope.model.units import DAY, SECOND
from fabricscope.synth.faults.stage import TrueFault
from fabricscope.synth.wear.part import WornPart

PROMPT_NS = 5 * SECOND

Peers = Mapping[tuple[str | None, str | None], str]


@dataclass(frozen=True)
class Alert:
    kind: str
    root: Root
    at_ns: int
    """Event time at which it first warned or paged."""
    paged: bool = True
    """Then or later."""
    charged: bool = False
    """Whether it was ever charged GPU-hours."""


@dataclass(frozen=True)
class Truth:
    """What a run's alerts are held against."""

    faults: Sequence[TrueFault]
    worn: Sequence[WornPart]
    peers: Peers
    """The device at the far end of each port."""
    grace_ns: int
    duration_ns: int
    gpus: int


@dataclass
class Score:
    faults: int = 0
    alerts: int = 0
    worn_alerts: int = 0
    """Those that broken parts may have, which are not among `alerts`."""
    both_right: int = 0
    delays_ns: list[int] = field(default_factory=list)
    """One for each fault that was caught."""
    quiet_ns: int = 0
    quiet_pages: int = 0
    false_pages: int = 0
    gpu_ns: int = 0
    mistakes: list[str] = field(default_factory=list)

    def add(self, other: "Score") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def figures(self) -> dict[str, float | None]:
        def share(count: float, total: float) -> float | None:
            return count / total if total else None

        caught = len(self.delays_ns)
        median, p90 = np.quantile(self.delays_ns, [0.5, 0.9]).tolist() if caught else (None, None)
        return {
            "faults": self.faults,
            "alerts": self.alerts,
            "precision": share(caught, self.alerts),
            "recall": share(caught, self.faults),
            "root_right": share(caught, self.faults),
            "kind_and_root_right": share(self.both_right, self.faults),
            "within_5s": share(sum(delay <= PROMPT_NS for delay in self.delays_ns), self.faults),
            "delay_p50_ns": median,
            "delay_p90_ns": p90,
            "alerts_per_fault": share(self.alerts, self.faults),
            "quiet_ns": self.quiet_ns,
            "quiet_pages": self.quiet_pages,
            "worn_alerts": self.worn_alerts,
            "false_pages": self.false_pages,
            "gpu_days": self.gpu_ns / DAY,
            "false_pages_per_1000_gpu_days": share(1000 * self.false_pages, self.gpu_ns / DAY),
        }


def alerts_of(changes: list[Incident]) -> list[Alert]:
    """One for each incident that warned or paged, as its receiver first heard of it, whatever was revised later."""
    first = {incident.id: incident for incident in reversed(changes) if incident.severity != "info"}
    paged = {incident.id for incident in changes if incident.severity == "page"}
    charged = {incident.id for incident in changes if incident.gpu_hours_lost}
    return [Alert(one.kind, one.root, one.updated_ns, key in paged, key in charged) for key, one in first.items()]


def score(name: str, truth: Truth, alerts: list[Alert]) -> Score:
    """An alert catches a fault if it is at its root, between its onset and `grace_ns` after its end."""
    alerts = sorted(alerts, key=lambda alert: alert.at_ns)
    broken = [part for part in truth.worn if part.broken]
    at_parts = [[alert for alert in alerts if _at_part(alert.root, part)] for part in broken]
    excused = [own[0] for own in at_parts if own and not (own[0].paged or own[0].charged)]
    free = list((Counter(alerts) - Counter(excused)).elements())
    result = Score(faults=len(truth.faults), alerts=len(free), worn_alerts=len(excused))
    pairs = [
        (alert.kind != fault.kind, alert.at_ns, number, alert)
        for number, fault in enumerate(truth.faults)
        for alert in free
        if fault.start_ns <= alert.at_ns <= (fault.end_ns or alert.at_ns) + truth.grace_ns
        # A worn link of a faulty switch is not that fault.
        and at_root(alert.root, fault, truth.peers)
        and not any(_at_part(alert.root, part) for part in broken)
    ]
    missed = dict(enumerate(truth.faults))
    for wrong_kind, at_ns, number, alert in sorted(pairs, key=lambda pair: pair[:3]):
        if number in missed and alert in free:
            fault = missed.pop(number)
            free.remove(alert)
            result.delays_ns.append(at_ns - fault.start_ns)
            result.both_right += not wrong_kind
            if wrong_kind:
                result.mistakes.append(f"{name}: {_spell(fault)} was reported as {alert.kind} at {alert.root}")
    result.false_pages, result.gpu_ns = sum(alert.paged for alert in free), truth.gpus * truth.duration_ns
    if not truth.faults:
        result.quiet_ns, result.quiet_pages = truth.duration_ns, result.false_pages
    result.mistakes += [f"{name}: {_spell(fault)} was missed" for fault in missed.values()]
    needless = Counter(_spell_needless(alert, truth.worn) for alert in free)
    result.mistakes += [f"{name}: {text}" + f", {times} times" * (times > 1) for text, times in needless.items()]
    return result


def at_root(root: Root, fault: TrueFault, peers: Peers) -> bool:
    """Either end of a link will do; a fault of a whole device is named by it or by any of its links."""
    if fault.ranks:
        return (root.job, root.ranks) == (fault.job, fault.ranks)
    if fault.cycle:
        return (root.device, root.port) in fault.cycle
    if fault.port:
        return (root.device, root.port) in ((fault.device, fault.port), (fault.peer_device, fault.peer_port))
    if fault.device:
        return not {fault.device, *fault.hosts}.isdisjoint((root.device, peers.get((root.device, root.port))))
    return root.plane == fault.plane if fault.plane else root.job == fault.job


def _spell(fault: TrueFault) -> str:
    root = Root(device=fault.device, port=fault.port, ranks=fault.ranks, job=fault.job, plane=fault.plane)
    return f"{fault.kind} at {root}"


def _at_part(root: Root, part: WornPart) -> bool:
    return (root.device, root.port) in part.ports or (part.device is not None and root.device == part.device)


def _spell_needless(alert: Alert, worn: Sequence[WornPart]) -> str:
    remarks = [part.kind for part in worn if _at_part(alert.root, part)] + ["charged GPU-hours"] * alert.charged
    text = f"needless {'page' if alert.paged else 'alert'}, {alert.kind} at {alert.root}"
    return f"{text} ({', '.join(remarks)})" if remarks else text
