"""Gives the events of logs their times and jobs, for which one file may need another, and stores them."""

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import tzinfo
from operator import attrgetter
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from fabricscope.ingest.readers.logs import origin
from fabricscope.ingest.readers.logs.stamps import Stamp
from fabricscope.ingest.readers.reading import InputReading, safe_text
from fabricscope.model.tables import EVENTS
from fabricscope.model.units import MINUTE

_MOST_PENDING = 50_000
_FAILURES = (
    "timeout",
    "progress",
    "peer_lost",
    "crash",
    "size_mismatch",
    "completion_error",
    "no_route",
    "watchdog_stuck",
)


@dataclass(slots=True)
class Event:
    position: int
    fields: dict[str, Any]
    of_job: bool
    stamp: Stamp | None = None
    """Its own."""
    before: Stamp | None = None
    after: Stamp | None = None
    """Without one, those of the nearest lines."""
    uptime_ns: int | None = None


@dataclass
class Pending:
    """The events of one file or partition that are not stored yet."""

    reading: InputReading
    events: list[Event] = field(default_factory=list)
    dated: Stamp | None = None
    """A time with a year that the log has."""
    highest_rank: int | None = None
    """Of those that wrote any line in it."""
    boot_ns: int | None = None
    last_step: tuple[int, int] | None = None
    repeats: Counter[tuple[Any, ...]] = field(default_factory=Counter)


class Logs:
    """All the logs of one run."""

    def __init__(self) -> None:
        self._logs: dict[InputReading, Pending] = {}
        self._count = 0
        self._slurm_jobs: dict[Path, set[str]] = {}
        self._dated: Stamp | None = None
        self._jobs: set[str] = set()

    def of(self, reading: InputReading) -> Pending:
        if reading not in self._logs:
            self._logs[reading] = Pending(reading)
            if reading.session.streaming:
                reading.before_flush.append(self.finish)
            if reading.path and (job := origin.slurm_job(reading.path)):
                self._slurm_jobs.setdefault(reading.path.parent, set()).add(job)
        return self._logs[reading]

    def add(self, log: Pending, event: Event) -> None:
        log.events.append(event)
        self._dated, self._count = log.dated or self._dated, self._count + 1
        if self._count >= _MOST_PENDING:
            self.finish()

    def only_job(self) -> str | None:
        """The job of these logs, if they are all of one."""
        self.finish()
        return next(iter(self._jobs)) if len(self._jobs) == 1 else None

    def finish(self) -> None:
        """Stores what has come so far."""
        self._count = 0
        timeouts: dict[str, list[dict[str, Any]]] = {}
        for log in [log for log in self._logs.values() if log.events]:
            events, log.events, job = log.events, [], self._job(log.reading)
            for event, ts_ns in zip(events, self._times(log, events), strict=True):
                row = event.fields
                row["ts_ns"] = ts_ns
                if event.of_job:
                    self._jobs.add(row.setdefault("job", job))
                if row["kind"] == "step":
                    _time_step(log, row, timed=event.stamp is not None)
                if row["kind"] == "timeout" and event.of_job:
                    timeouts.setdefault(row["job"], []).append(row)
                row["repeat"] = _repeat(log, row)
            rows = pl.DataFrame([event.fields for event in events], EVENTS.schema)
            log.reading.add(EVENTS, rows, [event.position for event in events])
        self._add_highest_ranks(timeouts)

    def _add_highest_ranks(self, timeouts: dict[str, list[dict[str, Any]]]) -> None:
        """Timeouts raise the question who is missing, and cannot show a rank above their own."""
        ranked = [log for log in self._logs.values() if log.highest_rank is not None] if timeouts else []
        for job, log in {self._job(log.reading): log for log in sorted(ranked, key=attrgetter("highest_rank"))}.items():
            if job in timeouts and (log.highest_rank or 0) > max(map(_rank, timeouts[job])):
                row = {name: timeouts[job][0].get(name) for name in ("ts_ns", "job", "attempt", "source")}
                row |= {"kind": "member", "rank": log.highest_rank, "message": "the highest rank that wrote a line"}
                log.reading.add(EVENTS, pl.DataFrame([row], EVENTS.schema), 1)

    def _job(self, reading: InputReading) -> str:
        if (job := origin.given_job(reading)) or reading.path is None:
            return safe_text(job or reading.job())
        beside = self._slurm_jobs.get(reading.path.parent, set())
        return safe_text(
            origin.slurm_job(reading.path) or (min(beside) if len(beside) == 1 else origin.folder_job(reading.path))
        )

    def _times(self, log: Pending, events: list[Event]) -> list[int]:
        reading, zone = log.reading, ZoneInfo(log.reading.settings.timezone)
        given = "time" in reading.given or reading.time_in_path() is not None
        end_ns = reading.time() if given else _modified_ns(reading.path)
        dated = None if given else log.dated or self._dated
        near_ns = (dated and dated.ns(zone)) or end_ns

        def instant(stamp: Stamp | None) -> int | None:
            return stamp.ns(zone, near_ns, not_after=not (dated or given)) if stamp else None

        _note_assumptions(reading, events, zone, has_year=bool(dated or given), has_end=given)
        if log.boot_ns is None and (counted := [event for event in events if event.uptime_ns is not None]):
            log.boot_ns = (instant(counted[-1].before) or end_ns) - max(event.uptime_ns or 0 for event in counted)
        times, waited_ns = list[int](), 0
        for event in events:
            ts_ns, kind = instant(event.stamp), event.fields["kind"]
            if ts_ns is None and event.uptime_ns is not None:
                ts_ns = (log.boot_ns or 0) + event.uptime_ns
            elif ts_ns is None and reading.path:
                before_ns, after_ns = instant(event.before), instant(event.after)
                if before_ns and kind in _FAILURES:
                    # The launcher reports a failure at once. If nothing follows, the wait began after the line before.
                    waited_ns = max(waited_ns, before_ns + (event.fields.get("duration_ns") or 0))
                    before_ns = after_ns or waited_ns
                ts_ns = before_ns or after_ns
            times.append(ts_ns or end_ns)
        return times


