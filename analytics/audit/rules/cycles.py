"""Routes that allow a cyclic buffer dependency, which a PFC deadlock needs.

A link waits on another if some traffic takes the two in turn. The search runs on the folded fabric: every link of a
bundle waits on some link of the next, so a cycle of bundles always holds a cycle of real links.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.subject import Subject
from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.routing.folded import Folded
from fabricscope.analytics.capacity.routing.paths import Router
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.model.topology import Ints

_PAIRS_AT_ONCE = 50_000


def check(subject: Subject) -> Verdict:
    queues = subject.queues
    if queues.height and not subject.unconfigured and queues["pfc"].eq_missing(False).all():
        return Verdict(exempt="no class uses PFC")
    if subject.host_ports["device"].n_unique() < 2:
        return Verdict(lacking="routes run between hosts, and fewer than two are known")
    folded = Folded.of(FabricState(subject.topology, np.ones(len(subject.up)), subject.up))
    lossless = queues.filter(pfc=True)["watchdog"]
    guarded = len(lossless) > 0 and not subject.unconfigured and lossless.eq_missing(True).all()
    faults = []
    for arcs in _cycles(folded, subject.routing):
        loop = [subject.topology.names[device] for device in _devices_along(folded, arcs)]
        faults.append(
            Fault(
                "degraded" if guarded else "warning",
                " > ".join([*loop, loop[0]]),
                "no cycle of links that wait on each other",
                f"shortest paths between hosts close a cycle of {len(loop)} links",
                "Restore the links that force these turns, or forbid one turn."
                + (" The PFC watchdog would end a deadlock, by dropping." if guarded else " Turn the PFC watchdog on."),
            )
        )
    return Verdict(faults)


def _cycles(folded: Folded, routing: Routing) -> list[list[int]]:
    """A shortest cycle of arcs from each knot. It stops at the first destinations that show any."""
    graph, n_arcs, groups = folded.graph, folded.n_inner_arcs, np.arange(folded.n_groups)
    waits = sparse.csr_array((n_arcs, n_arcs), dtype=np.bool_)
    router, step = Router.of(graph, routing), max(1, _PAIRS_AT_ONCE // len(groups))
    for first in range(0, len(groups) if n_arcs else 0, step):
        targets = groups[first : first + step]
        hubs = np.repeat(targets, len(groups))
        rows = router.routes(np.tile(groups, len(targets)), hubs)
        used = np.zeros((len(targets), len(graph.head)), np.bool_)
        used[np.repeat(hubs - first, np.diff(rows.starts)), rows.arcs] = True
        target, arc = np.nonzero(used[:, :n_arcs])
        shape, ones = (n_arcs, len(targets) * len(folded.node_size)), np.ones(len(arc), np.bool_)
        enters, leaves = (
            sparse.csr_array((ones, (arc, target * len(folded.node_size) + end[arc])), shape)
            for end in (graph.head, graph.tail)
        )
        waits = waits + enters @ leaves.T
        _, knot = csgraph.connected_components(waits, connection="strong")
        _, starts, sizes = np.unique(knot, return_index=True, return_counts=True)
        if (sizes > 1).any():
            return [_cycle_through(waits, int(start)) for start in np.sort(starts[sizes > 1])]
    return []


def _cycle_through(waits: sparse.csr_array, start: int) -> list[int]:
    order, before = csgraph.breadth_first_order(waits, start)
    cycle = [int(order[np.isin(order, waits[:, [start]].nonzero()[0])][0])]
    while cycle[-1] != start:
        cycle.append(int(before[cycle[-1]]))
    return cycle[::-1]


def _devices_along(folded: Folded, arcs: list[int]) -> list[int]:
    """Follows the bundles over real links until it is back where it has been."""
    trunks = folded.trunks

    def ends(arc: int) -> tuple[Ints, Ints]:
        forward, backward = folded.arc == arc, folded.arc == arc ^ 1
        return np.append(trunks.a[forward], trunks.b[backward]), np.append(trunks.b[forward], trunks.a[backward])

    steps = [ends(arc) for arc in arcs]
    walk = [int(steps[0][0][0])]
    while walk[-1] not in walk[: -1 : len(arcs)]:
        for tails, heads in steps:
            walk.append(int(heads[tails == walk[-1]][0]))
    return walk[len(arcs) * walk[:: len(arcs)].index(walk[-1]) : -1]
