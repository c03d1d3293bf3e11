"""Notes, as an input's batches pass, which times and names it covers."""

from typing import Self

import numpy as np
import polars as pl

from fabricscope.analytics.tail_spool import TailSpool
from fabricscope.ingest.event_time.clock_log import ClockLog
from fabricscope.ingest.store.analyses import LONGEST_SILENCE_NS, Analysed, Span, joined
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, EVENTS, PROBES, REJECTS, TABLES

_REJECTS_SHOWN = 5


class Coverage:
    """Also keeps the first few rejects, and the timings that tails are worked out from."""

    def __init__(self, own: Analysed) -> None:
        self.own, self.rejects = own, REJECTS.empty()
        self._spool, self._tails, self._clocks = TailSpool(), list[pl.DataFrame](), ClockLog()

    def note(self, batch: Batch) -> None:
        extend(self.own, self._clocks, batch)
        if COLLECTIVES.name in batch:
            self._spool.add(batch[COLLECTIVES.name])
        if REJECTS.name in batch:
            self.rejects = pl.concat([self.rejects, batch[REJECTS.name]]).head(_REJECTS_SHOWN)

    def add(self, other: Analysed, rejects: pl.DataFrame, tails: pl.DataFrame) -> None:
        """What another noted of other devices and jobs."""
        own = self.own
        own.spans, own.untimed = joined([*own.spans, *other.spans]), own.untimed or other.untimed
        own.clocks += other.clocks
        for name in ("jobs", "hosts", "loggers", "probers"):
            getattr(own, name).update(getattr(other, name))
        self.note({REJECTS.name: rejects})
        self._tails.append(tails)

    def tails(self) -> pl.DataFrame:
        return pl.concat([self._spool.result(), *self._tails]).sort("job", maintain_order=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()


def extend(analysed: Analysed, clocks: ClockLog, batch: Batch) -> Batch:
    """Returns the batch. The devices and their interval are left to the recorder, which knows them already."""
    for name, rows in batch.items():
        if name in TABLES and (time := TABLES[name].time) and rows.height:
            analysed.spans = joined([*analysed.spans, *_spans(rows[time].drop_nulls())])
            clocks.note(TABLES[name], rows)
            analysed.clocks = clocks.clocks
    if (rows := batch.get(COLLECTIVES.name, COLLECTIVES.empty())).height:
        analysed.jobs.update(rows["job"].unique())
        analysed.hosts.update(rows["host"].unique().drop_nulls())
        analysed.untimed |= rows["start_ns"].has_nulls()
    if (rows := batch.get(EVENTS.name, EVENTS.empty())).height:
        analysed.jobs.update(rows["job"].unique().drop_nulls())
        analysed.loggers.update(rows["device"].unique().fill_null(""))
    if PROBES.name in batch:
        analysed.probers.update(batch[PROBES.name]["src"].unique())
    return batch


def _spans(times: pl.Series) -> list[Span]:
    if times.is_empty():
        return []
    if (last_ns := int((values := times.to_numpy()).max())) - (first_ns := int(values.min())) <= LONGEST_SILENCE_NS:
        return [(first_ns, last_ns)]
    values = np.unique(values)
    stretches = np.split(values, np.flatnonzero(np.diff(values) > LONGEST_SILENCE_NS) + 1)
    return [(int(one[0]), int(one[-1])) for one in stretches]
