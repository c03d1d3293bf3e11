"""The records that the kernel works on. Sizes are bytes on the wire, times nanoseconds, rates bytes a nanosecond.

A transfer is a set of flows that advance in step. A flow's route is a graph of nodes, one for each device that it
visits, and cells, one for each queue that it leaves a node by. Queue `port * classes + class` also stands for the
ingress that it feeds at the far end of the link, since that is what pauses it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[Any]

# Where a cell leads, if not to a node.
DELIVERED, EXPIRED = -1, -2
NO_ROUTE = -1
LOSSY, PFC, CREDITS = range(3)
UNCONTROLLED, DCQCN, QUEUE_DEPTH = range(3)

# Columns of the counters, which have a row for each queue. REFUSED and CORRUPTED were sent, and lost at the far end.
SENT, MARKED, DROPPED, REFUSED, CORRUPTED, HELD_NS, PAUSE_FRAMES, CNP_SENT, CNP_HANDLED, RESENT = range(10)
N_COUNTERS = 10

# A signal in flight is a bit in a shift register. On long links it shifts only every few ticks.
REGISTER_BITS = 60


def _record(floats: str, ints: str = "", flags: str = "") -> np.dtype[Any]:
    kinds = ((floats, "f8"), (ints, "i8"), (flags, "?"))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


MODEL = _record(
    "tick packet ack_share resume retransmit_after depth_scale "
    "gain alpha_every cut_every raise_every additive hyper min_rate",
    "ticks random classes control fast_steps",
)

TRANSFER = _record(
    "progress window",  # progress is the share delivered of the slowest flow
    "first last",
    "ticked done",
)

FLOW = _record(
    "size limit sent delivered posted rate line lost resend_in arrived arrived_marked "
    "target alpha alpha_in cut_in raise_in uncut_for seen seen_marked",
    "transfer entry first last src_queue dst_queue stage feedback feedback_slots feedback_every",
    "notified alpha_due cut_due",
)
# What congestion control knows of a flow.
CONTROL_FIELDS = ["rate", "target", "alpha", "stage", "notified", "uncut_for"]

NODE = _record("incoming incoming_marked kept", "flow first last", "adaptive retired")

CELL = _record(
    # `weight` is the cell's part of its node's traffic, `split` that after adapting, `share` its part of the flow's.
    # `claim` is the cell's weight in its queue's service; `charged` is what it has put into the next device's buffer.
    "weight share split backlog marked claim charged passed total_in total_out total_dropped total_spoiled",
    "queue port node to",
)

PORT = _record("rate sent corruption")

QUEUE = _record(
    "offered claims ingress depth peak service per_claim shed refused marking "
    "weight kmin kmax pmax alpha headroom credit nic_buffer nic_level nic_drain level_at_pause refresh",
    "pool ingress_pool flow_control signal signal_slots signal_every",
    "at_host to_host pausing held storming discarding",
)

POOL = _record("size used")


def register(delay_ns: Any, tick_ns: float) -> tuple[Any, Any]:
    """How many slots, and how many ticks a slot, carry a signal for this long."""
    ticks = np.maximum(1, np.round(delay_ns / tick_ns))
    every = np.ceil(ticks / REGISTER_BITS)
    return np.round(ticks / every).astype(np.int64), every.astype(np.int64)
