"""`link_down` and `link_flap` from kernel logs, syslog and NCCL's port events, and NICs that have failed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fabricscope.analytics.detectors.fabric.link_flap import Limits
from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot
from fabricscope.analytics.detectors.logs.places import on_logged_link, port_events
from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.analytics.state.ports.links import FLAP_HALF_LIFE_NS
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.model.incident import Evidence, Root
from fabricscope.model.units import MINUTE, SECOND

_KINDS = ("link_down", "link_up", "nic_started", "nic_error", "nic_recovered")
# Two logs, or two processes, tell of one change within this time.
_TOGETHER_NS = 3 * SECOND
# A port is down until its link has trained, and one without a cable stays so.
_STARTING_NS, _TRAINING_NS = 5 * MINUTE, 30 * SECOND
_MANY_PORTS = 4
_NAMED_BY = ("kernel", "sonic", "rdma", "nccl")
_OF_HOSTS = ("kernel", "rdma", "nccl")


@dataclass
class _Port:
    name: PortName
    source: str | None
    down: bool = False
    was_up: bool = False
    changed_ns: int = 0
    changes: float = 0
    """Recent ones, which fade."""
    first_ns: int = 0
    """Of those."""
    twin: "_Port | None" = None
    """The same link in another log, which tells of it instead."""
    aliases: list["_Port"] = field(default_factory=list)

    def change(self, event: Event, down: bool) -> bool:
        """Whether it is news. Going down again shows that it was up in between."""
        since_ns = event.ts_ns - self.changed_ns
        count = 1 if down != self.down else 2 if down and since_ns > _TOGETHER_NS else 0
        self.was_up |= not down or event.source not in ("kernel", "rdma")
        if count:
            faded = self.changes * 0.5 ** (max(0, since_ns) / FLAP_HALF_LIFE_NS)
            self.first_ns = self.first_ns if faded >= 0.5 else event.ts_ns
            self.down, self.changed_ns, self.changes = down, event.ts_ns, faded + count
        return count > 0


class _Links:
    def __init__(self) -> None:
        self.ports: dict[PortName, _Port] = {}
        self.down: dict[PortName, _Port] = {}
        self.started_ns: dict[str, int] = {}
        self.failed: dict[tuple[str, str | None], Event] = {}

    def follow(self, snapshot: Snapshot) -> dict[PortName, _Port]:
        """Returns the ports that changed."""
        changed = {}
        for event in (one for one in events_in(snapshot.rows, *_KINDS) if one.device):
            device = str(event.device)
            if event.kind == "nic_error":
                self.failed.setdefault((device, event.pci), event)
            elif event.kind != "link_down":
                self.failed.pop((device, event.pci), None)
            if event.kind == "nic_started":
                self.started_ns[device] = event.ts_ns
            elif event.kind.startswith("link") and (port := self._change(snapshot, event, device)):
                changed[port.name] = port
        return changed

    def _change(self, snapshot: Snapshot, event: Event, device: str) -> _Port | None:
        name, down = (device, event.port or "(unnamed)"), event.kind == "link_down"
        started_ns = self.started_ns.get(device, -_STARTING_NS)
        trained = name in self.ports and self.ports[name].changed_ns > started_ns
        if down and event.source in ("kernel", "rdma") and event.ts_ns - started_ns < _STARTING_NS and not trained:
            return None
        port = self.ports.get(name) or self.ports.setdefault(name, _Port(name, event.source))
        is_first = not port.changes
        if not port.change(event, down):
            port.changed_ns = port.changed_ns if port.changes else event.ts_ns
            return None
        if down and is_first and (twin := self._twin_of(snapshot, port)):
            port.twin = twin
            twin.aliases.append(port)
        self.down.pop(name, None)
        self.down |= {name: port} if down and not port.twin else {}
        return None if port.twin else port

    def _twin_of(self, snapshot: Snapshot, port: _Port) -> _Port | None:
        """The kernel and NCCL have different names for a port, and without a topology its far end is not known."""
        names = snapshot.wiring.names

        def is_loose(one: _Port) -> bool:
            return (known := names.id(*one.name)) is None or not snapshot.wiring.cabled[known]

        twins = [
            other
            for other in self.down.values()
            if port.changed_ns - other.changed_ns <= _TOGETHER_NS
            and port.source not in (other.source, *(alias.source for alias in other.aliases))
            and (
                other.name[0] == port.name[0]
                or ("sonic" in (port.source, other.source) and (is_loose(port) or is_loose(other)))
            )
        ]
        return twins[0] if len(twins) == 1 else None


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    links = snapshot.state(_Links)
    changed, together = links.follow(snapshot), dict[tuple[str, int], list[_Port]]()
    for port in [port for port in links.down.values() if _is_counted_up(snapshot, port)]:
        del links.down[port.name]
        port.down = False
    yield from (_flap(snapshot, port, limits) for port in changed.values() if port.changes > limits.changes_above)
    began_ns: dict[str, int] = {}
    for port in links.down.values():
        device = port.name[0]
        if port.changed_ns - began_ns.setdefault(device, port.changed_ns) > _TOGETHER_NS:
            began_ns[device] = port.changed_ns
        together.setdefault((device, began_ns[device]), []).append(port)
    for ports in together.values():
        yield from [_outage(snapshot, ports)] if len(ports) >= _MANY_PORTS else (_down(snapshot, one) for one in ports)
    yield from (_failed_nic(snapshot, event) for event in links.failed.values())


def _is_counted_up(snapshot: Snapshot, port: _Port) -> bool:
    """The line about its return may have been lost."""
    fabric, known = snapshot.fabric, snapshot.wiring.names.id(*port.name)
    if known is None or fabric.down[known] or not fabric.has_told(np.array([known]))[0]:
        return False
    return fabric.sampled_ns(known) > port.changed_ns + _TRAINING_NS + fabric.interval_ns


def _link(snapshot: Snapshot, port: _Port) -> dict[str, Any]:
    ends = sorted((port, *port.aliases), key=lambda one: (*_NAMED_BY, one.source).index(one.source))
    on_switch = all(one.source not in _OF_HOSTS for one in ends)
    return on_logged_link(snapshot, [one.name for one in ends], port.name, on_switch)


def _flap(snapshot: Snapshot, port: _Port, limits: Limits) -> Finding:
    link = _link(snapshot, port)
    return Finding(
        kind="link_flap",
        layer="fabric",
        severity="warn",
        **link,
        drain=None if link.get("missing") else (link["root"].device, link["root"].port),
        sample=Sample(snapshot.fabric.now_ns, SECOND),
        summary=f"The link at {link['root']} keeps going down and up.",
        action="Shut the link down, so that traffic stops moving back onto it; then replace its optics or cable.",
        evidence=(Evidence(what="recent changes of state", value=round(port.changes), unit="count", normal=0),),
        weight=2,
        is_a_change=True,
        samples_to_open=1,
        least_clear_ns=limits.steady_for,
        onset_ns=port.first_ns,
    )


def _down(snapshot: Snapshot, port: _Port) -> Finding:
    link, now_ns = _link(snapshot, port), snapshot.fabric.now_ns
    is_sure = port.was_up or snapshot.last or now_ns - port.changed_ns > _TRAINING_NS
    return Finding(
        kind="link_down",
        layer="fabric",
        severity="warn" if is_sure else "info",
        **link,
        sample=Sample(now_ns, SECOND),
        summary=f"The link at {link['root']} went down.",
        action="If nobody shut it, check its optics and cable, and the port at its far end.",
        evidence=(Evidence(what="link up", value=0, unit="count", normal=1),),
        samples_to_open=1,
        onset_ns=port.changed_ns,
        end_is_told=True,
    )


def _outage(snapshot: Snapshot, ports: list[_Port]) -> Finding:
    """It takes over the key of the first, which may have been reported by itself a moment ago."""
    device, links = ports[0].name[0], [_link(snapshot, port) for port in ports]
    names = frozenset().union(*(link["ports"] for link in links))
    links[0].update(root=Root(device=device), ports=names, query=port_events(names))
    return Finding(
        kind="link_down",
        layer="fabric",
        severity="warn",
        **links[0],
        sample=Sample(snapshot.fabric.now_ns, SECOND),
        summary=f"{len(ports)} links of {device} went down together.",
        action=f"Find out whether {device}, or what those links lead to, was restarted or lost power.",
        evidence=(Evidence(what="links down", value=len(ports), unit="count", normal=0),),
        weight=len(ports),
        samples_to_open=1,
        onset_ns=ports[0].changed_ns,
        end_is_told=True,
    )


def _failed_nic(snapshot: Snapshot, event: Event) -> Finding:
    device, name = str(event.device), (str(event.device), event.pci or "(unnamed)")
    return Finding(
        kind="link_down",
        layer="host",
        severity="warn",
        root=Root(device=device),
        key=("nic", *name),
        ports=frozenset([name]),
        sample=Sample(snapshot.fabric.now_ns, SECOND),
        summary=f"The firmware of NIC {name[1]} of {device} has stopped answering its driver.",
        action=f"Drain {device} and restart it. If that happens again, have the NIC replaced.",
        remedy="drain_node",
        query=port_events([name]),
        samples_to_open=1,
        onset_ns=event.ts_ns,
        end_is_told=True,
    )


DETECTOR = Detector("logged_links", Limits, ("events.port|events.pci",), detect)
