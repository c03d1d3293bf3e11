"""How a run went, in the few figures that designs and settings are compared by."""

from dataclasses import dataclass

from fabricscope.synth.engine import state
from fabricscope.synth.simulation import Simulation


@dataclass(frozen=True)
class Outcome:
    paused_ns: float
    """Summed over all queues. Under credits, the time spent waiting for them."""
    delivered_gbps: float
    """What all hosts received, averaged over the run."""
    peak_bytes: float
    """The deepest that any switch queue stood."""
    dropped_packets: float
    hops: float | None
    """Links that a byte crossed, on average."""


def outcome_of(simulation: Simulation) -> Outcome:
    world = simulation.world
    counters, queues = world.counters(), world.network.queues
    sent = counters[:, state.SENT]
    posted = sent[queues["at_host"]].sum()
    return Outcome(
        paused_ns=float(counters[:, state.HELD_NS].sum()),
        delivered_gbps=float(8 * sent[queues["to_host"]].sum() / max(1, world.now_ns)),
        peak_bytes=float(world.clock.highest[~queues["at_host"]].max(initial=0)),
        dropped_packets=float(counters[:, [state.DROPPED, state.REFUSED]].sum() // world.hardware.packet),
        hops=float(sent.sum() / posted) if posted else None,
    )
