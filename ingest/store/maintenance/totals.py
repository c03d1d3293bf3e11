"""Running totals of one period, in arrays indexed by series. Memory follows the series, not the samples.

A grouping engine does badly here: with millions of series, no batch holds one twice, so nothing shrinks on the way.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.ingest.counters.series import filled
from fabricscope.model.derived_tables import STORED, Rollup
from fabricscope.model.keys import NAME, KeyIndex, extended
from fabricscope.model.schema import TEXT
from fabricscope.model.topology import Ints

_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_DOWN = "down_samples"
_ROWS, _ROWS_NS, _GAPS, _GAPS_NS = "rows", "time of rows", "gaps", "time of gaps"


class Totals:
    def __init__(self, rollup: Rollup) -> None:
        self._rollup, self._table = rollup, rollup.stored
        types = {key: rollup.of.schema[key] for key in rollup.of.series_keys}
        self._measures = {name: name for name in (*rollup.means, *rollup.sums)}
        """Each column of the roll-up, and that of the samples behind it. No value is negative."""
        self._measures |= {f"max_{name}": name for name in rollup.maxima}
        self._index = KeyIndex()
        self._keys = pl.DataFrame(schema={key: NAME if dtype == TEXT else dtype for key, dtype in types.items()})
        self._arrays: dict[str, NDArray[Any]] = {}
        self._room = 0
        self._counted: tuple[Ints, Ints] | None = None

    @property
    def columns(self) -> pl.Schema:
        """What `add` needs of the stored samples."""
        rollup = self._rollup
        measures = ("up" if name == _DOWN else name for name in self._measures.values())
        stored = {**STORED[rollup.of.name].schema, **self._keys.schema}
        return pl.Schema({name: stored[name] for name in (*rollup.of.keys, "interval_ns", "reset", *measures)})

    def start_from(self, rolled: Iterable[pl.DataFrame]) -> None:
        """Takes up rolled-up rows whose samples are gone. Samples within a row's own times are then repeats."""
        for rows in rolled:
            ids = self._ids(rows)
            self._count(ids, *(rows[name].to_numpy() for name in ("first_ns", "last_ns", "samples", "resets")))
            self._measure(ids, rows.with_columns(interval_ns="covered_ns"), rolled_up=True)
        if self._arrays:
            self._counted = self._arrays["first_ns"].copy(), self._arrays["last_ns"].copy()

    def add(self, samples: pl.DataFrame) -> None:
        ids, times = self._ids(samples), samples["ts_ns"].to_numpy()
        if self._counted:
            self._counted = first, last = (
                extended(self._counted[0], self._room, _LATEST),
                extended(self._counted[1], self._room, _EARLIEST),
            )
            new = (times < first[ids]) | (times > last[ids])
            ids, times, samples = ids[new], times[new], samples.filter(new)
        if _DOWN in self._rollup.sums:
            samples = samples.with_columns((~pl.col("up")).alias(_DOWN))
        resets = samples["reset"].fill_null(False).cast(pl.Int64).to_numpy()
        self._count(ids, times, times, np.ones(len(ids), np.int64), resets)
        self._measure(ids, samples, rolled_up=False)

    def rows(self, at_a_time: int, **constants: int) -> Iterator[pl.DataFrame]:
        rollup = self._rollup
        for start in range(0, self._keys.height, at_a_time):
            keys = self._keys.slice(start, at_a_time)
            part = {name: self._part(name, start, keys.height) for name in self._arrays}
            part["covered_ns"] = np.zeros(keys.height)
            for name in (name for name in self._measures if name in part):
                gaps, gaps_ns = (self._part(f"{what} of {name}", start, keys.height) for what in (_GAPS, _GAPS_NS))
                known_ns = np.where(gaps < part[_ROWS], part[_ROWS_NS] - gaps_ns, np.nan)
                part[name] = np.where(np.isnan(known_ns), np.nan, part[name])
                if name in (*rollup.means, *rollup.sums) and name != _DOWN:
                    part["covered_ns"] = np.fmax(part["covered_ns"], known_ns)
                if name in rollup.means:
                    part[name] /= np.where(known_ns > 0, known_ns, np.nan)
            columns = (pl.Series(name, part[name], nan_to_null=True) for name in self._table.schema if name in part)
            yield self._table.complete(keys.with_columns(*columns, **constants))

    def _ids(self, rows: pl.DataFrame) -> Ints:
        keys = rows.select(pl.col(name).cast(dtype) for name, dtype in self._keys.schema.items())
        ids, firsts = self._index.admit(keys)
        if len(firsts):
            self._keys = pl.concat([self._keys, keys[firsts]])
        if self._keys.height > self._room:
            self._room = self._keys.height * 9 // 8
        return ids

    def _array(self, name: str, fill: float) -> NDArray[Any]:
        self._arrays[name] = extended(self._arrays.get(name, np.full(0, fill)), self._room, fill)
        return self._arrays[name]

    def _part(self, name: str, start: int, length: int) -> NDArray[Any]:
        """An array grows only when it is added to, and what it lacks is zero."""
        part = self._arrays.get(name, np.zeros(0))[start : start + length]
        return part if len(part) == length else np.pad(part, (0, length - len(part)))

    def _count(self, ids: Ints, first_ns: Ints, last_ns: Ints, samples: Ints, resets: Ints) -> None:
        np.minimum.at(self._array("first_ns", _LATEST), ids, first_ns)
        np.maximum.at(self._array("last_ns", _EARLIEST), ids, last_ns)
        np.add.at(self._array("samples", 0), ids, samples)
        np.add.at(self._array("resets", 0), ids, resets)

    def _measure(self, ids: Ints, rows: pl.DataFrame, rolled_up: bool) -> None:
        """Most measures are zero or known nearly everywhere, so only other values and gaps take time and memory."""
        interval_ns = filled(rows["interval_ns"], 0)
        for name, sampled in self._measures.items():
            column = rows[name if rolled_up else sampled]
            if name not in self._arrays:
                if column.null_count() == rows.height:
                    continue
                self._arrays[name] = np.zeros(0)
                for gaps, every in ((_GAPS, _ROWS), (_GAPS_NS, _ROWS_NS)):  # all that came before was a gap
                    self._arrays[f"{gaps} of {name}"] = self._arrays.get(every, np.zeros(0, np.int64)).copy()
            values = column.cast(pl.Float64).to_numpy()
            if len(at := np.flatnonzero(np.isnan(values))):
                np.add.at(self._array(f"{_GAPS} of {name}", 0), ids[at], 1)
                np.add.at(self._array(f"{_GAPS_NS} of {name}", 0), ids[at], interval_ns[at])
            if len(at := np.flatnonzero(values > 0)):
                found = values[at] * interval_ns[at] if name in self._rollup.means else values[at]
                (np.add if name == sampled else np.maximum).at(self._array(name, 0.0), ids[at], found)
        np.add.at(self._array(_ROWS, 0), ids, 1)
        np.add.at(self._array(_ROWS_NS, 0), ids, interval_ns)
