"""Keeps what ports have said of their state and speed in a small table, which outlives their samples.

Some sources send those only when they change, so the last word on a link may lie anywhere in `ports`, or have expired.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.ingest.store.maintenance.state_runs import ENDS, Runs
from fabricscope.ingest.store.maintenance.table_files import EXPIRED, UNUSED_FILES_KEPT_HOURS, TableFiles
from fabricscope.ingest.store.store import Store
from fabricscope.model.derived_tables import PORT_STATES
from fabricscope.model.keys import NAME
from fabricscope.model.schema import INTEGER
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.tables import PORTS
from fabricscope.model.units import HOUR, MS

_PROGRESS = "port-states"
# The table is written anew at each step, which therefore waits for several times its rows, and takes ten times that.
_FEWEST_ROWS, _ROWS_A_RUN, _MOST_OVER_FEWEST = 2_000_000, 5, 10
_WRITTEN = pl.col("modification_time")


class _Progress(BaseModel):
    """The files of `ports` that the table has taken in: all that were written before a time, and some later ones."""

    before_ms: int = 0
    paths: list[str] = []


def said_before(store: Store, before_ns: int, states: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Rows like those of `ports`, among which is the last word of each port on these `states` before that time."""
    samples, kept = store.tables[PORTS.name], store.tables[PORT_STATES.name]
    # In this order, so that what is taken in meanwhile is read twice, and never missed.
    files = _new(store, _telling(samples.listing().between(None, before_ns), states))
    runs = _read(kept, _telling(kept.listing().between(None, None), states), ["first_ns"])
    said = chain((rows.rename({"first_ns": "ts_ns"}) for rows in runs), _read(samples, files))
    return (rows.filter(pl.col("ts_ns") < before_ns) for rows in said)


def copy_states(sources: Iterable[Store], target: Store) -> None:
    """For a store that is given others' samples, among which the expired ones are not."""
    for source in (one for one in sources if one.tables[PORTS.name].committed(EXPIRED)):
        for rows in source.tables[PORT_STATES.name].scan():
            target.tables[PORT_STATES.name].append(rows)


class PortStates:
    """Takes in the samples that `ports` has now. One that is taken in twice changes nothing."""

    def __init__(self, store: Store) -> None:
        # A file that is not committed within this time never will be.
        self._complete_ms = (time.time_ns() - UNUSED_FILES_KEPT_HOURS * HOUR) // MS
        self._store, self._samples, self._kept = store, store.tables[PORTS.name], store.tables[PORT_STATES.name]
        self._files = _telling(self._samples.listing().between(None, None), LINK_STATE)
        self._new = _new(store, self._files).sort(_WRITTEN)

    @property
    def is_due(self) -> bool:
        return int(self._new["num_records"].sum()) >= self._worthwhile_rows

    @property
    def lacking_from_ns(self) -> int:
        """The time of the first sample that has not been taken in."""
        return min(self._new["min.ts_ns"].drop_nulls(), default=AFTER_ALL)

    def take_in(self, check: Callable[[], None], everything: bool) -> None:
        """The oldest first. `check` is called between batches, and may raise."""
        while self._new.height:
            self._step(check)
            if not everything:
                return

    @property
    def _worthwhile_rows(self) -> int:
        return max(_FEWEST_ROWS, _ROWS_A_RUN * int(self._kept.files()["num_records"].sum()))

    def _step(self, check: Callable[[], None]) -> None:
        self._kept.identity()
        table, runs, rows = TableFiles(self._kept), Runs(), pl.col("num_records").fill_null(0)
        taken = self._new.filter(rows.cum_sum() - rows < _MOST_OVER_FEWEST * self._worthwhile_rows)
        waiting = self._new[taken.height :]
        # The table comes last, so that the samples of a port that changed long ago need not be held.
        for take, batches in (
            (runs.add, _read(self._samples, taken)),
            (runs.meet, _read(self._kept, table.snapshot.files, ())),
            (runs.keep, _read(self._kept, table.snapshot.files, ENDS)),
            (runs.add, self._inside(runs, self._files.join(waiting, "path", "anti"))),
        ):
            for batch in batches:
                check()
                take(batch)
        with self._kept.drafts() as added:
            added += map(self._kept.write_file, runs.rows(self._samples.committed(EXPIRED) or 0))
            table.swap(list(table.files.values()), added, {})
        self._new = waiting
        before_ms = min([self._complete_ms, *self._new["modification_time"]])
        later = self._files.filter(before_ms <= _WRITTEN).join(self._new, "path", "anti")
        self._store.save(_PROGRESS, _Progress(before_ms=before_ms, paths=later["path"].to_list()))

    def _inside(self, runs: Runs, files: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The samples of the runs that a late one has interrupted."""
        cut = runs.interrupted().group_by("device", "port").agg(pl.min("first_ns"), pl.max("last_ns"))
        if cut.height:
            files = files.filter(
                pl.col("max.ts_ns") >= cut["first_ns"].min(), pl.col("min.ts_ns") <= cut["last_ns"].max()
            )
            for rows in _read(self._samples, files):
                yield rows.join(cut, ["device", "port"]).filter(pl.col("ts_ns").is_between(*ENDS))


def _new(store: Store, files: pl.DataFrame) -> pl.DataFrame:
    done = store.load(_PROGRESS, _Progress) or _Progress()
    return files.filter(done.before_ms <= _WRITTEN, ~pl.col("path").is_in(done.paths))


def _telling(files: pl.DataFrame, states: Sequence[str]) -> pl.DataFrame:
    return files.filter(
        pl.any_horizontal(pl.col(f"null_count.{one}").ne_missing(pl.col("num_records")) for one in states)
    )


def _read(folder: DeltaFolder, files: pl.DataFrame, times: Sequence[str] = ("ts_ns",)) -> Iterator[pl.DataFrame]:
    schema = dict.fromkeys(times, INTEGER) | {"device": NAME, "port": NAME}
    with folder.explained():
        yield from folder.row_groups(files["path"], pl.Schema(schema | {one: PORTS.schema[one] for one in LINK_STATE}))
