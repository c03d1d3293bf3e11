"""Finds wrong clocks in a sorted recording, by where each device's rows begin and end against those of the others.

A device that starts late or stops early is off at one end only. A wrong clock is off at both by the same amount, or the
two ends differ by no more than a crystal drifts. Whether a clock has stepped, only its own rows can show.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.majority import TOLERANCE_NS, least_wrong_ns
from fabricscope.ingest.event_time.steps import Suspect
from fabricscope.ingest.event_time.times import BEFORE_ALL, clock_names, event_times
from fabricscope.ingest.store.analyses import WrongClock
from fabricscope.model.keys import KeyIndex, by_group
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import COLLECTIVES, TABLES
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import HOUR, SECOND

# Polls are counted by the periods of this length in which a device has rows, as its ports' times may differ.
_PERIOD_NS = 3 * SECOND
_LEAST_POLLS = 3
# NTP gives up on a clock that drifts by half of this.
_MOST_DRIFT = 0.001
_MOST_DRIFT_STEPS = 200
_MOST_ASKED = 4096
_LEAST = pl.max_horizontal(3 * pl.col("poll"), TOLERANCE_NS)
"""`least_wrong_ns` of each device."""
_KEYS = ("group", "device")


class _Timeline(NamedTuple):
    device: str
    first: int
    last: int
    polls: int
    hole: int
    """The longest time between two of its rows."""
    rows: int
    poll: int
    """The usual time between its polls."""


class _Usual(NamedTuple):
    """Of the largest set of devices that agree."""

    first: int
    last: int
    polls: int
    hole: int
    share: float

    def stands_out_among(self, devices: int) -> bool:
        """Captures that were taken of one device after another agree with none."""
        return self.share >= 1 / 3 and self.share * devices >= 1.5


class Timelines:
    """Ranks are held against the others of their job, and a whole job against the counters."""

    def __init__(self) -> None:
        self._of, self._clocks = dict[str, pl.DataFrame](), KeyIndex()

    def extend(self, batch: Batch) -> None:
        """By later rows."""
        for table in (TABLES[name] for name in batch.keys() & TABLES):
            if table.shape in ("samples", "intervals") and (rows := batch[table.name]).height:
                self._join(table.name, _spans(self._clocks, clock_keys(table, rows), event_times(table, rows)))

    def add(self, other: "Timelines") -> None:
        for name, spans in other._of.items():
            self._join(name, spans)

    def wrong_clocks(self) -> tuple[list[WrongClock], list[Suspect]]:
        """And the devices whose clocks may have stepped."""
        found, suspects, of_counters = list[WrongClock](), list[Suspect](), list[_Usual]()
        ends = (one["first", "last"].to_numpy() for one in self._of.values())
        everyone = np.vstack([np.empty((0, 2), np.int64), *ends])
        everyone = everyone[:: 1 + len(everyone) // _MOST_ASKED]
        for name in sorted(self._of, key=lambda name: (name == COLLECTIVES.name, name)):
            groups = _with_polls(self._of[name]).sort(*_KEYS).partition_by("group", include_key=False, as_dict=True)
            for (group,), spans in groups.items():
                usual, shift_ns = _usual(spans, everyone), 0
                if name != COLLECTIVES.name:
                    of_counters.append(usual)
                elif of_counters and usual.share >= 2 / 3:
                    shift_ns = _shift_of_job(usual, of_counters, int(spans["poll"][0]))
                found += _wrong_among(name, spans, usual, shift_ns)
                if usual.stands_out_among(spans.height):
                    odd = _uneven(spans, usual)["device", "rows"].iter_rows()
                    suspects += (
                        Suspect(name, group, one, rows, usual.first, usual.last, shift_ns) for one, rows in odd
                    )
        return found, suspects

    def _join(self, table: str, spans: pl.DataFrame) -> None:
        spans = pl.concat([self._of.get(table, spans.clear()), spans]).sort(*_KEYS, "first")
        follows = (pl.col("group") == pl.col("group").shift()) & (pl.col("device") == pl.col("device").shift())
        before_ns = pl.when(follows).then(pl.col("last").shift())
        between = (pl.col("first") - before_ns).fill_null(0)
        spans = spans.with_columns(
            # A period may be cut between two batches.
            polls=pl.col("polls") - (pl.col("first") // _PERIOD_NS == before_ns // _PERIOD_NS).fill_null(False),
            hole=pl.max_horizontal("hole", between),
        )
        joined = pl.min("first"), pl.max("last"), pl.sum("polls"), pl.max("hole"), pl.sum("rows")
        self._of[table] = spans.group_by(_KEYS).agg(joined)


def clock_keys(table: Table, rows: pl.DataFrame) -> pl.DataFrame:
    """Each row's `device`, and the `group` that it is held against."""
    return rows.select(group=pl.col("job") if table is COLLECTIVES else pl.lit(""), device=clock_names(table, rows))


