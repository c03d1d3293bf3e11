"""The two ways of spreading traffic whose result depends on all of it at once: adaptive routing and flow hashing."""

import numpy as np
from scipy import special

from fabricscope.analytics.capacity.workload.traffic import Tally, Traffic, add_pairs
from fabricscope.model.topology import Floats, Mask

ADAPTIVE_ROUNDS = 120
_PRICE_RANGE = 30.0
_MOST_DISTRIBUTIONS = 2_000
_GRID_POINTS = 400


def adapt(traffic: Traffic) -> tuple[Floats, Mask]:
    """Load once traffic has moved from the busier of its shortest paths to the quieter ones.

    Exponentiated gradient descent on a convex cost of utilisation, starting from the weighted split. The best round
    stands, so the result is never worse than that split, and it is a load that some real split gives.
    """
    graph, n_inner = traffic.folded.graph, traffic.folded.n_inner_arcs
    gbps, lost = traffic.carry()
    best, best_peaks, price = gbps, (np.inf, np.inf), np.zeros(len(graph.head))
    # A host's only link carries the same whatever the routing, and must not drown the links that have a choice.
    gates = np.diff(graph.gate_starts)
    choice = np.concatenate([np.ones(n_inner, np.bool_), np.repeat(gates > 1, 2 * gates)])
    for done in range(ADAPTIVE_ROUNDS):
        load = traffic.by_arc(gbps / traffic.usable_gbps) * choice
        peaks = (round(load.max(initial=0.0), 9), load[:n_inner].max(initial=0.0))
        if peaks < best_peaks:
            best, best_peaks = gbps, peaks
        if not peaks[0]:
            break
        step = (load / load.max()) ** (2 + done / 6) * 2 / (2 + done / 6)
        if done and np.ptp(step[load > 0]) < 1e-9:
            break
        price += step
        gbps, _ = traffic.carry(graph._replace(bias=np.exp(-np.minimum(price, _PRICE_RANGE))))
    return best, lost


def expected_worst(traffic: Traffic, gbps: Floats) -> tuple[float, float]:
    """The expected utilisation of the busiest link, and of the busiest between switches, when flows hash whole.

    A link's load is taken as binomial, with the mean and variance of its own flows, and links as independent.
    """
    folded, flows = traffic.folded, traffic.flows
    whole = traffic.demand.sent_gbps[traffic.cell_cluster[flows.src]] if traffic.demand.spread else flows.gbps
    sized = flows._replace(gbps=flows.gbps * whole / traffic.routing.flows)
    links = np.repeat(folded.graph.links, 2)
    links_of_arc = links * np.repeat(folded.width, 2)
    sizes, chances = Tally.empty(traffic.n_slots), Tally.empty(traffic.n_slots)
    for pairs, rows in traffic.routes():
        add_pairs(sizes, sized, rows, pairs)
        add_pairs(chances, sized, rows._replace(shares=rows.shares**2 / links_of_arc[rows.arcs]), pairs)
    used = np.flatnonzero(gbps > 0)
    arc, cell = traffic.slot_arc[used], traffic.slot_cell[used]
    mean = gbps[used] / traffic.usable_gbps[used]
    size = sizes.gbps[used] / gbps[used] / folded.slowest[arc // 2]
    chance = np.minimum(chances.gbps[used] / sizes.gbps[used], 1.0)
    copies = links_of_arc[arc] * np.where(cell < 0, 1, flows.cell_size[cell])
    described = np.column_stack([mean, size, chance])
    return _expected_maximum(described, copies), _expected_maximum(described[cell < 0], copies[cell < 0])


def _expected_maximum(described: Floats, copies: Floats) -> float:
    if not len(copies):
        return 0.0
    floor = float(described[:, 0].max())
    kinds, kind = np.unique(described.astype(np.float32), axis=0, return_inverse=True)
    mean, size, chance = kinds.astype(np.float64).T
    reach = np.minimum(mean + 8 * np.sqrt(mean * size * (1 - chance)) + 6 * size, mean / chance)
    risky = np.argsort(-reach)[:_MOST_DISTRIBUTIONS]
    alike, ceiling = np.bincount(kind, copies)[risky, None], reach.max()
    mean, size, chance = mean[risky, None], size[risky, None], chance[risky, None]
    step = max(ceiling - floor, 0.0) / _GRID_POINTS
    level = floor + step * (np.arange(_GRID_POINTS) + 0.5)
    n_flows, fit = mean / (size * chance), np.floor(level / size)
    possible = level < n_flows * size * (1 - 1e-6)
    beyond = np.where(possible, special.betainc(fit + 1, np.maximum(n_flows - fit, 1e-9), chance), 0.0)
    none_beyond = np.exp((alike * np.log1p(-np.minimum(beyond, 1 - 1e-15))).sum(axis=0))
    return floor + step * float((1 - none_beyond).sum())
