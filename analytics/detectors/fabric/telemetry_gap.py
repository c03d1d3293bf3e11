"""`telemetry_gap`: devices that used to report and have gone silent while others carry on.

Devices that fall silent together are one incident, since they most likely share a collector.
"""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Query, Snapshot
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence, Root, Victim
from fabricscope.model.settings import Settings
from fabricscope.model.text import listed, plural, sql_literal
from fabricscope.model.topology import natural_key
from fabricscope.model.units import MINUTE, format_duration

# A device that has reported only a few times may be polled as seldom as this.
_SLOWEST_USUAL_POLL_NS = MINUTE


class Limits(Settings):
    silent_samples: float = Field(4.5, gt=1)
    """A device is silent after this many of its own intervals without a row."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    last = fabric.devices.heard_ns
    devices = np.flatnonzero(last + fabric.devices.interval_ns < snapshot.recorded_ns - fabric.beat_ns // 2)
    if not len(devices := devices[last[devices] >= 0]) or not (every := fabric.heard[1]).any():
        return
    every = np.where(every > 0, every, max(every.max(), _SLOWEST_USUAL_POLL_NS))
    quiet_ns, own = snapshot.recorded_ns - last[devices], every[devices]
    silent = quiet_ns > limits.silent_samples * own
    devices = devices[silent & ~wiring.retired[devices] & (quiet_ns > 2 * own + fabric.skew_ns)]
    devices = devices[np.argsort(last[devices], kind="stable")]
    apart = np.diff(last[devices]) > 2 * every[devices][1:]
    for group in np.split(devices, np.flatnonzero(apart) + 1) if len(devices) else ():
        names = sorted((wiring.devices[device] for device in group), key=natural_key)
        since, interval = int(last[group[0]]), int(every[group].max())
        many = len(names) > 1
        who = f"{plural(len(names), 'device')} ({listed(names)})" if many else names[0]
        table = "queues" if fabric.has("gbps") or not fabric.has("up") else "ports"
        yield Finding(
            kind="telemetry_gap",
            layer="telemetry",
            severity="warn",
            root=Root(device=None if many else names[0]),
            key=("gap", wiring.devices[group[0]]),
            sample=Sample(fabric.now_ns, min(interval, fabric.interval_ns)),
            summary=f"No telemetry has come from {who} for {format_duration(fabric.now_ns - since)}.",
            action=f"Check the collector and the management network for {listed(names)}. "
            "Until data returns, a fault there may go unseen.",
            evidence=(
                Evidence(what="time since the last sample", value=fabric.now_ns - since, unit="ns", normal=interval),
            ),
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
            onset_ns=since,
        )


_KINDS = (FaultKind("telemetry_gap", 190),)
DETECTOR = Detector("telemetry_gap", Limits, ("queues.ts_ns|ports.ts_ns",), detect, _KINDS)
