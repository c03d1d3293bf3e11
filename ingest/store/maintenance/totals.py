"""Running totals of one period, in arrays indexed by series. Memory follows the series, not the samples.

A grouping engine does badly here: with millions of series, no batch holds one twice, so nothing shrinks on the way.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fabricscope.model.derived_tables import STORED, Rollup
from fabricscope.model.keys import NAME, KeyIndex, extended
from fabricscope.model.schema import TEXT
from fabricscope.model.topology import Floats, Ints

_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_DOWN = "down_samples"


class Totals:
    def __init__(self, rollup: Rollup) -> None:
        self._rollup, self._table = rollup, rollup.stored
        types = {key: rollup.of.schema[key] for key in rollup.of.series_keys}
        self._index = KeyIndex()
        self._keys = pl.DataFrame(schema={key: NAME if dtype == TEXT else dtype for key, dtype in types.items()})
        self._arrays: dict[str, NDArray[Any]] = {}
        self._room = 0
        self._counted: tuple[Ints, Ints] | None = None

    @property
    def columns(self) -> pl.Schema:
        """What `add` needs of the stored samples."""
        rollup = self._rollup
        measures = ("up" if name == _DOWN else name for name in (*rollup.means, *rollup.maxima, *rollup.sums))
        stored = {**STORED[rollup.of.name].schema, **self._keys.schema}
        return pl.Schema({name: stored[name] for name in (*rollup.of.keys, "interval_ns", "reset", *measures)})

    def start_from(self, rolled: Iterable[pl.DataFrame]) -> None:
        """Takes up rolled-up rows whose samples are gone. Samples within a row's own times are then repeats."""
        for rows in rolled:
            ids = self._ids(rows)
            self._count(ids, *(rows[name].to_numpy() for name in ("first_ns", "last_ns", "samples", "resets")))
            self._measure(ids, rows.with_columns(interval_ns="covered_ns"), "max_")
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
        self._measure(ids, samples, "")

    def rows(self, at_a_time: int, **constants: int) -> Iterator[pl.DataFrame]:
        rollup = self._rollup
        for start in range(0, self._keys.height, at_a_time):
            keys = self._keys.slice(start, at_a_time)
            part = {name: array[start : start + keys.height] for name, array in self._arrays.items()}
            weights = {name: part[f"time_{name}"] for name in (*rollup.means, *rollup.sums) if name in part}
            covered_ns = np.zeros(keys.height)
            for name, weight in weights.items():
                covered_ns = covered_ns if name == _DOWN else np.maximum(covered_ns, weight)
                if name in rollup.means:
                    part[name] = part[name] / np.where(weight > 0, weight, np.nan)
            part["covered_ns"] = covered_ns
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

    def _count(self, ids: Ints, first_ns: Ints, last_ns: Ints, samples: Ints, resets: Ints) -> None:
        np.minimum.at(self._array("first_ns", _LATEST), ids, first_ns)
        np.maximum.at(self._array("last_ns", _EARLIEST), ids, last_ns)
        np.add.at(self._array("samples", 0), ids, samples)
        np.add.at(self._array("resets", 0), ids, resets)

    def _measure(self, ids: Ints, rows: pl.DataFrame, maximum_prefix: str) -> None:
        """A column that never has a value takes no memory."""

        def values(name: str) -> Floats:
            return rows[name].cast(pl.Float64).to_numpy()

        def wanted(name: str, array: str) -> bool:
            return rows[name].null_count() < rows.height or array in self._arrays

        rollup, interval_ns = self._rollup, rows["interval_ns"].fill_null(0).cast(pl.Float64).to_numpy()
        for name in (*rollup.means, *rollup.sums):
            if wanted(name, name):
                total, time_ns = self._array(name, np.nan), self._array(f"time_{name}", 0.0)
                _accumulate(ids, values(name), interval_ns, name in rollup.means, total, time_ns)
        for name in rollup.maxima:
            if wanted(maximum_prefix + name, f"max_{name}"):
                np.fmax.at(self._array(f"max_{name}", np.nan), ids, values(maximum_prefix + name))


def _accumulate(ids: Ints, values: Floats, interval_ns: Floats, weighted: bool, total: Floats, time_ns: Floats) -> None:
    """A total is unknown until its series has had a value."""
    if not (known := ~np.isnan(values)).all():
        ids, values, interval_ns = ids[known], values[known], interval_ns[known]
    total[ids[np.isnan(total[ids])]] = 0
    np.add.at(total, ids, values * interval_ns if weighted else values)
    np.add.at(time_ns, ids, interval_ns)
