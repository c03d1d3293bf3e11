"""The stretch of time to take demand from: one in which no link changed.

A change moves traffic between ports, which are polled at different moments or, on a dead switch, no longer. So means
that span one do not add up: the traffic that moved is counted on both its ways, or on neither. A failure may also stall
jobs, which want no less for that, so of several stretches the busiest counts.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.analytics.capacity.workload.counters import Window, samples
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.polls import usual_poll_ns
from fabricscope.model.schema import Table
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Floats, Ints, Topology

FEWEST_POLLS = 2
# Over a shorter stretch the mean depends on where in their steps the jobs were. So it must be busier by up to this much
# to count, and is not worth having just to avoid the changes of a link or two.
_LONG_SHARE, _SHORT_DISCOUNT, _FEW_CHANGES = 1 / 3, 0.2, 4
_STEPS = 1000
# A row says that its port is down (0) or up (1), or neither.
_UNTOLD, _N_STATES = 2, 3


class _Reports(NamedTuple):
    """Of one table, in a window that is cut into `_STEPS`."""

    rows: Ints
    gbps: Floats
    """Summed over each step."""
    first: NDArray[np.int16]
    last: NDArray[np.int16]
    """The steps between which a port reported a state, for each port and state."""
    poll_ns: float


def steady_stretch(store: Store, topology: Topology, window: Window, length_ns: int, until_ns: int = 0) -> Window:
    """The busiest in `window`, of at most `length_ns`. If links change all the time, it is among the calmest.

    One that lasts beyond `until_ns` comes before any that does not.
    """
    (start, end), reports = window, _reports(store, PORTS, topology, window)
    if not reports.gbps.any():
        queues = _reports(store, QUEUES, topology, window)
        reports = queues._replace(first=np.r_[queues.first, reports.first], last=np.r_[queues.last, reports.last])
    step_ns, poll_ns = (
        (end - start + 1) / _STEPS,
        max(reports.poll_ns, usual_poll_ns(store.tables[QUEUES.name], *window)),
    )
    if not reports.poll_ns or FEWEST_POLLS * poll_ns >= end - start:
        return max(start, end - length_ns), end
    poll, least, most = (math.ceil(ns / step_ns) for ns in (poll_ns, FEWEST_POLLS * poll_ns, length_ns))
    long = max(least, round(_LONG_SHARE * most))
    firsts, stops = _calm_runs(_disturbances(reports, poll), least, long)
    gbps, lengths = _near(reports.gbps, poll) / _near(np.ones(_STEPS), poll), np.minimum(stops - firsts, most)
    busy = np.array([gbps[stop - length : stop].mean() for stop, length in zip(stops, lengths, strict=True)])
    busy *= 1 - _SHORT_DISCOUNT * (1 - lengths / long).clip(0)
    chosen = np.lexsort((stops, busy, start + stops * step_ns > until_ns))[-1]
    end -= int((_STEPS - stops[chosen]) * step_ns)
    return max(start + int(firsts[chosen] * step_ns), end - length_ns), end


def _calm_runs(disturbed: Floats, least: int, long: int) -> tuple[Ints, Ints]:
    """Where each begins and stops. One more link that flaps is not worth cutting for, where some always do."""
    briefly, at_length = (2 * np.nanmin(pl.Series(disturbed).rolling_max(one).to_numpy()) for one in (least, long))
    calm = disturbed <= max(briefly, min(at_length, _FEW_CHANGES))
    firsts, stops = np.flatnonzero(np.diff(calm, prepend=False, append=False)).reshape(-1, 2).T
    return firsts[stops - firsts >= least], stops[stops - firsts >= least]


def _disturbances(reports: _Reports, poll: int) -> Floats:
    """For each step, how many changes its samples may span. A `poll` is that many steps long.

    A change is seen up to a poll after it, and is in the samples of other ports for up to a poll.
    """
    began, ceased = reports.first[reports.first > 1.5 * poll], reports.last[reports.last < _STEPS - 1.5 * poll]
    changes = _near(np.bincount(np.concatenate([began, ceased + poll]), minlength=_STEPS), poll)
    # While a collector is away nothing is seen to change, but there is nothing to measure either.
    heard = _near(reports.rows, poll) / _near(np.ones(_STEPS), poll)
    return changes + len(reports.first) * (heard < heard.max() / 3)


def _near(values: Ints | Floats, reach: int) -> Floats:
    """For each step, the sum of those within `reach`."""
    return np.convolve(values, np.ones(2 * reach + 1))[reach:-reach]


def _reports(store: Store, table: Table, topology: Topology, window: Window) -> _Reports:
    (start, end), n = window, topology.n_ports
    first, last = (np.full(_N_STATES * n, step, np.int16) for step in (_STEPS, -1))
    counts, shortest_ns = np.zeros(_STEPS, np.int64), np.full(n, np.nan, np.float32)
    gbps, own = np.zeros(_STEPS), ["tx_gbps", "up"] if table is PORTS else ["gbps"]
    for ports, rows in samples(store, table.name, topology, window, ["ts_ns", "interval_ns", *own]):
        steps = ((rows["ts_ns"] - start) // ((end - start) // _STEPS + 1)).cast(pl.Int16).to_numpy()
        states = ports + n * (rows["up"].cast(pl.Int64).fill_null(_UNTOLD).to_numpy() if "up" in rows else _UNTOLD)
        np.minimum.at(first, states, steps)
        np.maximum.at(last, states, steps)
        np.fmin.at(shortest_ns, ports, rows["interval_ns"].cast(pl.Float32).to_numpy())
        counts += np.bincount(steps, minlength=_STEPS)
        gbps += np.bincount(steps, rows[own[0]].fill_null(0).to_numpy(), _STEPS)
    polls_ns, reported = shortest_ns[shortest_ns > 0], last >= 0
    poll_ns = float(np.quantile(polls_ns, 0.9)) if len(polls_ns) else 0
    return _Reports(counts, gbps, first[reported], last[reported], poll_ns)