def _rank(row: dict[str, Any]) -> int:
    return int(row.get("rank") or row.get("group_rank") or 0)


def _modified_ns(path: Path | None) -> int:
    return path.stat().st_mtime_ns if path and path.is_file() else time.time_ns()


def _note_assumptions(reading: InputReading, events: list[Event], zone: tzinfo, has_year: bool, has_end: bool) -> None:
    if reading.path is None:
        return
    stamps = [event.stamp for event in events if event.stamp]
    if any(stamp.zone is None for stamp in stamps) and str(zone) == "UTC":
        reading.note("Its times name no zone, and were taken for UTC. If they are local, give --timezone.")
    if not has_year and any(stamp.year is None for stamp in stamps):
        reading.note("Its times name no year, and were taken for the last before it was saved. --time gives another.")
    if not has_end and not any(event.stamp or event.before or event.after for event in events):
        reading.note("It has no dates, and was taken to end when it was saved. --time gives another end.")


def _time_step(log: Pending, row: dict[str, Any], timed: bool) -> None:
    """Where a trainer does not say how long a step took, the times of its lines do."""
    step, before = row.get("step"), log.last_step
    if step is None or not timed or (before and step == before[0]):
        return
    if before and step > before[0] and row["ts_ns"] > before[1]:
        row.setdefault("duration_ns", (row["ts_ns"] - before[1]) // (step - before[0]))
    log.last_step = step, row["ts_ns"]


def _repeat(log: Pending, row: dict[str, Any]) -> int | None:
    """Numbers lines that are alike, so that they stay apart and are the same again at a second reading."""
    if len(log.repeats) > _MOST_PENDING:
        log.repeats = Counter(
            {key: n for key, n in log.repeats.items() if abs(key[0] - row["ts_ns"]) < MINUTE and n > 1}
        )
    key = row["ts_ns"], hash(tuple(row.values()))
    log.repeats[key] += 1
    return log.repeats[key] - 1 or None
