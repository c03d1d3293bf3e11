"""`pause_storm` from a switch's syslog. The port whose watchdog fired is the victim: its neighbour sends the pauses."""

from collections.abc import Iterator

from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot
from fabricscope.analytics.detectors.logs.places import on_logged_link
from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Root, Victim
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.units import HOUR, SECOND


class Limits(Settings):
    open_for: Duration = HOUR
    """How long a storm is taken to last if no line says that it has ended."""


class _Storms(dict[tuple[str | None, str | None, int | None], Event]):
    """Those that go on, by device, port and queue."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    storms, now_ns, begun = snapshot.state(_Storms), snapshot.fabric.now_ns, _Storms()
    for event in events_in(snapshot.rows, "pfc_storm", "pfc_restored"):
        queue = event.device, event.port, event.code
        if event.kind == "pfc_restored":
            storms.pop(queue, None)
        elif event.device and event.port:
            begun[queue] = storms[queue] = event
    for queue in [queue for queue, event in storms.items() if now_ns - event.ts_ns > limits.open_for]:
        del storms[queue]
    # A storm may be over within one snapshot.
    yield from (_finding(snapshot, event) for event in (begun | storms).values())


def _finding(snapshot: Snapshot, event: Event) -> Finding:
    name, wiring = (str(event.device), str(event.port)), snapshot.wiring
    link, held, port = on_logged_link(snapshot, [name], name, on_switch=True), ":".join(name), wiring.names.id(*name)
    peer = wiring.names[int(wiring.peer[port])] if port is not None and wiring.cabled[port] else None
    source = ":".join(peer) if peer else "its neighbour"
    link["root"] = Root(device=peer[0], port=peer[1]) if peer else link["root"]
    return Finding(
        kind="pause_storm",
        layer="unknown" if port is None or peer is None else "host" if wiring.faces_host[port] else "fabric",
        severity="page",
        **link,
        sample=Sample(snapshot.fabric.now_ns, SECOND),
        summary=f"The PFC watchdog of {held} shut queue {event.code}, because {source} kept it paused.",
        action=f"Look at {source}: reset it if it is a NIC. If it is a switch, it may only be passing a pause on.",
        victims=(Victim(device=name[0], port=name[1], hops=1),),
        weight=0.5,
        samples_to_open=1,
        onset_ns=event.ts_ns,
    )


DETECTOR = Detector("logged_storms", Limits, ("events.port",), detect)
