"""The stretch of time to take demand from: one in which no link changed.

A change moves traffic between ports, which are polled at different moments or, on a dead switch, no longer. So means
that span one do not add up: the traffic that moved is counted on both its ways, or on neither.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.analytics.capacity.workload.counters import Window, samples
from fabricscope.ingest.store import Store
from fabricscope.model.schema import Table
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Ints, Topology

FEWEST_POLLS = 2
# Over a shorter stretch the mean would depend too much on where in their steps the jobs were.
_LEAST_SHARE = 1 / 3
_STEPS = 1000
# A row says that its port is down (0) or up (1), or neither.
_UNTOLD, _N_STATES = 2, 3


class _Reports(NamedTuple):
    """Of one table, in a window that is cut into `_STEPS`."""

    rows: Ints
    """In each step."""
    first: NDArray[np.int16]
    last: NDArray[np.int16]
    """The steps between which a port reported a state, for each port and state."""
    poll_ns: float


def steady_stretch(store: Store, topology: Topology, window: Window, length_ns: int) -> Window:
    """The latest in `window` that is long enough, cut to `length_ns`. If links change all the time, the calmest."""
    (start, end), reports = window, _reports(store, PORTS, topology, window)
    if not reports.poll_ns:  # `ports` has no counters, so the rates will be those of `queues`
        queues = _reports(store, QUEUES, topology, window)
        reports = queues._replace(first=np.r_[queues.first, reports.first], last=np.r_[queues.last, reports.last])
    step_ns, poll_ns = (end - start + 1) / _STEPS, max(reports.poll_ns, _queue_poll_ns(store, window))
    least_ns = max(FEWEST_POLLS * poll_ns, _LEAST_SHARE * length_ns)
    if not reports.poll_ns or least_ns >= end - start:
        return max(start, end - length_ns), end
    disturbed = _disturbances(reports, math.ceil(poll_ns / step_ns))
    worst = pl.Series(disturbed).rolling_max(math.ceil(least_ns / step_ns)).to_numpy()
    # One more link that flaps is not worth cutting for, where some always do.
    calm = 2 * np.nanmin(worst)
    last = int(np.flatnonzero(worst <= calm)[-1])
    first = np.flatnonzero(disturbed[:last] > calm).max(initial=-1) + 1
    end -= int((_STEPS - 1 - last) * step_ns)
    return max(start + int(first * step_ns), end - length_ns), end


def _disturbances(reports: _Reports, poll: int) -> Ints:
    """For each step, how many changes its samples may span. A `poll` is that many steps long.

    A change is seen up to a poll after it, and is in the samples of other ports for up to a poll.
    """

    def near(counts: Ints) -> Ints:
        return np.convolve(counts, np.ones(2 * poll + 1, np.int64))[poll:-poll]

    began, ceased = reports.first[reports.first > 1.5 * poll], reports.last[reports.last < _STEPS - 1.5 * poll]
    changes = near(np.bincount(np.concatenate([began, ceased + poll]), minlength=_STEPS))
    # While a collector is away nothing is seen to change, but there is nothing to measure either.
    heard = near(reports.rows) / near(np.ones(_STEPS, np.int64))
    return changes + len(reports.first) * (heard < heard.max() / 3)


def _reports(store: Store, table: Table, topology: Topology, window: Window) -> _Reports:
    (start, end), n = window, topology.n_ports
    first, last = (np.full(_N_STATES * n, step, np.int16) for step in (_STEPS, -1))
    counts, shortest_ns = np.zeros(_STEPS, np.int64), np.full(n, np.nan, np.float32)
    columns = ["ts_ns", "interval_ns", "up"] if table is PORTS else ["ts_ns", "interval_ns"]
    for ports, rows in samples(store, table.name, topology, window, columns):
        steps = ((rows["ts_ns"] - start) // ((end - start) // _STEPS + 1)).cast(pl.Int16).to_numpy()
        states = ports + n * (rows["up"].cast(pl.Int64).fill_null(_UNTOLD).to_numpy() if "up" in rows else _UNTOLD)
        np.minimum.at(first, states, steps)
        np.maximum.at(last, states, steps)
        np.fmin.at(shortest_ns, ports, rows["interval_ns"].cast(pl.Float32).to_numpy())
        counts += np.bincount(steps, minlength=_STEPS)
    polls_ns, reported = shortest_ns[shortest_ns > 0], last >= 0
    return _Reports(counts, first[reported], last[reported], float(np.quantile(polls_ns, 0.9)) if len(polls_ns) else 0)


def _queue_poll_ns(store: Store, window: Window) -> float:
    files = store.tables[QUEUES.name].listing().between(*window)
    return float(files.select(pl.max_horizontal(pl.col("^min.interval_ns$"), 0).median()).item() or 0)
