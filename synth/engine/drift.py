"""What DCQCN would do to senders' rates during a stride. It is slow, so windows of ticks alone would miss it."""

import numpy as np

from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.model.units import MS
from fabricscope.synth.engine import state
from fabricscope.synth.engine.network import Network, sum_by
from fabricscope.synth.engine.stretch import Mark

CLIMBING_AFTER_NS = 3 * MS  # without a cut for this long, a sender is climbing and not hunting
CLIMB_PER_STRIDE = 0.04


def drift(network: Network, window: Mark, now_ns: int, stride_ns: float) -> float:
    """Moves rates on by a stride, and returns it, shortened if a climbing sender holds its transfer back."""
    model, flows, live = network.model[0], network.flows, network.working()[1]
    slope, rate = model["hyper"] / model["raise_every"], flows["rate"][live]
    if model["control"] != state.DCQCN or slope == 0:
        return stride_ns
    slowed = rate < flows["limit"][live]
    binding = slowed & (flows["posted"][live] - window.flows["posted"] > 0.9 * rate * (now_ns - window.at_ns))
    bottleneck = _bottlenecks(network, window)
    climbing = slowed & (flows["uncut_for"][live] > CLIMBING_AFTER_NS) & (bottleneck < 0)
    if (climbing & binding).any():
        stride_ns = min(stride_ns, CLIMB_PER_STRIDE * rate[climbing & binding].min() / slope)
    change = climbing * slope * stride_ns + _toward_fair(
        rate, bottleneck, binding & (bottleneck >= 0), slope * stride_ns
    )
    for name in ("rate", "target"):
        flows[name][live] = np.minimum(flows["line"][live], flows[name][live] + change)
    return stride_ns


def _bottlenecks(network: Network, window: Mark) -> Ints:
    """Of each live flow: the queue that marked most of its bytes, or -1. Of queues that it sprays over, the first."""
    _, live, cell_ids = network.working()
    cells, counted = network.cells.take(cell_ids), network.counters - window.counters
    marking = counted[:, state.MARKED] / counted[:, state.SENT].clip(1)
    marked = (cells["total_out"] - window.cells["total_out"]) * marking[cells["queue"]]
    by_node = sum_by(cells["node"], marked, len(network.nodes))
    order = np.flatnonzero(by_node > 0)
    nodes = network.nodes[order[np.argsort(by_node[order])]]
    bottleneck = np.full(len(live), -1)
    bottleneck[np.searchsorted(live, nodes["flow"])] = network.cells["queue"][nodes["first"]]
    return bottleneck


def _toward_fair(rate: Floats, bottleneck: Ints, competing: Mask, gained: float) -> Floats:
    """Equal increases and proportional cuts bring the senders at one bottleneck toward their mean."""
    change = np.zeros(len(rate))
    _, group, members = np.unique(bottleneck[competing], return_inverse=True, return_counts=True)
    mean = (sum_by(group, rate[competing], len(members)) / members)[group]
    change[competing] = (mean - rate[competing]) * -np.expm1(-gained / mean)
    return change
