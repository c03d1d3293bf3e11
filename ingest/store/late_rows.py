"""Folds rows into a part of a table that is already written.

Repeats change nothing, a key's columns are merged, and the rates around a late sample are worked out again. That makes
every write safe to repeat, whatever was committed before a crash.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from fabricscope.ingest.counters.rates import Rates
from fabricscope.ingest.counters.series import SeriesIndex
from fabricscope.ingest.store.delta.table import Change, DeltaFolder, Reader, WriterState, among, field
from fabricscope.ingest.validation.conflicts import contradicted
from fabricscope.model.derived_tables import RATES_OF, STORED
from fabricscope.model.schema import Table
from fabricscope.model.tables import COLLECTIVES, REJECTS
from fabricscope.model.topology import Topology
from fabricscope.model.units import MINUTE

if TYPE_CHECKING:
    import pyarrow.dataset as ds

# Collectives with one key that began further apart than this are of two runs of a job, and both are kept.
SAME_START_NS = MINUTE


def merge_late_rows(
    folder: DeltaFolder, table: Table, rows: pl.DataFrame, topology: Topology, reach_ns: int, state: WriterState
) -> int:
    """`reach_ns` is how far from a sample its neighbours in the series are looked for.

    Returns how many stored samples were given another value of a counter.
    """
    if table.shape == "events":
        folder.commit(partial(_plan_events, table.merge_duplicates(rows.select(table.schema.names()))), state)
        return 0
    overwritten = 0
    for part in _close_together(table, rows.select(table.schema.names()), reach_ns):
        if table.shape == "intervals":
            untimed = folder.listing().nulls("start_ns") > 0
            folder.commit(partial(_plan_collectives, table.merge_duplicates(part), untimed), state)
        else:
            counts: list[int] = []
            folder.commit(partial(_plan, table, table.merge_duplicates(part), topology, reach_ns, counts.append), state)
            overwritten += counts[-1] if counts else 0
    return overwritten


def merge_rated_rows(folder: DeltaFolder, rows: pl.DataFrame, state: WriterState) -> None:
    """For samples whose rates are right already. Those around them keep theirs."""
    table = folder.table

    def plan(read: Reader) -> Change | None:
        known = _stored_near(table, rows, 0, read).join(rows, on=table.keys, how="semi", nulls_equal=True)
        changed = _not_in(table.merge_duplicates(pl.concat([known, rows])), known, rows.columns)
        replaced = known.join(changed, on=table.keys, how="semi", nulls_equal=True)
        return Change(changed, supersedes=replaced.select(table.keys)) if changed.height else None

    folder.commit(plan, state)


def replace_rates(folder: DeltaFolder, rates: pl.DataFrame) -> None:
    """Gives stored samples these rates. `rates` has their keys."""
    table = folder.table

    def plan(read: Reader) -> Change:
        stored = _stored_near(table, rates, 0, read)
        rows = stored.drop(set(rates.columns) - set(table.keys)).join(rates, on=table.keys, maintain_order="left")
        return Change(table.complete(rows), supersedes=rows.select(table.keys))

    if rates.height:
        folder.commit(plan)


def add_rejects(folder: DeltaFolder, rejects: pl.DataFrame, state: WriterState | None = None) -> None:
    """Adds those that are not there from an earlier reading of the same source."""

    def plan(read: Reader) -> Change:
        stored = read(among(rejects["source"]) & among(rejects["position"]))
        new = rejects.unique(REJECTS.keys, maintain_order=True)
        return Change(new.join(stored, on=REJECTS.keys, how="anti", nulls_equal=True, maintain_order="left"))

    folder.commit(plan, state)


def _close_together(table: Table, rows: pl.DataFrame, reach_ns: int) -> Iterator[pl.DataFrame]:
    """Groups that each touch one short stretch of the table, so that what lies between them is left alone."""
    if table.shape == "intervals":
        yield from rows.partition_by("job")
        return
    stretch = (pl.col("ts_ns").diff() > 2 * reach_ns).fill_null(False).cum_sum()
    ordered = rows.sort("ts_ns", maintain_order=True).with_columns(stretch=stretch)
    yield from ordered.partition_by("stretch", include_key=False)


def _plan(
    table: Table, rows: pl.DataFrame, topology: Topology, reach_ns: int, count: Callable[[int], None], read: Reader
) -> Change | None:
    stored = _stored_near(table, rows, 0, read)
    known = stored.join(rows, on=table.keys, how="semi", nulls_equal=True).select(rows.columns)
    changed = _not_in(table.merge_duplicates(pl.concat([known, rows])), known, rows.columns)
    if changed.is_empty():
        return None
    count(contradicted(table, pl.concat([known, rows])))
    if table.name in RATES_OF:
        stored = _stored_near(table, changed, reach_ns, read)
        changed = _with_new_rates(table, changed, stored, topology)
    replaced = stored.join(changed, on=table.keys, how="semi", nulls_equal=True)
    return Change(changed, supersedes=replaced.select(table.keys))


def _plan_events(rows: pl.DataFrame, read: Reader) -> Change | None:
    first_ns, last_ns = rows.select(first=pl.min("ts_ns"), last=pl.max("ts_ns")).row(0)
    new = _not_in(rows, read(_between("ts_ns", first_ns, last_ns)), rows.columns)
    return Change(new.sort("ts_ns", maintain_order=True)) if new.height else None


def _plan_collectives(rows: pl.DataFrame, some_untimed: bool, read: Reader) -> Change | None:
    low, high, first_ns, last_ns = rows.select(
        low=pl.min("seq"), high=pl.max("seq"), first=pl.min("start_ns"), last=pl.max("start_ns")
    ).row(0)
    where, keys = _between("seq", low, high) & among(rows["job"]), COLLECTIVES.keys
    if not (some_untimed or rows["start_ns"].has_nulls()):
        where &= _between("start_ns", first_ns - SAME_START_NS, last_ns + SAME_START_NS)
    paired = read(where).join(rows.select(*keys, new_ns="start_ns"), on=keys, nulls_equal=True)
    same_run = ((pl.col("start_ns") - pl.col("new_ns")).abs() <= SAME_START_NS).fill_null(True)
    known = paired.filter(same_run).sort("start_ns").unique(keys, keep="last").select(rows.columns)
    changed = _not_in(COLLECTIVES.merge_duplicates(pl.concat([known, rows])), known, rows.columns)
    replaced = known.join(changed, on=keys, how="semi", nulls_equal=True)
    return Change(changed, supersedes=replaced.select(*keys, "start_ns"))


def _stored_near(table: Table, rows: pl.DataFrame, reach: int, read: Reader) -> pl.DataFrame:
    assert table.order is not None
    low, high = rows.select(low=pl.min(table.order), high=pl.max(table.order)).row(0)
    owner = table.series_keys[0]
    stored = read(_between(table.order, low - reach, high + reach) & among(rows[owner]))
    return stored.join(rows, on=table.series_keys, how="semi", nulls_equal=True)


def _with_new_rates(table: Table, changed: pl.DataFrame, stored: pl.DataFrame, topology: Topology) -> pl.DataFrame:
    """The changed rows, and the stored rows after them whose rates change with them."""
    index = SeriesIndex(table)
    ordered, _ = index.admit(pl.concat([stored.select(changed.columns), changed]))
    worked = Rates(index, topology).add_to(ordered)
    since = changed.group_by(table.series_keys).agg(since=pl.min("ts_ns"))
    worked = worked.join(since, on=table.series_keys).filter(pl.col("ts_ns") >= pl.col("since"))
    # A counter whose previous value lies beyond reach keeps the rate that it was given then.
    rates = [name for name in RATES_OF[table.name].schema if name not in table.keys]
    worked = worked.join(stored.select(*table.keys, *rates), on=table.keys, how="left", suffix="_before")
    kept = (pl.coalesce(name, pl.when(~pl.col("reset")).then(f"{name}_before")) for name in rates)
    return _not_in(STORED[table.name].complete(worked.with_columns(kept)), stored, stored.columns)


def _between(column: str, low: int, high: int) -> ds.Expression:
    return (field(column) >= low) & (field(column) <= high)


def _not_in(rows: pl.DataFrame, others: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    return rows.join(others, on=columns, how="anti", nulls_equal=True, maintain_order="left")
