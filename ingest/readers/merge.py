"""Rows of many files and tables in rising event time, in bounded memory: a merge sort that spills only if it must."""

import heapq
import io
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL, sort_times
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import REJECTS, TABLES

BATCH_ROWS = 500_000

Load = Callable[[], Batch]
Parts = Callable[[], Iterable[tuple[int, Load]]]


@dataclass(order=True, frozen=True)
class _Piece:
    first_ns: int
    """No row of it is earlier."""
    number: int
    load: Load = field(compare=False)
    spilled: bool = False
    parts: Parts = field(default=tuple, compare=False)


class _Spill:
    """A temporary file, which goes with the last piece that is in it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="fabricscope-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read_back(self, name: str, offset: int, size: int) -> Batch:
        self.file.seek(offset)
        return {name: pl.read_ipc(self.file.read(size))}


class TimeMerge:
    def __init__(self, batch_rows: int = BATCH_ROWS) -> None:
        self._batch_rows = batch_rows
        self._pieces: list[_Piece] = []
        self._numbers = count()
        self._held: list[Batch] = []
        self._held_rows = 0
        self._spilled: _Spill | None = None

    def add(self, batch: Batch) -> None:
        """Rows of timed tables that have been read already."""
        self._held.append(batch)
        self._held_rows += _rows(batch)
        if self._held_rows > 2 * self._batch_rows:
            self._pieces += self._spill(concat(self._held))
            self._held, self._held_rows = [], 0

    def defer(self, first_ns: int, load: Load) -> None:
        """Rows that are read only when the merge reaches `first_ns`."""
        self._pieces.append(_Piece(first_ns, next(self._numbers), load))

    def defer_parts(self, first_ns: int, parts: Parts) -> None:
        """Like `defer`, for rows whose pieces are not even listed before their turn."""
        self._pieces.append(_Piece(first_ns, next(self._numbers), dict, parts=parts))

    def pieces(self) -> Iterator[tuple[int, Load, bool]]:
        """For others to merge: each piece's first time, in rising order, its load, and whether it is deferred."""
        if self._held:
            yield BEFORE_ALL, partial(concat, self._held), False
        waiting = sorted(self._pieces)
        while waiting:
            if (piece := self._next(waiting)).load is not dict:
                yield piece.first_ns, piece.load, not piece.spilled

    def take_before(self, time_ns: int) -> Iterator[Batch]:
        """As `batches`, but only the rows before that time, which are then gone. The others stay, and more may come."""
        due = TimeMerge(self._batch_rows)
        due._pieces, due._numbers = [one for one in self._pieces if one.first_ns < time_ns], self._numbers
        self._pieces = [one for one in self._pieces if one.first_ns >= time_ns]
        due._held, due._held_rows, self._held, self._held_rows = self._held, self._held_rows, [], 0
        for batch in due.batches():
            ready, rest = _split(batch, time_ns)
            self.add(rest)
            if ready:
                yield ready

    def batches(self) -> Iterator[Batch]:
        waiting = sorted(self._pieces)
        held, arrived, fresh = list(self._held), self._held_rows, self._held_rows
        while waiting:
            batch = (piece := self._next(waiting)).load()
            if REJECTS.name in batch:
                yield {REJECTS.name: batch.pop(REJECTS.name)}
            held.append(batch)
            arrived += _rows(batch)
            fresh += 0 if piece.spilled else _rows(batch)
            if not waiting or arrived < 0.8 * self._batch_rows:
                continue
            rest, arrived, horizon = concat(held), 0, waiting[0].first_ns
            if any((sort_times(TABLES[name], frame) < horizon).any() for name, frame in rest.items()):
                ready, rest = _split(_sorted(rest), horizon)
                yield from self._cut(ready)
            held, fresh = [rest], min(fresh, _rows(rest))
            if fresh > 1.5 * self._batch_rows:
                # A store's settled hours spill one after another, and only one of them need be on disk.
                self._spilled = self._spilled if any(one.spilled for one in waiting) else None
                for part in self._spill(rest):
                    heapq.heappush(waiting, part)
                held, fresh = [], 0
        timed, untimed = _split(_sorted(concat(held)), AFTER_ALL)
        yield from self._cut(timed)
        for name, frame in untimed.items():
            yield from ({name: part} for part in frame.sort("seq", maintain_order=True).iter_slices(self._batch_rows))

    def _next(self, waiting: list[_Piece]) -> _Piece:
        piece = heapq.heappop(waiting)
        for first_ns, load in piece.parts():
            heapq.heappush(waiting, _Piece(max(first_ns, piece.first_ns), next(self._numbers), load))
        return piece

    def _cut(self, rows: Batch) -> Iterator[Batch]:
        """Sorted rows as batches of about equal size, never cut inside a timestamp."""
        parts = -(-_rows(rows) * 5 // (6 * self._batch_rows))
        if parts > 1:
            times = np.sort(
                np.concatenate([sort_times(TABLES[name], frame).to_numpy() for name, frame in rows.items()])
            )
            for cut in np.unique(times[np.arange(1, parts) * len(times) // parts]):
                before, rows = _split(rows, int(cut))
                if before:
                    yield before
        if rows:
            yield rows

    def _spill(self, rows: Batch) -> Iterator[_Piece]:
        """Writes a sorted run in slices small enough that one of every run fits in memory."""
        try:
            spill = self._spilled = self._spilled or _Spill()
            for name, frame in _sorted(rows).items():
                for part in frame.iter_slices(max(1, self._batch_rows // 32)):
                    buffer = io.BytesIO()
                    part.write_ipc(buffer, compression="lz4")
                    offset = spill.file.seek(0, io.SEEK_END)
                    load = partial(spill.read_back, name, offset, spill.file.write(buffer.getbuffer()))
                    yield _Piece(sort_times(TABLES[name], part)[0], next(self._numbers), load, spilled=True)
        except OSError as error:
            raise UnavailableError(
                f"cannot sort the input by time in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from None


def _rows(batch: Batch) -> int:
    return sum(frame.height for frame in batch.values())


def _sorted(batch: Batch) -> Batch:
    """Stable, since of two rows with one key the later wins."""
    times = {name: sort_times(TABLES[name], frame) for name, frame in batch.items()}
    return {
        name: frame if times[name].is_sorted() else frame.sort(pl.lit(times[name]), maintain_order=True)
        for name, frame in batch.items()
    }


def _split(rows: Batch, at_ns: int) -> tuple[Batch, Batch]:
    cuts = {name: int((sort_times(TABLES[name], frame) < at_ns).sum()) for name, frame in rows.items()}
    before = {name: rows[name][:cut] for name, cut in cuts.items() if cut}
    return before, {name: rows[name][cut:] for name, cut in cuts.items() if cut < rows[name].height}
