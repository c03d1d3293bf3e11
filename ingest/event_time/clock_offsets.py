"""What is known of devices' clocks: the offsets found, when each was last heard, and rows at their true times."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.event_time.times import AHEAD
from fabricscope.ingest.store import Store
from fabricscope.model.schema import Table
from fabricscope.model.topology import Ints, Topology
from fabricscope.model.units import MINUTE, format_duration

log = logging.getLogger(__name__)

_FORGOTTEN_AFTER_NS = 10 * MINUTE
_ROWS_KEPT, _PIECES_KEPT = 131_072, 2048


class Offset(BaseModel, frozen=True):
    ahead_ns: int
    until_ns: int | None = None
    """Set once the clock is right again: its rows keep a mark, of 0, until then."""


class _Saved(BaseModel):
    devices: dict[str, Offset] = {}


class Offsets:
    """Of one source."""

    def __init__(self, saved: _Saved | None = None, save: Callable[[BaseModel], None] | None = None) -> None:
        self.devices, self._save = saved.devices if saved else {}, save
        self.greatest: dict[str, int] = {}
        """The most that each clock has been ahead since this start."""

    @classmethod
    def kept_in(cls, store: Store, source: str) -> "Offsets":
        """A change is saved before any row that it marks, so a successor gives rows the same times."""
        name = f"clocks-{source}"
        return cls(store.load(name, _Saved), partial(store.save, name))

    def of(self, device: str) -> int | None:
        known = self.devices.get(device)
        return known.ahead_ns if known and known.until_ns is None else None

    @property
    def current(self) -> dict[str, int]:
        return {name: one.ahead_ns for name, one in self.devices.items() if one.until_ns is None}

    def put(self, device: str, offset: Offset | None) -> None:
        if offset == self.devices.get(device):
            return
        before = self.of(device)
        if offset is None:
            del self.devices[device]
        else:
            self.devices[device] = offset
            self.greatest[device] = max(offset.ahead_ns, self.greatest.get(device, 0))
        if self._save:
            self._save(_Saved(devices=self.devices))
            if ahead_ns := self.of(device):
                log.warning("%s", clock_notice(device, ahead_ns))
            elif before:
                log.info("the rows of %s are no longer moved back by %s", device, format_duration(before))


def clock_notice(device: str, ahead_ns: int) -> str:
    return (
        f"The clock of {device} was found {format_duration(ahead_ns)} ahead. Its rows are diagnosed as that "
        "much earlier, and stored as they came. Check its NTP or PTP."
    )


class LastHeard:
    """The time of each device's last row. It is seldom asked for, so the newest rows are only kept until it is.

    Where a poll has more rows than are kept, a step is not seen as one, and needs other proof.
    """

    def __init__(self, expected: int = 0) -> None:
        self._expected, self._last = expected, dict[str, int]()
        self._pieces: deque[tuple[pl.Series, Ints]] = deque()
        self._rows, self._pruned_ns = 0, 0

    def add(self, devices: pl.Series, times: Ints) -> None:
        if len(times):
            self._pieces.append((devices, times))
            self._rows += len(times)
            while self._rows - len(self._pieces[0][1]) >= _ROWS_KEPT or len(self._pieces) > _PIECES_KEPT:
                self._rows -= len(self._pieces.popleft()[1])

    def of(self, device: str) -> int | None:
        self._sort_out()
        return self._last.get(device)

    def count(self, now_ns: int) -> int:
        """The devices that have reported lately."""
        self._sort_out()
        if now_ns - self._pruned_ns > _FORGOTTEN_AFTER_NS:
            self._last = {name: at_ns for name, at_ns in self._last.items() if now_ns - at_ns < _FORGOTTEN_AFTER_NS}
            self._expected, self._pruned_ns = 0 if self._pruned_ns else self._expected, now_ns
        return max(len(self._last), self._expected)

    def _sort_out(self) -> None:
        if self._pieces:
            devices, times = zip(*self._pieces, strict=True)
            names = pl.concat(devices, rechunk=True)
            last = names.is_last_distinct().arg_true().to_numpy()
            self._last.update(zip(names[last].to_list(), np.concatenate(times)[last].tolist(), strict=True))
            self._pieces, self._rows = deque(), 0


class Retimer:
    """Gives marked rows their true times for diagnosis, and rates by those, since a step spoils the stored ones."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._stream: TableStream | None = None
        self._topology: Topology | None = None

    def retime(self, rows: pl.DataFrame, taken: pl.DataFrame, topology: Topology) -> pl.DataFrame:
        """`taken` is what the table's own stream made of `rows`."""
        if AHEAD not in rows.columns:
            return taken
        self._stream = self._stream or TableStream(self._table, topology, None)
        if topology is not self._topology:
            self._stream.use(topology)
            self._topology = topology
        marked = rows.filter(pl.col(AHEAD).is_not_null()).with_columns(pl.col("ts_ns") - pl.col(AHEAD))
        parts = [taken.filter(pl.col(AHEAD).is_null()), *([self._stream.take(marked)] if marked.height else [])]
        return pl.concat(parts).drop(AHEAD)
