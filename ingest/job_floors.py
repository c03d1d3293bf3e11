"""Which collectives cannot be in the store yet. They are keyed by sequence number, so their time does not tell."""

import numpy as np
import polars as pl

from fabricmodel.topology import Mask
from fabricmodel.units import HOUR
from ingest.series import SERIES, SeriesIndex
from ingest.store.delta import DeltaFolder

# Marks are a sequence number plus one, so that 0 can say "none". This one covers rows stored without a job's mark.
_UNMARKED = "jobs/unmarked"
_FEWEST_FORGOTTEN = 100_000


class JobFloors:
    """Every commit records how far each of its jobs has come. Jobs that have ended are dropped from memory."""

    def __init__(self, index: SeriesIndex, folder: DeltaFolder | None) -> None:
        self._index, self._folder = index, folder
        self._floors: dict[str, int] = {}
        self._highest: dict[str, int] = {}
        self._seen_ns: dict[str, int] = {}
        self._marks: dict[str, int] = {}
        self._recalled, self._limit = 0, _FEWEST_FORGOTTEN
        self._unmarked = 0
        if folder:
            _, highest = folder.bounds("seq") or (0, -1)
            if (marked := folder.mark(_UNMARKED)) is None:
                self._marks[_UNMARKED] = marked = highest + 1
            self._unmarked = marked

    def trust_index(self) -> None:
        """The series now in the index were read back from the store, so it knows how far they have come."""
        self._recalled = len(self._index)

    def beyond(self, frame: pl.DataFrame) -> Mask:
        """Of rows with series ids: those that the store lacks if they extend their series."""
        floors = {}
        for job, highest, seen_ns in frame.group_by("job").agg(pl.max("seq"), pl.max("start_ns")).iter_rows():
            if job not in self._floors:
                marked = self._folder.mark(f"job/{job}") if self._folder else None
                self._floors[job] = self._highest[job] = max(marked or 0, self._unmarked)
            if self._folder and highest >= self._highest[job]:
                self._marks[f"job/{job}"] = self._highest[job] = highest + 1
            floors[job], self._seen_ns[job] = self._floors[job], max(seen_ns or 0, self._seen_ns.get(job, 0))
        floor = frame["job"].replace_strict(floors, return_dtype=pl.Int64)
        return np.asarray((frame["seq"] >= floor) | (frame[SERIES] < self._recalled))

    def take_marks(self) -> dict[str, int]:
        marks, self._marks = self._marks, {}
        return marks

    def forget_ended(self) -> None:
        """Changes the series ids, so call it between batches."""
        if len(self._index) <= self._limit:
            return
        since_ns = max(self._seen_ns.values(), default=0) - HOUR
        self._seen_ns = {job: at for job, at in self._seen_ns.items() if at >= since_ns or f"job/{job}" in self._marks}
        self._floors, self._highest = ({job: of[job] for job in self._seen_ns} for of in (self._floors, self._highest))
        kept = self._index.keys["job"].is_in(list(self._seen_ns)).to_numpy()
        self._recalled = int(kept[: self._recalled].sum())
        self._index.keep(kept)
        self._limit = max(_FEWEST_FORGOTTEN, 2 * len(self._index))
