"""Whether the drain that an incident advises is safe, given what else has failed."""

import numpy as np

from fabricscope.analytics.capacity.drain import DrainVerdict
from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.model.topology import Floats, Ints

OTHERS_COUNTED = " That counts the other faulty links as drained."


def drain_advice(snapshot: Snapshot, drain: PortName | None, faulty: list[PortName]) -> DrainVerdict | None:
    """Links that other incidents would drain cannot be relied on to take over."""
    if drain is None:
        return None
    fabric, wiring, normal = snapshot.fabric, snapshot.wiring, snapshot.fabric.normal("utilization")

    def gbps(ports: Ints) -> Floats:
        return np.fmax(normal[ports] * fabric.speed_gbps[ports], fabric.gbps[ports])

    gone = fabric.down
    if faulty:
        gone = gone.copy()
        gone[wiring.with_peers(wiring.names.known_ids(faulty))] = True
    gone, placement = gone[: wiring.topology.n_ports], snapshot.jobs.placement
    verdict = wiring.drains.verdict(gbps, gone, *drain, averaged=True, placement=placement, now_ns=fabric.now_ns)
    return verdict._replace(sentence=verdict.sentence + OTHERS_COUNTED) if faulty else verdict
