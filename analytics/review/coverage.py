"""How much of a period a store was watching. Time that nobody watched is not time without loss."""

from collections.abc import Iterator, Sequence

import polars as pl

from fabricscope.analytics.review.stretches import Span, Stretches
from fabricscope.analytics.sql.window import SUMMARIES, TIMED, extent_with
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.ingest.store.maintenance.table_files import EXPIRED
from fabricscope.ingest.store.polls import usual_poll_ns
from fabricscope.model.derived_tables import INCIDENT_LOG, ROLLUPS
from fabricscope.model.incident import Incident
from fabricscope.model.schema import INTEGER
from fabricscope.model.tables import EVENTS
from fabricscope.model.units import HOUR, MINUTE

COVERED = 0.95
"""The share from which a period counts as whole."""

_GAP = "telemetry_gap"
_PACED = [table.name for table in TIMED if table.shape != "events"]
# Gaps are not looked for inside a file that spans less than this share of the time.
_NARROW = 0.005
# A gap is a silence of this many polls. Without polls, or with the slowest, it is of these lengths.
_GAP_POLLS, _USUAL_GAP_NS, _LONGEST_GAP_NS = 3, 15 * MINUTE, HOUR
_FIRST, _LAST = pl.col("first"), pl.col("last")
_PIECES = pl.Schema({"first": INTEGER, "last": INTEGER})


class Coverage:
    """Goes by counters and timings. Logs and incidents come at no set pace, so they show no gap."""

    def __init__(self, store: Store, incidents: Sequence[Incident], whole: Span) -> None:
        """It can be asked about any part of `whole`."""
        self._store, self._faults = store, [one for one in incidents if one.kind != _GAP]
        self._forgotten_ns = store.tables[INCIDENT_LOG.name].committed(EXPIRED) or 0
        folders = [store.tables[name] for name in _PACED if store.time_range(name)]
        poll_ns = min(filter(None, (_poll_ns(folder, whole) for folder in folders)), default=0)
        self._gap_ns = min(_GAP_POLLS * poll_ns or _USUAL_GAP_NS, _LONGEST_GAP_NS)
        self._pieces = pl.concat(_summed_up(store, poll_ns))
        for folder in folders:
            if self._share(self._pieces, whole) < 1:
                self._pieces = pl.concat([self._pieces, *_sampled(folder, whole, self._gap_ns)])
        self._unpaced = _unpaced(store, incidents)

    def share(self, span: Span) -> float:
        """Time of which only logs and incidents are kept counts whole, if any of them lies in `span`."""
        logged = self._store.tables[EVENTS.name].listing().near(span.start_ns, span.end_ns - 1).height
        told = logged or any(Stretches(one).share_in(span) for one in self._faults)
        return self._share(pl.concat([self._pieces, self._unpaced]) if told else self._pieces, span)

    def _share(self, pieces: pl.DataFrame, span: Span) -> float:
        # Where incidents have expired, the telemetry says nothing of the losses.
        pieces = pieces.with_columns(_FIRST.clip(self._forgotten_ns)).filter(_FIRST <= _LAST)
        inside = pieces.filter(span.start_ns <= _LAST, span.end_ns > _FIRST)
        if inside.is_empty() or span.start_ns == span.end_ns:
            return 0
        edges = pl.DataFrame({"first": list(span), "last": list(span)}, _PIECES)
        gaps = pl.concat([inside, edges]).sort(_FIRST).select(_FIRST - _LAST.cum_max().shift()).to_series()
        return 1 - float(gaps.filter(gaps > self._gap_ns).sum()) / (span.end_ns - span.start_ns)


def _poll_ns(folder: DeltaFolder, span: Span) -> int:
    """Of the oldest samples, if those of that time have expired."""
    first_ns, _ = folder.bounds(str(folder.table.time)) or span
    return usual_poll_ns(folder, span.start_ns, max(span.end_ns, first_ns + HOUR))


def _sampled(folder: DeltaFolder, span: Span, gap_ns: int) -> Iterator[pl.DataFrame]:
    time = str(folder.table.time)
    files = folder.listing().near(*span).select("path", first=f"min.{time}", last=f"max.{time}").drop_nulls()
    is_narrow = (_LAST - _FIRST).le(max(gap_ns, _NARROW * (span.end_ns - span.start_ns)))
    yield files.filter(is_narrow).drop("path")
    with folder.explained():
        for rows in folder.row_groups(files.filter(~is_narrow)["path"], pl.Schema({time: INTEGER})):
            near = rows.drop_nulls().group_by(together=pl.col(time) // gap_ns)
            yield near.agg(first=pl.min(time), last=pl.max(time)).drop("together")


def _summed_up(store: Store, poll_ns: int) -> Iterator[pl.DataFrame]:
    """A roll-up does not say where its gaps lay, only how many samples there were."""
    first_ns, last_ns = pl.col("min.first_ns"), pl.col("max.last_ns")
    sampled = first_ns, pl.min_horizontal(last_ns, first_ns + pl.col("max.samples") * (poll_ns or _LONGEST_GAP_NS))
    for table, name in SUMMARIES.items():
        first, last = sampled if table in ROLLUPS else (pl.col("min.start_ns"), pl.col("max.end_ns"))
        files = store.tables[name].files().select(first=first, last=last)
        yield files.filter(_FIRST.lt(store.tables[table].committed(EXPIRED) or 0))


def _unpaced(store: Store, incidents: Sequence[Incident]) -> pl.DataFrame:
    """The time before all that retention has left, or all the time of a store that never had counters or timings.

    Those times are left out in which many devices were known to be silent.
    """
    whole, ranges = extent_with(store, incidents), map(store.time_range, (*_PACED, *SUMMARIES.values()))
    kept_from_ns = min((first_ns for first_ns, _ in filter(None, ranges)), default=None)
    if kept_from_ns and not any(store.tables[name].committed(EXPIRED) for name in _PACED):
        return pl.DataFrame(schema=_PIECES)
    silences = (one for one in incidents if one.kind == _GAP and not one.root.device)
    pieces, since_ns, until_ns = [], whole.start_ns, kept_from_ns or whole.end_ns
    for start_ns, end_ns in sorted(span for one in silences for span in Stretches(one).spans):
        pieces.append((since_ns, min(start_ns, until_ns)))
        since_ns = max(since_ns, end_ns)
    return pl.DataFrame([*pieces, (since_ns, until_ns)], _PIECES, orient="row")
