"""Takes a series from one sample to the next, allowing for polls that are doubled, late, cached or missed."""

from typing import NamedTuple

import numpy as np

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.worker import trends
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.wire.digest_tables import LOADS, NORMAL_OVER_SAMPLES, SEEN_PFC, TRENDS, WITH_PREVIOUS
from fabricscope.model.tables import PORTS, SIGNALS
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MS

CALM, ABNORMAL, ALARMING = range(3)
SETTLED_GAPS = 3
"""A cadence is known after this many gaps. The first may only be that between two collectors."""
AT, INTERVAL, LAST_GAP, GAPS, HELD = range(5)
"""The rows of `Samples.clocks`. `HELD` has a bit for each rate that awaits a second zero."""

_EARLY_BELOW = 0.75
# Devices that cache their counters refresh them about once a second, or more slowly.
_CACHED_FROM_NS = 250 * MS
# A link this full has no room for a sibling's traffic.
_BUSY = 0.6
_FIRST_SAMPLES, _SLOWER_IN_A_FAULT = 5, 10
_CHRONIC, _CHRONIC_AFTER = 0.9, 3
# A port that is always abnormal is judged between the two levels when a signal is this many times its normal.
_RISEN, _RISEN_BY = 1.5, 3
# Adding this and taking it away keeps a fading mean from the subnormal numbers, which are slow on some processors.
_LEAST_MEAN = np.float32(1e-12)
_HOLDS_TRAFFIC = ("paused_fraction", "pfc_rx_per_s", "xmit_wait_per_s")
# To repeat one of these for a cached reading would make one burst look like a lasting fault.
_IN_BURSTS = ("retransmits_per_s",)


class Samples(NamedTuple):
    """A column for each: all that is known of its series as of that sample."""

    clocks: Ints
    values: Reals

    def take(self, places: Ints) -> "Samples":
        taken = Samples(np.empty((5, len(places)), np.int64), np.empty((len(self.values), len(places)), np.float32))
        # Row by row, as NumPy would first copy a matrix that has room to spare.
        for row, into in zip([*self.clocks, *self.values], [*taken.clocks, *taken.values], strict=True):
            row.take(places, out=into, mode="clip")
        return taken


