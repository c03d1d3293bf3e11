"""For how much of the time that its counters cover each host was in transfers.

A job may have begun, hung or ended in that time, or have made only a step or two, so its transfers count where they
fell. But timings can be late or missing too, and then the counters' evenness shows for how long the traffic went on.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.workload.timings import Timings
from fabricscope.model.topology import Floats, Ints
from fabricscope.model.units import SECOND

# Shares that differ by less are the same.
_SAME = 0.02
# Timings may reach the store this much later than counters.
_LATE_NS = 15 * SECOND


class Counted(NamedTuple):
    """What the counters say of some hosts."""

    since_ns: Floats
    until_ns: Floats
    gbps: Floats
    evenness: Floats
    """The mean over the rate of the busy samples."""


def transfer_shares(timings: Timings, jobs: list[str], job: Ints, hosts: Counted) -> tuple[Floats, Floats]:
    """The least and the most for each host, or 0 and 1 without timings. `job` is an index in `jobs`."""
    least, most = np.zeros(len(job)), np.ones(len(job))
    for (number,), own in pl.DataFrame({"job": job}).with_row_index().filter(pl.col("job") >= 0).group_by("job"):
        if (name := jobs[number]) in timings.shares:
            at = own["index"].to_numpy()
            least[at], most[at] = _of_job(timings, name, Counted(*(one[at] for one in hosts)))
    return least, np.where(most > 0, most, 1)


def _of_job(timings: Timings, name: str, hosts: Counted) -> tuple[Floats, Floats]:
    edges, usual = timings.transfers(name), np.full(len(hosts.gbps), timings.shares[name])
    since_ns, until_ns = np.maximum(hosts.since_ns, timings.start_ns), hosts.until_ns
    if np.isnan(until_ns).all():
        return usual, usual
    so_far, length_ns = np.r_[0, np.repeat(np.diff(edges).cumsum(), 2)[:-1]], np.maximum(until_ns - since_ns, 1)
    counted = (np.interp(until_ns, edges.ravel(), so_far) - np.interp(since_ns, edges.ravel(), so_far)) / length_ns
    counted, supposed = np.where(np.isnan(counted), np.nanmean(counted), counted), usual * hosts.evenness
    pace_ns = np.diff(edges[:, 1]).max(initial=0)
    lead_ns, lag_ns = edges[0, 0] - np.nanmin(since_ns), np.nanmax(until_ns) - edges[-1, 1]
    if max(lead_ns, lag_ns - _LATE_NS) > 2 * pace_ns:
        return counted, np.maximum(counted, supposed) if counted.sum() < (1 - _SAME) * supposed.sum() else counted
    late = usual * np.fmax(until_ns - edges[-1, 1], 0) / np.fmax(length_ns, 1) * (lag_ns > pace_ns)
    counted = np.minimum(counted + late, np.maximum(counted, supposed))
    # The usual share depends on no clock, so it is better unless the counters are seen to follow the transfers.
    if abs(counted.mean() / usual[0] - 1) <= _SAME or _spread(hosts.gbps, counted) > _spread(hosts.gbps, usual) + _SAME:
        counted = usual
    return counted, counted


def _spread(gbps: Floats, shares: Floats) -> float:
    """Of the rates that these shares would give a job's hosts."""
    known = (gbps > 0) & (shares > 0)
    return float(np.log(gbps[known] / shares[known]).std()) if known.any() else 0
