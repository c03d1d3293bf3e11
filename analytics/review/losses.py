"""The GPU-hours that incidents cost in a period, in all and by cause, job and week."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import polars as pl

from fabricscope.analytics.review.coverage import Coverage
from fabricscope.analytics.review.stretches import Span, Stretches
from fabricscope.model.incident import Incident, Record
from fabricscope.model.units import DAY, format_time

_WEEK_NS, _A_MONDAY_NS = 7 * DAY, 4 * DAY


class Loss(Record):
    incidents: int
    gpu_hours_lost: float | None
    """Empty if none of them was measured, or if there is no data for that time."""
    unmeasured: int
    """Incidents whose cost is not known, or only in part. With any, the loss is a lower bound."""


class KindLoss(Loss):
    kind: str
    before: Loss | None
    """In the period before, if the store covers it."""


class JobLoss(Loss):
    job: str
    name: str | None
    user: str | None


class WeekLoss(Loss):
    week: str
    """Its Monday, in UTC."""
    partial: bool
    """Part of it lies outside the period."""
    covered: float
    """The share of the rest which the store has data for."""


class _Charge(NamedTuple):
    incident: str
    hours: float | None


class Ledger:
    """An incident's loss is spread evenly over the time that it showed."""

    def __init__(self, incidents: Sequence[Incident], jobs_are_timed: bool) -> None:
        """Where jobs are timed, an incident that names none has cost nothing. Elsewhere its cost is not known."""
        self._incidents, self._jobs_are_timed = [(one, Stretches(one)) for one in incidents], jobs_are_timed

    def of(self, incidents: Iterable[Incident]) -> "Ledger":
        return Ledger(list(incidents), self._jobs_are_timed)

    def total(self, span: Span, covered: float = 1) -> Loss:
        """`covered` is the share of that time which the store has data for."""
        found = _sum(charge for _, _, charge in self._charges(span))
        return Loss(**found) if covered or found["incidents"] else Loss(**found | {"gpu_hours_lost": None})

    def by_kind(self, span: Span, before: Span | None) -> list[KindLoss]:
        """With the kinds that only the period before had."""
        now, then = defaultdict[str, list[_Charge]](list), defaultdict[str, list[_Charge]](list)
        for charges, when in ((now, span), (then, before)):
            for incident, _, charge in self._charges(when) if when else ():
                charges[incident.kind].append(charge)
        found = [
            KindLoss(kind=kind, before=Loss(**_sum(then[kind])) if before else None, **_sum(now[kind]))
            for kind in sorted({*now, *then})
        ]
        return sorted(found, key=_costliest_first)

    def by_job(self, span: Span, scheduled: pl.DataFrame) -> list[JobLoss]:
        """`scheduled` is the `jobs` table."""
        charges = defaultdict[str, list[_Charge]](list)
        for _, job, charge in self._charges(span):
            if job:
                charges[job].append(charge)
        rows = scheduled.filter(pl.col("job").is_in(list(charges))).select("job", "name", "user")
        known = {row["job"]: row for row in rows.iter_rows(named=True)}
        found = [
            JobLoss(**known.get(job, {"job": job, "name": None, "user": None}), **_sum(own))
            for job, own in sorted(charges.items())
        ]
        return sorted(found, key=_costliest_first)

    def by_week(self, span: Span, coverage: Coverage) -> list[WeekLoss]:
        found = []
        for monday_ns in range(span.start_ns - (span.start_ns - _A_MONDAY_NS) % _WEEK_NS, span.end_ns - 1, _WEEK_NS):
            days = Span(max(monday_ns, span.start_ns), min(monday_ns + _WEEK_NS, span.end_ns))
            week, covered = format_time(monday_ns)[:10], coverage.share(days)
            partial = days.end_ns - days.start_ns < _WEEK_NS
            found.append(WeekLoss(week=week, partial=partial, covered=covered, **dict(self.total(days, covered))))
        return found

    def _charges(self, span: Span) -> Iterable[tuple[Incident, str | None, _Charge]]:
        for incident, stretches in self._incidents:
            if (
                stretches.start_ns < span.end_ns
                and stretches.end_ns > span.start_ns
                and (share := stretches.share_in(span))
            ):
                for hit in incident.jobs:
                    yield incident, hit.job, _Charge(incident.id, hit.gpu_hours_lost and hit.gpu_hours_lost * share)
                if not incident.jobs:
                    harmless = self._jobs_are_timed and not incident.root.job
                    yield incident, incident.root.job, _Charge(incident.id, 0.0 if harmless else None)


def _sum(charges: Iterable[_Charge]) -> dict[str, Any]:
    charges = list(charges)
    known, unknown = (
        [one.hours for one in charges if one.hours is not None],
        {one.incident for one in charges if one.hours is None},
    )
    return {
        "incidents": len({one.incident for one in charges}),
        "gpu_hours_lost": sum(known) if any(known) or not unknown else None,
        "unmeasured": len(unknown),
    }


def _costliest_first(loss: Loss) -> tuple[float, int]:
    return -(loss.gpu_hours_lost or 0), -loss.incidents
