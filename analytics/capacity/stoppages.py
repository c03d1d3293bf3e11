"""How many jobs each single failure stops."""

import numpy as np

from fabricscope.analytics.capacity.cases import HOST_LINK, LINK, PLANE, SWITCH, Cases
from fabricscope.analytics.capacity.fabric import FabricState, planes_of
from fabricscope.analytics.capacity.load import TRACE_GBPS, Load
from fabricscope.analytics.capacity.routing.sweep import LOST, SEVERED
from fabricscope.model.topology import Ints

# Failures that cut the fabric are rare, and each needs a whole calculation to tell whose traffic is lost.
_MOST_CUTS = 16


def jobs_stopped(cases: Cases, now: Load) -> Ints:
    """By failure. Lost traffic counts as a job, also where the placement does not say whose it is."""
    fabric, kind, element = now.fabric, cases.kind, cases.element
    stopped = (cases.outcomes[:, LOST] > TRACE_GBPS).astype(np.int64)[cases.case]
    if fabric.placed is None:
        return stopped
    topology, (planes, plane_of) = fabric.topology, planes_of(fabric.topology)
    for one, part_of, n_parts in (
        (HOST_LINK, np.arange(topology.n_ports), topology.n_ports),
        (SWITCH, topology.peer_device, topology.n_devices),
        (PLANE, plane_of[topology.peer_device], len(planes)),
    ):
        counts = fabric.placed.stopped_by_each(fabric.up, part_of, n_parts)
        stopped[kind == one] = np.maximum(stopped[kind == one], counts[element[kind == one]])
    severed = cases.outcomes[:, SEVERED]
    for case in np.argsort(-severed, kind="stable")[:_MOST_CUTS]:
        if severed[case] > TRACE_GBPS:
            broken, alike = cases.after(cases.example[case]), cases.case == case
            load = Load.of(broken, now.traffic.demand, now.traffic.routing.plain, earlier=now)
            stopped[alike] = np.maximum(stopped[alike], len(load.stopped_jobs))
    for failure in _cutting_off_pins(cases, fabric):
        stopped[failure] = max(stopped[failure], len(fabric.placed.stopped(fabric.up, cases.after(failure).up)))
    return stopped


def _cutting_off_pins(cases: Cases, fabric: FabricState) -> list[int]:
    """The failures of the last uplink of a leaf that ranks are pinned to, and of the last switch above it."""
    topology, placed = fabric.topology, fabric.placed
    assert placed is not None
    near, far = topology.port_device, topology.peer_device
    leaves = far[placed.port[placed.pinned[placed.need]]]
    uplinks = np.flatnonzero(np.repeat(fabric.routable, 2) & np.isin(near, leaves) & ~topology.is_host[far])
    leaf, above = np.divmod(np.unique(near[uplinks] * topology.n_devices + far[uplinks]), topology.n_devices)
    last_links = uplinks[np.bincount(near[uplinks], minlength=1)[near[uplinks]] == 1] >> 1
    last_switches = above[np.bincount(leaf, minlength=1)[leaf] == 1]
    found = (cases.kind == LINK) & np.isin(cases.element >> 1, last_links)
    failures: list[int] = np.flatnonzero(
        found | ((cases.kind == SWITCH) & np.isin(cases.element, last_switches))
    ).tolist()
    return failures
