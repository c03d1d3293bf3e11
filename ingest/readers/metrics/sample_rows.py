"""Values in the order that they came, and their arrangement into rows."""

import struct
from array import array
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from fabricscope.model.schema import Batch, Column, Table
from fabricscope.model.tables import TABLES

Key = tuple[str, str | int] | tuple[str, str | int, int]

_TABLES = list(TABLES.values())
_DOUBLE, _BITS = struct.Struct("d"), struct.Struct("q")


def as_integer(value: float) -> int:
    """Every value is kept in 64 bits, a float as its own."""
    return _BITS.unpack(_DOUBLE.pack(value))[0] if type(value) is float else int(value)


class SampleRows:
    """Of two values for one cell the later stands. Rows come out in the order of their first values."""

    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._key_numbers: dict[Key, int] = {}
        self._homes = array("q")
        """Of each series, the numbers of its table, key and column."""
        self._log = array("q")
        """Series, time and value. The complement of a series withdraws its value."""

    def __len__(self) -> int:
        return len(self._log) // 3

    def add_series(self, table: Table, key: Key, column: Column) -> None:
        """Series are numbered in the order of these calls."""
        if (number := self._key_numbers.setdefault(key, len(self._keys))) == len(self._keys):
            self._keys.append(key)
        home = _HOMES[table.name, column.name]
        self._homes.fromlist([home[0], number, home[1]])

    def key(self, series: int) -> Key:
        return self._keys[self._homes[3 * series + 1]]

    def put(self, series: int, ts_ns: int, value: int) -> None:
        self._log.fromlist([series, ts_ns, value])

    def withdraw(self, series: int, ts_ns: int) -> None:
        self.put(~series, ts_ns, 0)

    def take(self) -> Batch:
        (series, times_ns, values), self._log = np.frombuffer(self._log, np.int64).reshape(-1, 3).T, array("q")
        given = series >= 0
        tables, keys, columns = np.frombuffer(self._homes, np.int64).reshape(-1, 3)[np.where(given, series, ~series)].T
        frames = {}
        for number in np.flatnonzero(np.bincount(tables)):
            own, table = np.flatnonzero(tables == number), _TABLES[number]
            frames[table.name] = self._frame(table, times_ns[own], keys[own], columns[own], values[own], given[own])
        return {name: frame for name, frame in frames.items() if frame.height}

    def _frame(self, table: Table, times_ns: Any, keys: Any, columns: Any, values: Any, given: Any) -> pl.DataFrame:
        rows, firsts = _number_rows(times_ns, keys)
        cells, filled = (np.zeros((len(table.columns), len(firsts)), kind) for kind in (np.int64, np.bool_))
        places = columns * len(firsts) + rows
        cells.ravel()[places], filled.ravel()[places] = values, given
        if not (kept := filled.any(axis=0)).all():
            cells, filled, firsts = cells[:, kept], filled[:, kept], firsts[kept]
        if not len(firsts):
            return table.empty()
        parts = zip(*map(self._keys.__getitem__, keys[firsts].tolist()), strict=True)
        named = dict(zip(table.keys, (times_ns[firsts], *parts), strict=True))
        return pl.DataFrame(
            [
                pl.Series(column.name, named[column.name], column.dtype)
                if column.name in named
                else _column(column, cells[number], filled[number])
                for number, column in enumerate(table.columns)
            ]
        )


_HOMES = {
    (table.name, column.name): (number, position)
    for number, table in enumerate(_TABLES)
    for position, column in enumerate(table.columns)
}


def _number_rows(times_ns: Any, keys: Any) -> tuple[Any, Any]:
    """Each value's row, and each row's first value. Only runs are sorted, as a row's values mostly come together."""
    begins = _changes(times_ns, keys)
    runs = np.flatnonzero(begins)
    order = np.lexsort((keys[runs], times_ns[runs]))
    distinct = _changes(times_ns[runs[order]], keys[runs[order]])
    first_run = np.empty(len(runs), np.int64)
    first_run[order] = order[distinct][np.cumsum(distinct) - 1]
    is_first = first_run == np.arange(len(runs))
    return (np.cumsum(is_first) - 1)[first_run][np.cumsum(begins) - 1], runs[is_first]


def _changes(times_ns: Any, keys: Any) -> Any:
    return np.concatenate(([True], (times_ns[1:] != times_ns[:-1]) | (keys[1:] != keys[:-1])))


def _column(column: Column, cells: Any, filled: Any) -> pl.Series:
    kind = type(column.dtype)
    typed = cells.view(np.float64) if kind is pl.Float64 else cells != 0 if kind is pl.Boolean else cells
    return pl.Series(column.name, pa.array(typed, mask=~filled))
