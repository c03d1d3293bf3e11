"""Picks out the few rows of a source that could show a wrong clock, so that all others cost next to nothing."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from fabricscope.model.topology import Ints

VOTERS = 63
"""So many sightings before one say what time it is."""
_ROWS_REMEMBERED, _ROWS_OF_VOTERS, _MOST_PIECES = 131_072, 16_384, 256


class Sighting(NamedTuple):
    """Consecutive rows of one device."""

    device: str
    first_ns: int
    last_ns: int
    skew_ns: int
    """The last time, less the timestamp of its record in the log."""
    start: int = 0
    stop: int = 0


class Sightings:
    """Frames of rows have the columns `device`, `time` and `skew`."""

    def __init__(self, jump_ns: int) -> None:
        self._jump_ns, self._past = jump_ns, pl.DataFrame()

    def has_jump(self, skews: Ints, from_ns: int) -> bool:
        return bool(np.abs(np.diff(skews, prepend=from_ns)).max() > self._jump_ns)

    def remember(self, rows: pl.DataFrame) -> None:
        self._past = self._past.vstack(rows).tail(_ROWS_REMEMBERED)
        if self._past.n_chunks() > _MOST_PIECES:
            self._past = self._past.rechunk()

    def last_times(self, devices: Collection[str]) -> dict[str, int]:
        """Among the rows that are remembered."""
        if self._past.is_empty():
            return {}
        return dict(self._past.filter(pl.col("device").is_in(list(devices)))["device", "time"].iter_rows())

    def latest(self) -> list[Sighting]:
        return listed(self.of(self._past.tail(_ROWS_OF_VOTERS)).tail(VOTERS)) if self._past.height else []

    def of(self, rows: pl.DataFrame) -> pl.DataFrame:
        """With the fields of `Sighting` as columns."""
        devices, times, skews = rows["device"], rows["time"].to_numpy(), rows["skew"].to_numpy()
        cuts = devices[1:].ne_missing(devices[:-1]).to_numpy() | (np.abs(np.diff(times)) > self._jump_ns)
        stops = np.append(np.flatnonzero(cuts) + 1, len(times))
        starts = np.append(0, stops[:-1])
        columns = devices[starts], times[starts], times[stops - 1], skews[stops - 1], starts, stops
        return pl.DataFrame(dict(zip(Sighting._fields, columns, strict=True)))

    def suspects(self, sightings: pl.DataFrame, from_ns: int | None) -> set[str]:
        """The devices on either side of a jump in skew, and those after it that differ from most before them."""
        skews = sightings["skew_ns"].to_numpy()
        padded = np.append(np.full(VOTERS, np.median(skews[:VOTERS]) if from_ns is None else from_ns, np.int64), skews)
        jumps, at = np.abs(np.diff(padded[VOTERS - 1 :])) > self._jump_ns, np.arange(len(skews))
        after = at[at - np.maximum.accumulate(np.where(jumps, at, -VOTERS)) < VOTERS]
        suspect = jumps | np.append(jumps[1:], False)
        suspect[0] |= from_ns is None
        for part in np.array_split(after, 1 + len(after) // _ROWS_OF_VOTERS):
            usual = np.sort(sliding_window_view(padded, VOTERS)[part])[:, VOTERS // 2]
            suspect[part] |= np.abs(skews[part] - usual) > self._jump_ns
        return set(sightings["device"].filter(suspect).unique())


def stretches(sightings: pl.DataFrame, devices: Collection[str]) -> Iterator[tuple[list[Sighting], list[Sighting]]]:
    """Each stretch of the sightings of these devices, after the last of those that were skipped before it."""
    wanted = sightings["device"].is_in(list(devices)).to_numpy()
    bounds, done = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist(), 0
    # Slow polls with uneven time stamps give hundreds of stretches, and a slice of a frame costs more than its rows.
    columns = [column.to_numpy() for column in sightings]

    def between(start: int, stop: int) -> list[Sighting]:
        return list(map(Sighting._make, zip(*(column[start:stop].tolist() for column in columns), strict=True)))

    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        yield between(max(done, start - VOTERS), start), between(start, done := stop)
    yield between(max(done, sightings.height - VOTERS), sightings.height), []


def listed(sightings: pl.DataFrame) -> list[Sighting]:
    return list(map(Sighting._make, sightings.iter_rows()))