def _spans(index: KeyIndex, keys: pl.DataFrame, times: Ints) -> pl.DataFrame:
    """A row for each clock that has a time. `times` are in order."""
    clocks = index.admit(keys)[0]
    counts = np.bincount(clocks)
    rows = np.flatnonzero((np.diff(clocks, prepend=-1) | np.diff(times, prepend=0) != 0) & (times > BEFORE_ALL))
    clocks, order = by_group(clocks[rows])
    times, starts = times[rows[order]], np.flatnonzero(np.diff(clocks, prepend=-1))
    gaps, polls = np.diff(times, prepend=0), np.diff(times // _PERIOD_NS, prepend=0) != 0
    gaps[starts], polls[starts] = 0, True
    return keys[rows[order[starts]]].with_columns(
        first=np.minimum.reduceat(times, starts),
        last=np.maximum.reduceat(times, starts),
        polls=np.add.reduceat(polls, starts, dtype=np.int64),
        hole=np.maximum.reduceat(gaps, starts),
        rows=counts[clocks[starts]],
    )


def _with_polls(spans: pl.DataFrame) -> pl.DataFrame:
    poll = (pl.col("last") - pl.col("first") - pl.col("hole")) // (pl.col("polls") - 2).clip(1)
    poll = pl.max_horizontal(poll, poll.median().over("group").cast(pl.Int64), _PERIOD_NS)
    return spans.with_columns(poll=poll)


def _usual(spans: pl.DataFrame, everyone: Ints) -> _Usual:
    """Without a clear majority, the set that agrees with most of `everyone`, in any table. Then one without a hole."""
    least_ns, own = least_wrong_ns(int(np.median(spans["poll"]))), spans["first", "last"].to_numpy()

    def agreeing(among: Ints, ends: Ints) -> Mask:
        return np.asarray((abs(among - ends) <= least_ns).all(axis=1))

    def support(ends: Ints) -> tuple[int, int]:
        thirds = min(2, int(3 * agreeing(own, ends).mean()))
        return thirds, int(agreeing(own if thirds == 2 else everyone, ends).sum())

    # Some evenly spread devices are enough to have one of any large set among them.
    tried = spans.sort(pl.col("hole") > least_ns, "first").gather_every(1 + spans.height // 64)["first", "last"]
    agree = agreeing(own, max(tried.to_numpy(), key=support))
    middle = spans.filter(agree).select(pl.col("first", "last", "polls", "hole").sort().get(pl.len() // 2))
    return _Usual._make((*middle.row(0), float(agree.mean())))


def _shift_of_job(job: _Usual, of_counters: list[_Usual], poll_ns: int) -> int:
    """A job has its own times, unless it is just as long as the counters' recording."""
    counters = max(of_counters, key=lambda one: one.last - one.first)
    poll_ns = max(poll_ns, (counters.last - counters.first) // max(1, counters.polls - 1))
    start, end = job.first - counters.first, job.last - counters.last
    alike = 2 * abs(end - start) <= 3 * poll_ns and counters.last - counters.first > 10 * poll_ns
    return (start + end) // 2 if alike and least_wrong_ns(poll_ns) < abs(start) <= HOUR else 0


def _wrong_among(table: str, spans: pl.DataFrame, usual: _Usual, shift_ns: int) -> Iterator[WrongClock]:
    is_off = ((pl.col("first") - usual.first).abs() > _LEAST) | ((pl.col("last") - usual.last).abs() > _LEAST)
    off = map(_Timeline._make, spans.filter(is_off, pl.col("polls") >= _LEAST_POLLS).iter_rows())
    wrong = {one.device: offsets for one in off if (offsets := _offsets(one, usual))}
    # Several devices that are hours away are another recording. One or two have the wrong time zone, or no NTP.
    if len(wrong) > 2 or usual.share < 2 / 3:
        wrong = {name: offsets for name, offsets in wrong.items() if max(abs(ns) for _, ns in offsets) <= HOUR}
    if not usual.stands_out_among(spans.height) or usual.share + len(wrong) / spans.height < 2 / 3:
        wrong = {}
    named = spans if shift_ns else spans.filter(pl.col("device").is_in(list(wrong)))
    for device, first_ns, last_ns in named["device", "first", "last"].iter_rows():
        # Spans are of stamps, and a collective's is from before it ended.
        offsets = wrong.get(device, [(first_ns, 0)])
        bounds = [first_ns - HOUR * (table == COLLECTIVES.name), *(from_ns for from_ns, _ in offsets[1:]), last_ns + 1]
        for (from_ns, until_ns), (_, ahead_ns) in zip(pairwise(bounds), offsets, strict=True):
            yield WrongClock(table=table, device=device, ahead_ns=ahead_ns + shift_ns, span=(from_ns, until_ns - 1))


def _uneven(spans: pl.DataFrame, usual: _Usual) -> pl.DataFrame:
    gained = pl.col("last") - pl.col("first") - (usual.last - usual.first)
    odd = (gained.abs() > _LEAST) | (pl.col("hole") > usual.hole + _LEAST // 2)
    return spans.filter(odd, pl.col("polls") >= _LEAST_POLLS)


def _offsets(one: _Timeline, usual: _Usual) -> list[tuple[int, int]]:
    """From when on its clock is how far ahead. Empty if no clock explains it."""
    start, end = one.first - usual.first, one.last - usual.last
    gained, least_ns = end - start, least_wrong_ns(one.poll)
    if 2 * abs(gained) <= 3 * one.poll:
        return [(one.first, start)] if abs(start) > least_ns else []
    # One that began on time and merely stopped early has had fewer polls.
    whole = abs(start) > least_ns or (one.polls == usual.polls and one.poll > _PERIOD_NS)
    if whole and abs(gained) <= _MOST_DRIFT * (one.last - one.first):
        steps = min(_MOST_DRIFT_STEPS, 10 * abs(gained) // min(one.poll, SECOND))
        length_ns = one.last - one.first
        return [(one.first + length_ns * nth // steps, start + gained * nth // steps) for nth in range(steps)]
    return []