class Judge:
    """Of one table. `names` are the rows of `Samples.values`, and begin with those that are given."""

    def __init__(self, table: str) -> None:
        self.signals = signals = [one for one in SIGNALS[table] if one.over_time]
        self.given = [*(one.name for one in signals), SEEN_PFC]
        remembered = [name for name in WITH_PREVIOUS if name in self.given]
        learnt = [one.name for one in signals if one.has_baseline]
        self.has_trends = table == PORTS.name
        self.names = [*self.given, *(f"{name}_previous" for name in remembered)]
        self.names += [*(*TRENDS, *trends.KEPT) * self.has_trends, "level", "judged"]
        self._normals = slice(len(self.names), -1)
        self.names += [*(f"{name}_normal" for name in (*learnt, "abnormal")), "learnt"]
        self.row = {name: row for row, name in enumerate(self.names)}
        self._remembered = [(self.row[name], self.row[f"{name}_previous"]) for name in remembered]
        self._learnt = [self.row[name] for name in (*learnt, "judged")]
        self._rates = [self.row[one.name] for one in signals if one.over_time == "rate"]
        self._may_be_held = np.array([self.names[row] not in _IN_BURSTS for row in self._rates], np.bool_)[:, None]
        self._never_normal = [self.row[one.name] for one in signals if not one.can_be_normal]
        self._may_rise = [
            (self.row[one.name], self.row[f"{one.name}_normal"])
            for one in signals
            if one.can_be_normal and one.has_baseline
        ]
        self._peaks = [self.row[one.name] for one in signals if one.over_time == "peak"]
        self._loads = [self.row[one.name] for one in signals if one.name in LOADS]
        self._holds = [self.row[name] for name in _HOLDS_TRAFFIC if name in self.row]
        limits = [(one.abnormal_above, one.alarming_above) for one in signals]
        self._limits = np.array(limits, np.float32).T.reshape(2, -1, 1)

    def unknown(self, count: int) -> Samples:
        found = Samples(np.zeros((5, count), np.int64), np.full((len(self.names), count), np.nan, np.float32))
        found.clocks[AT], found.values[-1] = NEVER, 0
        return found

    def advance(self, before: Samples, now: Samples, line_gbps: Reals) -> None:
        """`now` has its time, its given values and, as `LAST_GAP`, the time since its counters last came, or 0."""
        clocks, was = now.clocks, before.clocks
        own, told = (clocks[AT] - was[AT]) * (was[AT] != NEVER), clocks[LAST_GAP]
        # The same counters may have come since in rows of another form.
        gap = np.where((told > 0) & ((told < own) | (own == 0)), told, own)
        early = (gap == own) & (gap < _EARLY_BELOW * was[INTERVAL])
        _follow_cadence(was, clocks, gap)
        clocks[HELD] = 0
        still = self._has_stopped(before.values, now.values) & (gap == own) & (was[INTERVAL] >= _CACHED_FROM_NS)
        if len(odd := np.flatnonzero(early | still | (was[HELD] != 0))):
            now.values[:, odd], clocks[HELD, odd] = self._mended(
                before.take(odd), now.take(odd), early[odd], still[odd]
            )
        for row, previous in self._remembered:
            now.values[previous] = np.where(early, before.values[previous], before.values[row])
        self._learn(before.values, now.values)
        self._judge(now.values, line_gbps)
        if self.has_trends:
            past, present = self.by_name(before), self.by_name(now)
            trends.follow_load(past, present, gap)
            rising = trends.follow_fec(past, present, gap, clocks[INTERVAL], line_gbps)
            np.fmax(present["level"], rising, out=present["level"])

    def by_name(self, samples: Samples) -> trends.Rows:
        return dict(zip(self.names, samples.values, strict=True))

    def is_held(self, values: Reals) -> Mask:
        return np.asarray((values[self._holds] > 0).any(axis=0))

    def _has_stopped(self, before: Reals, values: Reals) -> Mask:
        """It has suddenly sent nothing, though nothing held it."""
        if not self._loads:
            return np.zeros(values.shape[1], np.bool_)
        still = (np.fmax.reduce(values[self._loads]) == 0) & (before[self._rates] > 0).any(axis=0)
        still &= ~self.is_held(values)
        return np.asarray(still & (values[self.row["up"]] != 0) if "up" in self.row else still)

    def _mended(self, before: Samples, now: Samples, early: Mask, still: Mask) -> tuple[Reals, Ints]:
        """A rate over a short gap is mostly noise, so it counts only for its part of an interval.

        A cached reading shows as no traffic, and the next as twice the usual. So a sudden zero has to come a second
        time to be believed, and otherwise the two samples count as one.
        """
        values, gap, bits = now.values, now.clocks[LAST_GAP], 1 << np.arange(len(self._rates))[:, None]
        old, new = before.values[self._rates], values[self._rates]
        was_held = before.clocks[HELD] & bits != 0
        held = np.where(was_held, early & ~(new > 0), still & ~early & (new == 0) & (old > 0) & self._may_be_held)
        blended = np.where(early & (old == old), old + (new - old) * gap / before.clocks[INTERVAL].clip(1), new)
        together = new * gap / (gap + before.clocks[LAST_GAP]).clip(1)
        values[self._rates] = np.where(held, old, np.where(was_held, together, blended))
        for row in self._peaks:
            values[row] = np.where(early, np.fmax(values[row], before.values[row]), values[row])
        return values, (held * bits).sum(axis=0)

    def _judge(self, values: Reals, line_gbps: Reals) -> None:
        abnormal, alarming = values[: len(self.signals)] > self._limits
        # Some watermarks are never cleared, and one that has not moved is old news.
        for row, previous in self._remembered:
            abnormal[row] &= (values[row] != values[previous]) | (row not in self._peaks)
        judged = values[self.row["judged"]] = np.where(alarming.any(axis=0), ALARMING, abnormal.any(axis=0))
        # A port that nearly always marks a little is as it normally is.
        usual = (judged == ABNORMAL) & (values[-2] > _CHRONIC) & (values[-1] >= _CHRONIC_AFTER)
        usual &= ~abnormal[self._never_normal].any(axis=0)
        for row, normal in self._may_rise if usual.any() else ():
            risen = usual & abnormal[row] & (values[row] > _RISEN_BY * values[normal])
            usual, values[self.row["judged"], risen] = usual & ~risen, _RISEN
        busy = (values[self._loads] > _BUSY * line_gbps).any(axis=0)
        values[self.row["level"]] = np.maximum(judged * ~usual, busy)

    def _learn(self, before: Reals, now: Reals) -> None:
        """From the sample before, so that none is compared with itself. A fault is slow to become the normal."""
        judged, means, moved = before[self.row["judged"]], before[self._normals], before[self._learnt]
        # A series' first sample has no rates, and so cannot be judged.
        moved[-1] = np.where(before[-1] > 0, np.minimum(judged, ABNORMAL), np.nan)
        count = now[-1] = np.minimum(before[-1] + (judged == judged), NORMAL_OVER_SAMPLES)
        in_a_fault = (judged >= _RISEN) & (count > _FIRST_SAMPLES)
        now[self._normals] = np.fmax(means, moved)
        moved -= means
        moved /= np.where(in_a_fault, np.float32(_SLOWER_IN_A_FAULT * NORMAL_OVER_SAMPLES), count.clip(1))
        moved += means + _LEAST_MEAN
        np.copyto(now[self._normals], moved - _LEAST_MEAN, where=moved == moved)


def _follow_cadence(was: Ints, clocks: Ints, gap: Ints) -> None:
    """The interval is a mean of the gaps by their length, so that extra polls between the regular ones count little."""
    known = was[INTERVAL]
    clocks[LAST_GAP], clocks[GAPS] = gap, np.minimum(was[GAPS] + (gap > 0), SETTLED_GAPS)
    weight = np.minimum(gap / (known + 1), 1)
    moved = known + (np.minimum(gap - known, known >> 1) * weight / 2).astype(np.int64)
    # An outage is no new cadence, but the same gap twice is.
    again = (abs(gap - was[LAST_GAP]) < gap >> 3) & ((gap > known) | (gap < known >> 3))
    clocks[INTERVAL] = np.where(again | ((gap > known) & (was[GAPS] < SETTLED_GAPS)), gap, moved)
