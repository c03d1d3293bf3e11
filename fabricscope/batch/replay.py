"""Works out a recording's rates and incidents afresh, from the rows that the store has of it."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

import polars as pl

from fabricscope.batch.engines.base import Verdict
from fabricscope.batch.engines.local import LocalEngine
from fabricscope.batch.recordings import Recording
from fabricscope.config import Config
from fabricscope.ingest.counters.rates import Rates
from fabricscope.ingest.counters.series import SeriesIndex
from fabricscope.ingest.event_time.clock_log import with_offsets
from fabricscope.ingest.event_time.times import AFTER_ALL, AHEAD, as_stamped, at_true_times
from fabricscope.ingest.readers.formats.history import defer_files
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import WrongClock
from fabricscope.ingest.store.late_rows import replace_rates
from fabricscope.model.derived_tables import RATES_OF, STORED
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import COLLECTIVES, TABLES
from fabricscope.model.topology import Topology
from fabricscope.recorder import Recorder


def rework_rates(store: Store, recording: Recording, topology: Topology) -> None:
    """Only the files in which a rate changes are written again."""
    for name, rates in RATES_OF.items():
        table, first_ns = TABLES[name], AFTER_ALL
        index = SeriesIndex(table)
        worker = Rates(index, topology)
        for stored in stored_rows(store, recording, STORED[name]):
            first_ns = min(first_ns, stored["ts_ns"][0])
            counters = at_true_times(
                table, stored.select(pl.selectors.by_name(*table.schema, AHEAD, require_all=False))
            )
            worked = as_stamped(table, worker.add_to(index.admit(counters)[0])).select(rates.schema.names())
            # A rate that was taken from a sample which is not among these, or has expired, stays.
            inherited = stored.filter(pl.col("ts_ns") - pl.col("interval_ns") < first_ns)
            changed = worked.join(stored, on=worked.columns, how="anti", nulls_equal=True)
            replace_rates(store.tables[name], changed.join(inherited, on=table.keys, how="anti"))


def diagnose(store: Store, recording: Recording, static: Batch, config: Config) -> Verdict:
    return diagnose_together([(store, recording)], static, config)


def diagnose_together(parts: list[tuple[Store, Recording]], given: Batch, config: Config) -> Verdict:
    """`given` has the tables without a time, and any rows to add to those of the recordings."""
    described = {name: rows for name, rows in given.items() if rows.height and not TABLES[name].time}
    merge = TimeMerge()
    merge.add({name: rows for name, rows in given.items() if rows.height and TABLES[name].time})
    for store, recording in parts:
        for table in (table for table in TABLES.values() if table.time):
            _defer(store, recording, table, merge)
    return diagnose_batches(chain([described], merge.batches()), config)


def diagnose_batches(batches: Iterable[Batch], config: Config) -> Verdict:
    """Stores nothing."""
    with closing(Recorder(config, None)) as recorder, closing(LocalEngine(config, recorder)) as engine:
        for batch in batches:
            engine.push(batch)
        return engine.finish()


def expired_until(store: Store, recording: Recording) -> int:
    """The time of its first row that is still stored, if retention has taken earlier ones; otherwise 0."""
    spans, firsts = recording.spans, list[int]()
    for name, table in TABLES.items():
        for first_ns, last_ns in spans if table.time else ():
            firsts += store.tables[name].listing().near(first_ns, last_ns)[f"min.{table.time}"].drop_nulls().to_list()
    first_ns = min(firsts, default=AFTER_ALL)
    return first_ns if spans and first_ns > spans[0][0] else 0


def stored_rows(store: Store, recording: Recording, table: Table) -> Iterator[pl.DataFrame]:
    """The columns of `table`, in the order of their true times, and `AHEAD` if a clock was wrong."""
    _defer(store, recording, table, merge := TimeMerge())
    return (batch[table.name] for batch in merge.batches() if table.name in batch)


def _defer(store: Store, recording: Recording, table: Table, merge: TimeMerge) -> None:
    clocks = [clock for one in recording.members for clock in one.clocks if clock.table == table.name]
    folder, time = store.tables[table.name], pl.col(str(table.time))
    listing, spans = folder.listing(), recording.spans
    files, wanted = [listing.near(*span) for span in spans], [time.is_between(*span) for span in spans]
    if table is COLLECTIVES and any(one.untimed for one in recording.members):
        files.append(listing.files.filter(pl.col(f"null_count.{table.time}") > 0))
        wanted.append(time.is_null())
    if files:
        ours = pl.any_horizontal(wanted) & ~pl.col(str(table.partition_key)).fill_null("").is_in(
            list(recording.strangers)
        )
        early_ns = max([0, *(clock.ahead_ns for clock in clocks)])
        chosen = pl.concat(files).unique("path", maintain_order=True)
        defer_files(folder, chosen, table, merge, partial(_prepared, table, ours, clocks), early_ns)


def _prepared(table: Table, ours: pl.Expr, clocks: list[WrongClock], rows: pl.DataFrame) -> pl.DataFrame:
    return with_offsets(table, rows.filter(ours), clocks)
