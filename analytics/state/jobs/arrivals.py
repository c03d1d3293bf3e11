"""One snapshot's rows of `collectives`, reduced by column to an entry for each instance, job by job."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.tables import ALL_TO_ALL, COMPUTE
from fabricscope.model.topology import Floats, Ints, Mask

UNKNOWN = -(2**63)
_RANK_BITS = 22
# In an all-to-all, each rank may send another amount.
_INSTANCE = ("job", "attempt", "communicator", "op", pl.when(pl.col("op") != ALL_TO_ALL).then("bytes"), "seq")
_NUMBERS = (
    pl.col("job").hash().reinterpret(signed=True),
    pl.struct(*_INSTANCE).hash().reinterpret(signed=True).alias("instance"),
    pl.col("attempt").fill_null(-1),
    pl.col("seq", "rank", "event_ns"),
    pl.col("duration_ns").fill_null(UNKNOWN),
    pl.col("start_ns").fill_null(AFTER_ALL),
    pl.col("n_ranks", "bytes").fill_null(0),
    pl.coalesce("step", pl.when(pl.col("op") == COMPUTE).then("seq"), UNKNOWN),
    pl.col("host").is_not_null(),
)

Starts = dict[tuple[int, int], int]
"""When each step began, by attempt and step, earliest first."""


class Part(NamedTuple):
    """The ranks that left one instance since the previous snapshot, or else those that entered it."""

    communicator: str | None
    op: str
    size: int | None
    """Of an all-to-all, the most that a rank sends, rounded so that like instances can be compared."""
    attempt: int
    seq: int
    left: bool
    n_ranks: int
    """0 if no row says."""
    event_ns: int
    shortest_ns: int
    longest_ns: int
    last_rank: int
    """The one with the shortest duration."""
    start: int
    stop: int
    """Its rows in the columns of `Arrivals`, which are in order of rank."""
    low_rank: int
    high_rank: int


class Timings(NamedTuple):
    """Rows of `collectives` with their `event_ns`, converted for a whole batch of snapshots at once."""

    rows: pl.DataFrame
    numbers: dict[str, np.ndarray]

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Timings":
        names = rows[["job", "communicator", "op", "bytes", "host"]].rechunk()
        return cls(names, {column.name: column.to_numpy() for column in rows.select_seq(*_NUMBERS)})

    def part(self, rows: slice) -> "Timings":
        return Timings(self.rows[rows], {name: column[rows] for name, column in self.numbers.items()})


class Arrivals:
    def __init__(self, parts: list[Timings]) -> None:
        rows = pl.concat([part.rows for part in parts], rechunk=True) if parts[1:] else parts[0].rows
        columns = {name: np.concatenate([part.numbers[name] for part in parts]) for name in parts[0].numbers}
        job, instance, rank = columns["job"], columns["instance"], columns["rank"]
        entered = columns["duration_ns"] == UNKNOWN
        order = _by_instance(instance, entered, rank)
        starts = np.flatnonzero(_changes(instance[order], entered[order]))
        firsts, sizes = order[starts], np.diff(starts, append=len(order))
        ranked = np.lexsort((instance[firsts], entered[firsts], columns["seq"][firsts], job[firsts]))
        sizes = sizes[ranked]
        self._starts = np.cumsum(sizes) - sizes
        self._order = order = order[np.arange(len(order)) + np.repeat(starts[ranked] - self._starts, sizes)]
        self._rows, self._job, self._step = rows, job[order], columns["step"][order]
        self._n_ranks, self._seq = columns["n_ranks"][order], columns["seq"][order]
        self._bytes = columns["bytes"][order]
        self.attempt: Ints = columns["attempt"][order]
        self.rank: Ints = rank[order]
        self.duration_ns: Ints = columns["duration_ns"][order]
        self.took_ns: Floats = np.where(self.duration_ns > 0, self.duration_ns, np.nan)
        self.start_ns: Ints = columns["start_ns"][order]
        self.event_ns: Ints = columns["event_ns"][order]
        self.has_host: Mask = columns["host"][order]

    def by_job(self) -> Iterator[tuple[str, list[Part], Starts]]:
        """Each job's parts in order of `seq`, and when each of their steps began, earliest first."""
        starts, parts = self._starts, self._parts()
        bounds = np.flatnonzero(_changes(self._job[starts]))
        names = self._column("job", starts[bounds]).to_list()
        steps = self._steps(starts[bounds])
        for name, (first, end), begun in zip(names, pairwise([*bounds.tolist(), len(parts)]), steps, strict=True):
            yield name, parts[first:end], begun

    def hosts(self, at: Ints) -> list[str | None]:
        return self._column("host", at).to_list()

    def _column(self, name: str, at: Ints) -> pl.Series:
        """`gather` would make a query of it, which takes twenty times as long."""
        return self._rows[name][pl.Series(self._order[at].astype(np.uint32))]

    def _parts(self) -> list[Part]:
        starts, duration = self._starts, self.duration_ns
        stops, shortest = np.append(starts[1:], len(duration)), np.minimum.reduceat(duration, starts)
        quickest = np.flatnonzero(duration == np.repeat(shortest, stops - starts))
        numbers = (
            *(self.attempt[starts], self._seq[starts], shortest != UNKNOWN),
            *(np.maximum.reduceat(self._n_ranks, starts), np.maximum.reduceat(self.event_ns, starts)),
            *(shortest, np.maximum.reduceat(duration, starts), self.rank[quickest[quickest.searchsorted(starts)]]),
            *(starts, stops, self.rank[starts], self.rank[stops - 1]),
        )
        communicators, ops, sizes = (self._column(name, starts) for name in ("communicator", "op", "bytes"))
        if (uneven := ops == ALL_TO_ALL).any():
            most = np.maximum.reduceat(self._bytes, starts).clip(1)
            sizes = pl.Series(2 ** (np.round(2 * np.log2(most)) / 2)).cast(pl.Int64).zip_with(uneven, sizes)
        names = communicators.to_list(), ops.to_list(), sizes.to_list()
        return list(map(Part._make, zip(*names, *(column.tolist() for column in numbers), strict=True)))

    def _steps(self, job_starts: Ints) -> list[Starts]:
        runs = np.flatnonzero(_changes(self._job, self.attempt, self._step))
        job, starts = job_starts.searchsorted(runs, "right") - 1, np.minimum.reduceat(self.start_ns, runs)
        begun: list[Starts] = [{} for _ in job_starts]
        columns = starts, self.attempt[runs], self._step[runs], job
        for start_ns, attempt, step, nth in sorted(zip(*(one.tolist() for one in columns), strict=True)):
            if step != UNKNOWN and start_ns != AFTER_ALL:
                begun[nth].setdefault((attempt, step), start_ns)
        return begun


def _by_instance(instance: Ints, entered: Mask, rank: Ints) -> Ints:
    """The rows of each instance together, those that left first, by rank. Of rows that repeat, the last stands."""
    # One key sorts several times as quickly as three. It will do unless two hashes share their high bits.
    key = instance >> _RANK_BITS + 1 << _RANK_BITS + 1 | entered.astype(np.int64) << _RANK_BITS | rank
    order = np.argsort(key)
    key = key[order]
    if (rank >> _RANK_BITS).any() or (_changes(instance[order]) != _changes(key >> _RANK_BITS + 1)).any():
        order = np.lexsort((rank, entered, instance))
        return order[np.append(_changes(instance[order], entered[order], rank[order])[1:], True)]
    return order if (distinct := _changes(key)).all() else np.maximum.reduceat(order, np.flatnonzero(distinct))


def _changes(first: np.ndarray, *others: np.ndarray) -> Mask:
    """Where any of the columns differs from the row before, as the first row does."""
    changed = np.ones(len(first), np.bool_)
    np.not_equal(first[1:], first[:-1], out=changed[1:])
    for column in others:
        changed[1:] |= column[1:] != column[:-1]
    return changed
