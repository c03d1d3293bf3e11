"""`telemetry_gap`: devices that used to report and have gone silent while others carry on.

Devices that fall silent together are one incident, since they most likely share a collector.
"""

from collections.abc import Iterator

from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Query, Snapshot
from fabricscope.analytics.state.gaps import Gap, Gaps
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence, Root, Victim
from fabricscope.model.settings import Settings
from fabricscope.model.text import listed, plural, sql_literal
from fabricscope.model.topology import natural_key
from fabricscope.model.units import format_duration


class Limits(Settings):
    silent_samples: float = Field(4.5, gt=1)
    """A device is silent after this many of its own intervals without a row."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    gaps = snapshot.state(Gaps)
    for gap in gaps.find(snapshot.fabric, snapshot.recorded_ns, limits.silent_samples, snapshot.last):
        yield _finding(snapshot, gap)


def _finding(snapshot: Snapshot, gap: Gap) -> Finding:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    names = sorted((wiring.devices[device] for device in gap.devices), key=natural_key)
    many, until_ns = len(names) > 1, gap.until_ns or fabric.now_ns
    who = f"{plural(len(names), 'device')} ({listed(names)})" if many else names[0]
    table = "queues" if fabric.has("gbps") or not fabric.has("up") else "ports"
    quiet_ns, came = until_ns - gap.since_ns, "came" if gap.until_ns else "has come"
    unseen = "A fault there may have gone" if gap.until_ns else "Until data returns, a fault there may go"
    return Finding(
        kind="telemetry_gap",
        layer="telemetry",
        severity="warn",
        root=Root(device=None if many else names[0]),
        key=("gap", wiring.devices[gap.devices[0]]),
        sample=Sample(until_ns, min(gap.interval_ns, fabric.interval_ns)),
        summary=f"No telemetry {came} from {who} for {format_duration(quiet_ns)}.",
        action=f"Check the collector and the management network for {listed(names)}. {unseen} unseen.",
        evidence=(Evidence(what="time since the last sample", value=quiet_ns, unit="ns", normal=gap.interval_ns),),
        query=Query(
            f"SELECT device, count(DISTINCT ts_ns) AS samples, max(ts_ns) AS last_ns\nFROM {table}",
            f"device IN ({', '.join(map(sql_literal, names[:50]))})",
            tail="GROUP BY device ORDER BY device",
        ),
        victims=tuple(Victim(device=name) for name in names) if many else (),
        devices=frozenset(names),
        members=frozenset(names),
        weight=0.1 * len(names),
        samples_to_open=1,
        onset_ns=gap.since_ns,
    )


_KINDS = (FaultKind("telemetry_gap", 190),)
DETECTOR = Detector("telemetry_gap", Limits, ("queues.ts_ns|ports.ts_ns",), detect, _KINDS)
