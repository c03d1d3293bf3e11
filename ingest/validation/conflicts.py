"""Finds where two sources contradict each other about one device: its cabling, or its counters."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table
from fabricscope.model.tables import LINKS, TABLES
from fabricscope.model.text import plural
from fabricscope.model.units import format_time

COUNTED = tuple(name for name, table in TABLES.items() if table.names("counter"))
SOURCE = "source_number"
"""A column that says which source a row is from, until sources have been compared."""

# Two collectors of one counter can be this many samples out of step.
_SAMPLES_APART = 2
_OUTLIERS_TOLERATED = 2


def cabling_conflict(sources: Mapping[str, pl.DataFrame], within_one: bool = False) -> str | None:
    """In words, a port to which the links that have not been removed give two peers. The keys name the sources."""
    if len(sources := {name: rows for name, rows in sources.items() if rows.height}) < (1 if within_one else 2):
        return None
    named = (LINKS.complete(rows).with_columns(source=pl.lit(name)) for name, rows in sources.items())
    links = LINKS.merge_duplicates(pl.concat(named)).filter(pl.col("valid_to_ns").is_null())
    a, b = (pl.concat_str(f"{side}_device", f"{side}_port", separator=":") for side in "ab")
    ends = pl.concat(links.select("source", "valid_from_ns", port=near, peer=far) for near, far in ((a, b), (b, a)))
    ends = ends.unique(["port", "peer"], keep="last", maintain_order=True).filter(pl.col("port").is_duplicated())
    # Neighbours will do, and a port with thousands of claims would have millions of pairs.
    pairs = ends.with_columns(pl.exclude("port").shift().over("port").name.prefix("other_")).drop_nulls("other_peer")
    undecided = pl.col("valid_from_ns").eq_missing(pl.col("other_valid_from_ns")) & within_one
    if (pairs := pairs.filter((pl.col("source") != pl.col("other_source")) | undecided)).is_empty():
        return None
    one, more = pairs.row(0, named=True), pairs["port"].n_unique() - 1
    return (
        f"{one['port']} is cabled to {one['other_peer']} in {one['other_source']}, and to {one['peer']} in "
        + one["source"]
        + (f" (two peers are also given to {plural(more, 'other port')})" if more else "")
    )


def contradicted(table: Table, rows: pl.DataFrame) -> int:
    """How many samples these rows give two values of one counter."""
    if not (counters := table.names("counter")):
        return 0
    ranges = rows.group_by(table.keys).agg(differs=pl.any_horizontal(pl.min(one) < pl.max(one) for one in counters))
    return int(ranges["differs"].sum())


@dataclass
class CounterCheck:
    """Values that two collectors could have read from one counter are merged, and counted. Others are refused."""

    advice: str
    differing: int = 0
    example: str = ""

    @property
    def notes(self) -> list[str]:
        text = f"{plural(self.differing, 'value')} came twice and differed, and the later stands: {self.example}."
        return [text] if self.differing else []

    def among(self, table: Table, rows: pl.DataFrame, names: list[str]) -> None:
        """`rows` have a `SOURCE`, which is a place in `names`. Each series is held against its fullest source."""
        if rows[SOURCE].min() == rows[SOURCE].max():
            return
        spans = rows.group_by("device", SOURCE).agg(first=pl.min("ts_ns"), last=pl.max("ts_ns")).sort("first")
        shared = spans.filter(pl.col("first") <= pl.col("last").cum_max().shift().over("device"))
        if shared.is_empty():
            return
        rows = rows.join(shared, on="device", how="semi", maintain_order="left")
        rows = rows.with_columns(count=pl.len().over(*table.series_keys, SOURCE))
        fullest = pl.col(SOURCE) == pl.col(SOURCE).get(pl.col("count").arg_max()).over(table.series_keys)
        self.between(table, rows.filter(fullest), rows.remove(fullest), names)

    def between(self, table: Table, known: pl.DataFrame, given: pl.DataFrame, names: list[str]) -> None:
        counters = [name for name in table.names("counter") if known[name].count() and given[name].count()]
        known, given = (table.merge_duplicates(one.select(*table.keys, SOURCE, *counters)) for one in (known, given))
        given = given.join(known, on=[*table.keys, *counters], how="anti", nulls_equal=True).sort("ts_ns")
        for counter in counters if given.height else ():
            beside = _beside(table, counter, known.sort("ts_ns"), given)
            outlying = pl.col("outlying").sum().over(table.series_keys)
            proven = (outlying > _OUTLIERS_TOLERATED) | (outlying == pl.len().over(table.series_keys))
            if (wrong := beside.filter("outlying", proven)).height:
                raise InputError(f"{_told(wrong, counter, names)}, so they are not of one device. {self.advice}")
            if (twice := beside.filter(pl.col("ts_ns") == pl.col("known_ns"))).height:
                self.differing += twice.height
                self.example = self.example or _told(twice, counter, names)


def _beside(table: Table, counter: str, known: pl.DataFrame, given: pl.DataFrame) -> pl.DataFrame:
    """Given values beside the nearest known one, and whether they lie outside the known values around that."""
    series, time, value, near = table.series_keys, pl.col("ts_ns"), pl.col(counter), pl.col("known")
    around = known.drop_nulls(counter).select(
        *series,
        known_ns=time,
        known=value,
        known_source=SOURCE,
        low=value.shift(_SAMPLES_APART).over(series),
        high=value.shift(-_SAMPLES_APART).over(series),
        first_ns=time.min().over(series),
        last_ns=time.max().over(series),
    )
    beside = given.drop_nulls(counter).join_asof(
        around, left_on="ts_ns", right_on="known_ns", by=series, strategy="nearest", check_sortedness=False
    )
    no_reset = (pl.col("low") <= near).fill_null(True) & (near <= pl.col("high")).fill_null(True)
    outlying = no_reset & ((value < pl.col("low")) | (value > pl.col("high"))).fill_null(False)
    repeated = (time == pl.col("known_ns")) & (value == near)
    return beside.filter(time.is_between("first_ns", "last_ns"), ~repeated).with_columns(outlying=outlying)


def _told(rows: pl.DataFrame, counter: str, names: list[str]) -> str:
    row = rows.row(0, named=True)
    return (
        f"{counter} of {row['device']}:{row['port']} at {format_time(row['ts_ns'])} is {row['known']:,} in "
        f"{names[row['known_source']]} and {row[counter]:,} in {names[row[SOURCE]]}"
    )
