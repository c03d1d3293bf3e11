"""Single failures under routing that depends on load."""

from dataclasses import replace

import numpy as np

from fabricscope.analytics.capacity.cases import Cases
from fabricscope.analytics.capacity.load import Load
from fabricscope.analytics.capacity.routing.balancing import ADAPTIVE_ROUNDS
from fabricscope.analytics.capacity.routing.sweep import EDGE, EDGE_SLOT, INNER, INNER_SLOT, LOST
from fabricscope.analytics.capacity.routing.trunks import mix, numbered

# Adaptive and hashed routing need the whole fabric worked out for each case. This much work is some tens of seconds.
_MOST_WORK = 600_000_000
_FEWEST_CASES = 6


def rebalanced(cases: Cases, now: Load) -> tuple[Cases, tuple[str, ...]]:
    """The outcomes under adaptive or hashed routing, of as many cases as can be afforded, the worst first."""
    traffic, found = now.traffic, cases.outcomes.copy()
    fabric = traffic.folded.fabric
    rounds = ADAPTIVE_ROUNDS if traffic.routing.split == "adaptive" else 6
    work = rounds * (cases.route_entries + traffic.n_slots + 5_000) + 20 * fabric.topology.n_ports
    judged = found[:, INNER] if now.fabric_only else np.maximum(found[:, INNER], found[:, EDGE])
    outcome = np.round(found[:, [INNER, EDGE, LOST]], 6).T
    lookalike, first = numbered(mix(cases.kind[cases.example], *outcome))
    repeat = first[lookalike] != np.arange(len(found))
    chosen = np.lexsort((-found[:, INNER], -judged, repeat))[: max(_FEWEST_CASES, _MOST_WORK // work)]
    for case in chosen:
        load = Load.of(cases.after(cases.example[case]), traffic.demand, traffic.routing)
        found[case, [INNER, EDGE]] = load.fabric_utilization or 0.0, load.max_utilization
    found[:, [INNER_SLOT, EDGE_SLOT]] = -1
    rest = np.setdiff1d(np.arange(len(found)), chosen)
    found[rest] = found[first[lookalike[rest]]]
    if not len(rest):
        return replace(cases, outcomes=found), ()
    plain = "weighted split, an upper bound" if traffic.routing.by_capacity else "equal split, a lower bound"
    note = (
        f"Only the {len(chosen):,} worst of {len(found):,} cases were worked out with {traffic.routing.split} routing. "
        f"The others take the figure of one that looks alike, or that of the {plain}. --fail works out any one in full."
    )
    return replace(cases, outcomes=found), (note,)
