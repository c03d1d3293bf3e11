"""Keeps the `tails` table up with the collectives that a worker stores.

Tails read back whole windows, which takes seconds on a large cluster. So they have a thread of their own and a small
share of the time, and what is owed stays within the five minutes that a successor recalls.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import polars as pl

from fabricscope.analytics.tails import refresh_tails
from fabricscope.background import Stage
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.units import SECOND

_NICENESS, _SHARE = 3, 0.04  # the first adds to that of the writer, which starts the thread
_RECENT_WINDOWS = 6
# With the first of these owed they rest no longer. Only a backlog leaps to the second, and it waits for them.
_DUE_NS, _OVERDUE_NS = 120 * SECOND, 150 * SECOND


class TailKeeper:
    def __init__(self, store: Store, window_ns: int) -> None:
        self._store, self._window_ns, self._stage = store, window_ns, Stage("tails", _NICENESS)
        self._owed: list[pl.DataFrame] = []
        self._rest_s = 0.0
        self.recent = TAILS.empty()

    def owe(self, collectives: pl.DataFrame) -> None:
        self._owed += [collectives["job", "start_ns"]] if collectives.height else []

    def detach(self, last: bool) -> Callable[[], None]:
        """What to call once the rows so far are stored."""
        if not self._owed:
            return partial(self._stage.wait, only_if_done=not last)
        owed = _extremes(pl.concat(self._owed))
        span_ns = owed.select(pl.max("start_ns") - pl.min("start_ns")).item() or 0
        if not last and time.monotonic() < self._rest_s and span_ns <= _DUE_NS:
            self._owed = [owed]
            return partial(self._stage.wait, only_if_done=True)
        self._owed, self._rest_s = [], math.inf
        return partial(self._start, owed, last or span_ns > _OVERDUE_NS)

    def close(self) -> None:
        self._stage.close()

    def _start(self, owed: pl.DataFrame, wait: bool) -> None:
        self._stage.start(partial(self._refresh, owed))
        self._stage.wait(only_if_done=not wait)

    def _refresh(self, owed: pl.DataFrame) -> None:
        began_s, store, window_ns, jobs = time.monotonic(), self._store, self._window_ns, owed["job"].unique().to_list()
        first_ns, last_ns = owed.select(first=pl.min("start_ns"), last=pl.max("start_ns")).row(0)
        found = [refresh_tails(store, None, None, window_ns, jobs)] if owed["start_ns"].has_nulls() else []
        found += [] if first_ns is None else [refresh_tails(store, first_ns, last_ns, window_ns, jobs)]
        # A job that wrote nothing this time keeps its last windows for a while.
        recent = pl.col("end_ns") >= (last_ns or 0) - _RECENT_WINDOWS * window_ns
        self.recent = pl.concat([self.recent.filter(~pl.col("job").is_in(jobs), recent), *found])
        self._rest_s = began_s + (time.monotonic() - began_s) / _SHARE


def _extremes(job_times: pl.DataFrame) -> pl.DataFrame:
    """Each job's first and last start, and an empty one if it has any. The rest would pin their messages in memory."""
    ends = pl.concat_list(pl.min("start_ns"), pl.max("start_ns"))
    return job_times.group_by("job", untimed=pl.col("start_ns").is_null()).agg(ends).drop("untimed").explode("start_ns")
