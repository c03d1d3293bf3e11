"""Which collectives cannot be in the store yet. They are keyed by sequence number, so their time alone cannot tell."""

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import SERIES, SeriesIndex
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.ingest.store.delta.table import DeltaFolder, among, field
from fabricscope.ingest.store.late_rows import SAME_START_NS
from fabricscope.model.topology import Mask
from fabricscope.model.units import HOUR

_FEWEST_FORGOTTEN = 100_000


class JobFloors:
    """Asks the store how far a job has come, if it may have rows of it. Jobs that have ended leave memory."""

    def __init__(self, index: SeriesIndex, folder: DeltaFolder | None) -> None:
        self._index, self._folder = index, folder
        self._floors: dict[str, tuple[int, int]] = {}
        """By job: a start time, and a sequence number that no row stored from that time on reaches."""
        self._seen_ns: dict[str, int] = {}
        self._recalled, self._limit = 0, _FEWEST_FORGOTTEN
        self._forgotten_ns: int | None = None
        """The latest start of a job that has left memory. Its rows may still be on their way to the store."""
        stored = folder.bounds("start_ns") if folder else None
        self._untimed = bool(folder and folder.listing().nulls("start_ns"))
        self._stored_ns = stored[1] if stored else None

    def trust_index(self) -> None:
        """The series now in the index were read back from the store, so it knows how far they have come."""
        self._recalled = len(self._index)

    def beyond(self, frame: pl.DataFrame) -> Mask:
        """Of rows with series ids: those that the store lacks if they extend their series."""
        start = pl.col("start_ns").fill_null(BEFORE_ALL)
        jobs = frame.group_by("job").agg(first=start.min(), last=start.max()).rows()
        self._ask({job: first for job, first, _ in jobs if job not in self._floors or first < self._floors[job][0]})
        self._seen_ns |= {job: max(last, self._seen_ns.get(job, 0)) for job, _, last in jobs}
        floor = frame["job"].replace_strict({job: self._floors[job][1] for job, *_ in jobs}, return_dtype=pl.Int64)
        new = (frame["seq"] >= floor) | (frame[SERIES] < self._recalled)
        if self._forgotten_ns is not None:
            new &= frame["start_ns"].fill_null(BEFORE_ALL) > self._forgotten_ns + SAME_START_NS
        return np.asarray(new)

    def forget_ended(self) -> None:
        """Changes the series ids, so call it between batches."""
        if len(self._index) <= self._limit:
            return
        since_ns = max(self._seen_ns.values(), default=0) - HOUR
        if ended := [at for at in self._seen_ns.values() if at < since_ns]:
            self._forgotten_ns = max([self._forgotten_ns or 0, *ended])
        self._seen_ns = {job: at for job, at in self._seen_ns.items() if at >= since_ns}
        self._floors = {job: self._floors[job] for job in self._seen_ns}
        kept = self._index.keys["job"].is_in(list(self._seen_ns)).to_numpy()
        self._recalled = int(kept[: self._recalled].sum())
        self._index.keep(kept)
        self._limit = max(_FEWEST_FORGOTTEN, 2 * len(self._index))

    def _ask(self, firsts: dict[str, int]) -> None:
        """Only the files from each job's first row on are read, which for a live job are few or none."""
        self._floors |= {job: (first_ns, self._floors.get(job, (0, 0))[1]) for job, first_ns in firsts.items()}
        if not firsts or self._folder is None:
            return
        from_ns = min(firsts.values()) - SAME_START_NS
        if not self._untimed and (self._stored_ns is None or from_ns > self._stored_ns):
            return
        when = (field("start_ns") >= from_ns) & (field("start_ns") <= (self._stored_ns or 0))
        when = when | field("start_ns").is_null() if self._untimed else when
        for rows in self._folder.scan(when & among(pl.Series("job", list(firsts))), ["job", "seq"]):
            for job, highest in rows.group_by("job").max().iter_rows():
                self._floors[job] = firsts[job], max(highest + 1, self._floors[job][1])
