"""The starts of Slurm's jobs, from any of its commands, numbered and turned into rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.schedulers.host_lists import expand
from fabricscope.ingest.readers.time_range import period_of
from fabricscope.model.tables import JOBS, PLACEMENT
from fabricscope.model.units import SECOND

# A start that is worked out from the elapsed time can be off by this much.
_SAME_START_NS = 2 * SECOND


@dataclass(frozen=True)
class Run:
    job: str
    nodes: str
    start_ns: int | None
    end_ns: int | None = None
    attempt: int | None = None
    name: str | None = None
    user: str | None = None
    state: str | None = None
    gpus: int | None = None
    """0 if its resources are listed, and no GPU is among them."""


class Runs:
    """Holds them until all files are read, since a job's number of attempts shows only then."""

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._readings: dict[str, InputReading] = {}

    def add(self, reading: InputReading, runs: Iterable[Run]) -> None:
        for run in runs:
            self._runs.append(run)
            # A file whose jobs all stand in other files too has still been read.
            if self._readings.setdefault(run.job, reading) is not reading:
                reading.report.rows[JOBS.name] += 1

    def finish(self) -> None:
        runs, self._runs = numbered(self._runs), []
        counts_gpus = any(run.gpus for run in runs)
        by_reading: dict[InputReading, list[Run]] = {}
        for run in runs:
            by_reading.setdefault(self._readings[run.job], []).append(run)
        for reading, own in by_reading.items():
            low_ns, high_ns = period_of(reading.settings)
            during = [run for run in own if _overlaps(run, low_ns, high_ns)]
            reading.skip("jobs outside --from and --to", len(own) - len(during))
            add_rows(reading, during, counts_gpus)


def numbered(runs: Iterable[Run]) -> list[Run]:
    """Each start once, with its attempt. Where Slurm gives no count of restarts, the starts at hand are counted."""
    by_job: dict[str, list[Run]] = {}
    for run in runs:
        by_job.setdefault(run.job, []).append(run)
    return [run for own in by_job.values() for run in _attempts(_starts(own))]


def add_rows(reading: InputReading, runs: Sequence[Run], counts_gpus: bool) -> None:
    """Slurm does not say where a rank runs, so each GPU gets one, in the order of the nodes.

    Unless `counts_gpus`, the cluster does not account for them, so a job that lists none may still have some.
    """
    if not runs:
        return
    columns = {name: [getattr(run, name) for run in runs] for name in JOBS.schema}
    jobs = pl.DataFrame(columns, JOBS.schema).with_columns(
        pl.col("gpus") if counts_gpus else pl.col("gpus").replace(0, None)
    )
    reading.add(JOBS, jobs, 1)
    nodes, rank = pl.col("nodes"), pl.col("rank")
    placed = jobs.with_columns(nodes=pl.Series([list(expand(run.nodes)) for run in runs])).remove(pl.col("gpus") == 0)
    placed = placed.with_columns(size=nodes.list.len().cast(pl.Int64), place=pl.int_ranges(nodes.list.len()))
    ranks = pl.max_horizontal("gpus", "size")
    first, after = ((pl.col("place") + step) * ranks // pl.col("size") for step in (0, 1))
    placed = placed.explode("nodes", "place").with_columns(rank=pl.int_ranges(first, after)).explode("rank")
    reading.add(PLACEMENT, placed.select("job", rank, "start_ns", "end_ns", host=nodes, assumed=True), 1)


def _overlaps(run: Run, low_ns: int | None, high_ns: int | None) -> bool:
    ended_before = run.end_ns is not None and run.end_ns < (low_ns or 0)
    return not ended_before and (high_ns is None or (run.start_ns or 0) <= high_ns)


def _starts(runs: list[Run]) -> list[Run]:
    """One job's, oldest first. A record without a start is of the latest."""
    starts: list[Run] = []
    for run in sorted(runs, key=lambda run: (run.start_ns is None, run.start_ns or 0)):
        if starts and (run.start_ns is None or run.start_ns - (starts[-1].start_ns or 0) <= _SAME_START_NS):
            starts[-1] = _merged(starts[-1], run)
        else:
            starts.append(run)
    return starts


def _merged(one: Run, other: Run) -> Run:
    """What was said after the end stands."""
    earlier, later = (other, one) if one.end_ns is not None and other.end_ns is None else (one, other)
    return replace(earlier, **{name: value for name, value in vars(later).items() if value is not None})


def _attempts(starts: list[Run]) -> Iterator[Run]:
    counted = (run.attempt - place for place, run in enumerate(starts) if run.attempt is not None)
    attempt = max(0, next(counted, 0)) - 1
    for run, following in zip(starts, [*starts[1:], None], strict=True):
        attempt = max(attempt + 1, run.attempt or 0)
        if run.end_ns is None and following:
            yield replace(run, attempt=attempt, end_ns=following.start_ns, state="REQUEUED")
        else:
            yield replace(run, attempt=attempt)
