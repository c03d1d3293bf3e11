"""The rows and incidents that an answer rests on, from one store or several, and the jobs that they tell of."""

import getpass
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import polars as pl

from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.analytics.sql.window import LATEST_NS, Window
from fabricscope.analytics.views.incidents import jobs_of
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_notes import Notes
from fabricscope.model.incident import Incident, by_harm
from fabricscope.model.tables import JOBS, PLACEMENT, TABLES
from fabricscope.model.topology import natural_key
from fabricscope.model.units import DAY

ALWAYS = Window(0, LATEST_NS, everything=True)
_FAILED = ("FAILED", "NODE_FAIL", "OUT_OF_MEMORY")


def overlapping(rows: pl.DataFrame, window: Window) -> pl.DataFrame:
    begun, going = pl.col("start_ns") <= window.end_ns, pl.col("end_ns") >= window.start_ns
    return rows.filter(begun.fill_null(True), going.fill_null(True))


class Records:
    """Reads, and never writes."""

    def __init__(self, stores: Sequence[Store], incidents: list[Incident], window: Window = ALWAYS) -> None:
        notes = {name: own for store in stores for name, own in Notes(store).last_known().items()}
        wrong = {one.id for one in incidents if one.id in notes and HandledIncident.of(one, notes[one.id]).false_alarm}
        self.stores, self.window = stores, window
        self.incidents = [one for one in incidents if one.id not in wrong]
        """Without those that somebody has marked as false alarms."""
        self._static: dict[str, pl.DataFrame] = {}

    def query(self, sql: str, window: Window | None = None, **parameters: Any) -> pl.DataFrame:
        """Each store's answer, one after the other."""
        return pl.concat(Period(store, window or self.window).query(sql, **parameters) for store in self.stores)

    def has(self, table: str, column: str, window: Window) -> bool:
        return any(Period(store, window).has(table, column) for store in self.stores)

    def static(self, name: str) -> pl.DataFrame:
        if name not in self._static:
            self._static[name] = TABLES[name].merge_duplicates(pl.concat(store.read(name) for store in self.stores))
        return self._static[name]

    def during(self, name: str) -> pl.DataFrame:
        """The rows of `jobs` or `placement` that overlap the window."""
        return overlapping(self.static(name), self.window)

    @cached_property
    def jobs(self) -> list[str]:
        """Likeliest to be asked about first: the worst hit of the last day, then one that failed, then the newest."""
        heard = self.query(
            """SELECT job, max(start_ns) AS ns FROM collectives GROUP BY job
               UNION ALL SELECT job, max(ts_ns) FROM events WHERE job IS NOT NULL GROUP BY job"""
        )
        listed = (
            self.during(one.name).select("job", ns=pl.coalesce("end_ns", "start_ns")) for one in (JOBS, PLACEMENT)
        )
        last_ns = dict(pl.concat([heard, *listed]).group_by("job").agg(pl.max("ns").fill_null(0)).iter_rows())
        faults = by_harm([one for one in self.incidents if one.severity != "info" and jobs_of(one)])
        newest_ns = max((one.last_seen_ns for one in faults), default=0)
        faults.sort(key=lambda one: (newest_ns - one.last_seen_ns) // DAY)
        failed = set(self.during(JOBS.name).filter(pl.col("state").is_in(_FAILED))["job"])
        latest_ns = max(last_ns.values(), default=0)
        by_age = sorted(
            last_ns,
            key=lambda job: ((latest_ns - last_ns[job]) // DAY, job not in failed, -last_ns[job], natural_key(job)),
        )
        return list(dict.fromkeys([*(job for one in faults for job in jobs_of(one)), *by_age]))

    def own_first(self, jobs: list[str]) -> list[str]:
        """On a store of a whole cluster, people ask about the jobs that they submitted."""
        own = set[str]()
        with suppress(KeyError, OSError):  # a container's user may have no name
            own.update(self.static(JOBS.name).filter(user=getpass.getuser())["job"])
        return sorted(jobs, key=lambda job: job not in own)

    def job_called(self, name: str) -> str | None:
        """By its id, or else the latest that its user gave that name."""
        if name in self.jobs:
            return name
        named = self.during(JOBS.name).filter(name=name).sort("start_ns")
        return named["job"][-1] if named.height else None
