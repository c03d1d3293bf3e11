"""Matches alerts to faults, one to one: a second alert for the same fault counts against precision."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fabricmodel.incident import Root
from fabricmodel.units import SECOND
from synth.faults.stage import TrueFault

PROMPT_NS = 5 * SECOND

Peers = Mapping[tuple[str | None, str | None], str]


@dataclass(frozen=True)
class Alert:
    kind: str
    root: Root
    at_ns: int
    """Event time at which it first warned or paged."""
    paged: bool = True


@dataclass
class Score:
    faults: int = 0
    alerts: int = 0
    root_right: int = 0
    both_right: int = 0
    delays_ns: list[int] = field(default_factory=list)
    """One for each fault that was caught."""
    quiet_ns: int = 0
    quiet_pages: int = 0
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
            "root_right": share(self.root_right, self.faults),
            "kind_and_root_right": share(self.both_right, self.faults),
            "within_5s": share(sum(delay <= PROMPT_NS for delay in self.delays_ns), self.faults),
            "delay_p50_ns": median,
            "delay_p90_ns": p90,
            "alerts_per_fault": share(self.alerts, self.faults),
            "quiet_ns": self.quiet_ns,
            "quiet_pages": self.quiet_pages,
        }


def score(
    name: str, truth: list[TrueFault], alerts: list[Alert], peers: Peers, grace_ns: int, duration_ns: int
) -> Score:
    """An alert can belong to a fault from its onset until `grace_ns` after its end."""
    result, free = Score(faults=len(truth), alerts=len(alerts)), list(alerts)
    if not truth:
        result.quiet_ns, result.quiet_pages = duration_ns, sum(alert.paged for alert in alerts)
    pairs = [
        (not at_root(alert.root, fault, peers), alert.kind != fault.kind, alert.at_ns, number, alert)
        for number, fault in enumerate(truth)
        for alert in alerts
        if fault.start_ns <= alert.at_ns <= (fault.end_ns or alert.at_ns) + grace_ns
    ]
    missed = dict(enumerate(truth))
    for wrong_root, wrong_kind, at_ns, number, alert in sorted(pairs, key=lambda pair: pair[:4]):
        if number in missed and alert in free:
            fault = missed.pop(number)
            free.remove(alert)
            result.delays_ns.append(at_ns - fault.start_ns)
            result.root_right += not wrong_root
            result.both_right += not (wrong_root or wrong_kind)
            if wrong_root or wrong_kind:
                result.mistakes.append(f"{name}: {_spell(fault)} was reported as {alert.kind} at {alert.root}")
    result.mistakes += [f"{name}: {_spell(fault)} was missed" for fault in missed.values()]
    result.mistakes += [f"{name}: needless alert, {alert.kind} at {alert.root}" for alert in free]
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
        return fault.device in (root.device, peers.get((root.device, root.port)))
    return root.plane == fault.plane if fault.plane else root.job == fault.job


def _spell(fault: TrueFault) -> str:
    root = Root(device=fault.device, port=fault.port, ranks=fault.ranks, job=fault.job, plane=fault.plane)
    return f"{fault.kind} at {root}"
