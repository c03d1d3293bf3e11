"""What shows only against a port's own long past: corrected errors that rise, and traffic that stops.

A running mean would follow both, so each has a memory that outlasts the fault.
"""

import numpy as np

from fabricscope.analytics.state.arrays import Reals, first_known
from fabricscope.ingest.wire.digest_tables import ALONE, AMONG_FEW
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import SECOND

Rows = dict[str, Reals]
KEPT = ("corrected_level", "worked_s")
"""Beside the `TRENDS` of a digest."""

_DAY_S, _HOUR_S = 86_400, 3600
_FAST_GBPS = 400
# A port is sent to the correlator from here on, which is short of any sensible limit for a fault.
_RISEN_BY, _LEAST_ERROR_RATIO, _HIGH_ERROR_RATIO = 10, 1e-7, 2e-5
_FIRST_SAMPLES, _SMOOTHING = 3, 1 / 8
# Below the first, a link has only protocols' chatter. The second is of what it used to carry.
_CHATTER_GBPS, _IDLE_BELOW = 0.1, 0.01
_LONG_SPELL_S, _LEAST_WORK_S = 30, 20
# Load is even if this share of the uplinks are within a quarter of the usual. The others may lead elsewhere.
_MOST, _ALIKE = 0.8, 0.25


def follow_fec(before: Rows, now: Rows, gap_ns: Ints, interval_ns: Ints, line_gbps: Reals) -> Mask:
    """The baseline is the lowest level that the port has kept up, and takes a week to rise. Returns those to send."""
    # A short gap may only be a late time stamp.
    seconds = np.where(gap_ns > 0, np.maximum(gap_ns, interval_ns) / SECOND, np.nan).astype(np.float32)
    rate = now["corrected_per_s"][:] = now["corrected"] / seconds
    # A link that may be down corrects next to nothing, however bad it is.
    telling = ((rate > 0) & (now["up"] != 0)) | ((rate == 0) & (now["up"] == 1))
    level, usual = before["corrected_level"], before["corrected_baseline"]
    young = ~(before["learnt"] >= _FIRST_SAMPLES)
    moved = first_known(level + (rate - level) * np.where(young, np.float32(0.5), np.float32(_SMOOTHING)), rate)
    level = now["corrected_level"][:] = np.where(telling, np.fmax(moved, 1), level)
    raised = usual * (1 + np.nan_to_num(seconds) / (7 * _DAY_S))
    now["corrected_baseline"][:] = np.where(young, level, np.fmin(raised, level))
    ratio = rate / (1e9 * first_known(line_gbps, now["speed_gbps"], _FAST_GBPS).clip(1))
    return np.asarray((ratio > _HIGH_ERROR_RATIO) | ((ratio > _LEAST_ERROR_RATIO) & (rate > _RISEN_BY * usual)))


def follow_load(before: Rows, now: Rows, gap_ns: Ints) -> None:
    """What the port carries when it carries anything, and for how long it has not. Long idle spells offset its work."""
    load, seconds = np.fmax(now["rx_gbps"], now["tx_gbps"]), (gap_ns / SECOND).astype(np.float32)
    carried, idle_s, worked_s = (first_known(before[name], 0) for name in ("carried_gbps", "idle_s", "worked_s"))
    works = load > np.fmax(_IDLE_BELOW * carried, _IDLE_BELOW * _CHATTER_GBPS)
    rests = ~works & (load == load)
    learnt = np.where(carried > _CHATTER_GBPS, carried + (load - carried) * _SMOOTHING, load)
    now["carried_gbps"][:] = np.where(works, learnt, carried * (1 - np.minimum(seconds / _DAY_S, 1)))
    now["idle_s"][:] = np.where(works, 0, idle_s + seconds * rests)
    now["worked_s"][:] = (worked_s + works * (seconds - idle_s * (idle_s >= _LONG_SPELL_S))).clip(-_HOUR_S, _HOUR_S)
    now["stranded"][:] = 0


def find_stranded(now: Rows, poll: Ints, upward: Mask) -> Mask:
    """Marks the uplinks that have fallen idle while most of their device's others work, and returns them."""
    idle = upward & (now["idle_s"] > 0) & (now["carried_gbps"] > _CHATTER_GBPS) & (now["worked_s"] >= _LEAST_WORK_S)
    if not idle.any():
        return np.asarray(idle)
    ways = np.fmax([now["rx_gbps"], now["tx_gbps"]], 0) * upward
    load, carried = ways.max(axis=0), now["carried_gbps"]
    busy = load > _CHATTER_GBPS
    n_idle, n_busy, lost, gained = (
        np.bincount(poll, one).take(poll) for one in (idle, busy, idle * carried, busy * (load - carried))
    )
    few = idle & (n_busy > 0) & ((n_idle == 1) | (3 * n_idle <= n_busy))
    # Where a few flows are hashed, loads are uneven, and a link falls idle whenever one of them ends or moves.
    beside = np.flatnonzero(busy & np.isin(poll, poll[few]))
    even = np.isin(poll, _even_polls(ways[:, beside], poll[beside]))
    alone = even & ((3 * n_idle <= n_busy) | (2 * gained >= lost))
    now["stranded"][few] = np.where(alone, ALONE, AMONG_FEW)[few]
    return np.asarray(few)


def _even_polls(ways: Reals, poll: Ints) -> Ints:
    """Those in which most links carry alike, in both directions."""
    polls, of_link, counts = np.unique(poll, return_inverse=True, return_counts=True)
    middles = counts.cumsum() - (counts + 1) // 2
    usual = np.array([way[np.lexsort((way, poll))][middles] for way in ways])[:, of_link]
    alike = (abs(ways - usual) <= _ALIKE * usual.max(axis=0)).all(axis=0)
    return polls[np.bincount(of_link, alike) >= _MOST * counts]
