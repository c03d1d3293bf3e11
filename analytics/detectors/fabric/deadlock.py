"""`pause_deadlock`: a cycle of paused, non-empty queues that send nothing and wait on nothing else."""

from collections.abc import Iterator

import numpy as np

from fabricscope.analytics.detectors.fabric.wording import (
    PAUSE_SIGNALS,
    pause_caveats,
    pause_query,
    pause_sample,
)
from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Snapshot, measured
from fabricscope.model.incident import Root, Victim
from fabricscope.model.settings import Settings
from fabricscope.model.text import listed, plural


def detect(snapshot: Snapshot, _: Settings) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    for cycle in snapshot.pauses.deadlocks:
        members = [int(port) for port in cycle]
        # Strict up-then-down routing has no cycle, so the place to look is where traffic turns back up.
        upward = [port for port in members if wiring.peer_tier[port] >= wiring.port_tier[port]]
        root = max(
            upward or members, key=lambda port: (np.nan_to_num(fabric.signal("depth_bytes")[port]), wiring.names[port])
        )
        switches = sorted({wiring.names[port][0] for port in members})
        inside = tuple(
            Victim(
                device=wiring.names[port][0],
                port=wiring.names[port][1],
                paused_fraction=round(float(fabric.paused[port]), 4),
                hops=0,
                paused_by=wiring.devices[wiring.peer_device[port]],
            )
            for port in members
        )
        victims = inside + snapshot.pauses.tree(members[0]).victims
        yield Finding(
            kind="pause_deadlock",
            layer="fabric",
            severity="page",
            root=Root(device=wiring.names[root][0], port=wiring.names[root][1]),
            key=("deadlock", *min(wiring.names.of(cycle))),
            members=frozenset(map(wiring.label, members)),
            sample=pause_sample(fabric, root),
            summary=f"{listed(switches)} pause each other in a cycle; {plural(len(victims), 'port')} send nothing.",
            action=f"Break the cycle by flushing or shutting down {wiring.label(root)}; restarting hosts will not "
            "clear it. Then find the detour or loop that sends traffic down and up again, and enable the watchdog.",
            evidence=measured(
                wiring,
                root,
                ("time paused", fabric.paused[root], "fraction", snapshot.fabric.normal("paused")[root]),
                ("queue", fabric.signal("depth_bytes")[root], "B", snapshot.fabric.normal("peak")[root]),
                ("throughput", fabric.utilization[root], "fraction", snapshot.fabric.normal("utilization")[root]),
                ("ports in the cycle", len(members), "count", 0),
            ),
            query=pause_query(wiring, members[:20]),
            victims=victims,
            missing=pause_caveats(snapshot, root),
            weight=len(victims),
            drain=wiring.names[root],
        )


_KINDS = (FaultKind("pause_deadlock", 50, ("fabric", "stoppage"), remedy="drain_link"),)
DETECTOR = Detector("deadlock", Settings, (PAUSE_SIGNALS, "links.a_device"), detect, _KINDS, follows_pause=True)
