"""Samples' values in their columns' units, a whole window at a time."""

import numpy as np
import polars as pl

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.metrics.conversion import SATURATED, converted
from fabricscope.ingest.readers.metrics.sample_rows import as_integer
from fabricscope.ingest.readers.prometheus.catalog import Catalog, Rendering
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.schema import BOOLEAN, INTEGER
from fabricscope.model.topology import Ints, Mask

NO_VALUE = -1
_LARGEST = 2**62


class Values:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._full: set[int] = set()
        """The series whose last sample was their counter's largest value."""

    def of(self, series: Ints, rendering: Ints, texts: pl.Series, reading: InputReading) -> Ints:
        """Each in 64 bits, a float as its own. Nothing that is stored is negative, which leaves room for `NO_VALUE`."""
        known = self._catalog.renderings
        factors = np.array([_factor(each) for each in known])
        limits = np.where(factors > 0, _LARGEST // np.maximum(factors, 1), 0)
        whole = texts.cast(pl.Int64, strict=False).fill_null(NO_VALUE).to_numpy()
        values = whole * factors[rendering]
        # The others are states and gauges, which have few distinct values.
        if len(others := np.flatnonzero((whole < 0) | (whole >= limits[rendering]))):
            rows = pl.DataFrame({"how": rendering[others], "text": texts.gather(others), "series": series[others]})
            distinct = rows.group_by("how", "text").agg(pl.first("series"), pl.len())
            found = [self._one(known[how], text, one, n, reading) for how, text, one, n in distinct.iter_rows()]
            distinct = distinct.select("how", "text", value=pl.Series(found, dtype=pl.Int64))
            joined = rows.join(distinct, ["how", "text"], "left", nulls_equal=True, maintain_order="left")
            values[others] = joined["value"].to_numpy()
        values[self._stuck(series, values == np.array([_largest(each) for each in known])[rendering])] = NO_VALUE
        return values

    def _one(self, how: Rendering, text: str, series: int, count: int, reading: InputReading) -> int:
        column = how.target.column
        try:
            if how.text is not None:
                value = converted(how.text, how.target, None) if scalars.number(text) else None
            elif column.dtype == BOOLEAN:
                value = None if (number := scalars.number(text)) is None else number == how.true_at
            else:
                value = converted(text, how.target, None)
        except ValueError as error:
            reading.reject(f"{column.name} {error}", {**self._catalog.labels(series), "value": text, "samples": count})
            return NO_VALUE
        return NO_VALUE if value is None else as_integer(value)

    def _stuck(self, series: Ints, full: Mask) -> Ints:
        """A narrow counter that stays at its largest value gives no reading."""
        at = np.flatnonzero(full)
        if not (len(at) or self._full):
            return at
        first = np.concatenate([[True], series[1:] != series[:-1]])
        stuck = np.where(first[at], np.isin(series[at], list(self._full)), full[at - 1])
        last = np.roll(first, -1)
        self._full = (self._full - set(series[last].tolist())) | set(series[last & full].tolist())
        return at[stuck]


def _factor(how: Rendering) -> int:
    """What an ordinary integer is multiplied by, or 0 if there is more to its conversion than that."""
    rule = how.target.rule
    plain = how.target.column.dtype == INTEGER and how.text is None and not rule.skip_zero
    return int(rule.scale) if plain and rule.scale == int(rule.scale) else 0


def _largest(how: Rendering) -> int:
    rule = how.target.rule
    counter = how.target.column.role == "counter"
    return min(round((rule.stops_at or SATURATED) * rule.scale), _LARGEST) if counter else NO_VALUE - 1
