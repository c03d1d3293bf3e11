"""What a store says about a stretch of time: the rate of each port, and when each job was communicating."""

from dataclasses import dataclass

import numpy as np

from fabricscope.analytics.capacity.workload.counters import Rates, Window, sent_and_paused
from fabricscope.analytics.capacity.workload.running import Running, running_in
from fabricscope.analytics.capacity.workload.timings import Timings
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Floats, Topology
from fabricscope.model.units import format_time


@dataclass(frozen=True, eq=False)
class Measured:
    sent: Rates
    paused: Floats
    """By port, with NaN where nothing is known."""
    running: Running
    timings: Timings


def time_window(store: Store, start_ns: int | None, end_ns: int | None, length_ns: int) -> tuple[int, int]:
    """The range asked for, by default the last `length_ns` of the counters."""
    ranges = [found for table in (PORTS, QUEUES) if (found := store.time_range(table.name))]
    if not ranges:
        raise InputError(f"{store.location}: no port or queue counters to take demand from; give --demand or --load")
    first, last = min(start for start, _ in ranges), max(end for _, end in ranges)
    end = last if end_ns is None else min(end_ns, last)
    start = max(first, end - length_ns if start_ns is None else start_ns)
    if start > end:
        raise InputError(
            f"{store.location}: no counters in that time; it has {format_time(first)} to {format_time(last)}"
        )
    return start, end


def measure(store: Store, topology: Topology, window: Window) -> Measured:
    sent, paused = sent_and_paused(store, topology, window)
    timings = Timings(store, _covered_from_ns(sent.since_ns, window[0]), window[1])
    return Measured(sent, paused, running_in(store, topology, window), timings)


def _covered_from_ns(since_ns: Floats, start_ns: int) -> int:
    """A sample's interval begins before the window. Those of a few devices that were away must not lead far back."""
    return int(np.quantile(np.append(since_ns[since_ns < start_ns], start_ns), 0.01, method="lower"))
