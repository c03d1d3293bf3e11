"""A review of one period of a store."""

import os
from collections.abc import Sequence

from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.analytics.review import wear
from fabricscope.analytics.review.coverage import COVERED, Coverage
from fabricscope.analytics.review.losses import JobLoss, KindLoss, Ledger, Loss, WeekLoss
from fabricscope.analytics.review.parts import ORDERS, Part, describe
from fabricscope.analytics.review.places import by_place
from fabricscope.analytics.review.stretches import Span, Stretches
from fabricscope.analytics.review.transceivers import transceivers_at
from fabricscope.analytics.sql.window import Window, choose, extent_with
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident, Record
from fabricscope.model.tables import COLLECTIVES, DEVICES, JOBS, LINKS
from fabricscope.model.text import plural

USUAL_LENGTH = "7d"


class Alerts(Record):
    """The incidents of severity warn or page."""

    raised: int
    pages: int
    acknowledged: int
    false_alarms: int
    false_share: float | None


class Review(Loss):
    start_ns: int
    end_ns: int
    covered: float
    """The share of that time which the store has data for."""
    before: Loss | None
    """The period of the same length before it, if the store covers that."""
    change: float | None
    """Of the GPU-hours lost since then: 0.25 is a quarter more."""
    by_kind: tuple[KindLoss, ...]
    by_job: tuple[JobLoss, ...]
    by_week: tuple[WeekLoss, ...]
    parts: tuple[Part, ...]
    alerts: Alerts
    notes: tuple[str, ...]


def review(
    store: str | os.PathLike[str] | Store,
    last: str | None = None,
    *,
    start: str | None = None,
    end: str | None = None,
    rank: str = "relapses",
) -> Review:
    """As `fabricscope review`. `last` counts back from `end` or the newest data; without a `start` it is 7d."""
    opened = store if isinstance(store, Store) else Store.open(store)
    incidents = Incidents(opened).list()
    window = choose(extent_with(opened, incidents), last or (None if start else USUAL_LENGTH), start, end)
    return review_of(opened, incidents, window, rank)


def review_of(store: Store, incidents: Sequence[HandledIncident], window: Window, rank: str) -> Review:
    """`incidents` are all that the store has."""
    if rank not in ORDERS:
        raise InputError(f"parts are ranked by {', '.join(ORDERS)}, not by {rank!r}")
    whole, timed = extent_with(store, incidents), Span(window.start_ns, window.end_ns + 1)
    # An incident without a time belongs to no period but the whole store.
    span = timed._replace(start_ns=0) if window.everything else timed
    earlier = Span(window.start_ns - window.length_ns, window.start_ns)
    coverage = Coverage(store, incidents, Span(earlier.start_ns, timed.end_ns))
    covered, is_covered = coverage.share(timed), coverage.share(earlier) >= COVERED
    real = [one for one in incidents if not one.false_alarm]
    jobs_are_timed = any(store.time_range(table.name) for table in (COLLECTIVES, TAILS))
    ledger, current = Ledger(real, jobs_are_timed), [one for one in incidents if Stretches(one).share_in(span)]
    loss, before = ledger.total(span, covered), ledger.total(earlier) if is_covered else None
    change = None
    if before and covered >= COVERED and before.gpu_hours_lost and loss.gpu_hours_lost is not None:
        change = loss.gpu_hours_lost / before.gpu_hours_lost - 1
    return Review(
        **dict(loss),
        start_ns=window.start_ns,
        end_ns=window.end_ns,
        covered=covered,
        before=before,
        change=change,
        by_kind=tuple(ledger.by_kind(span, earlier if is_covered else None)),
        by_job=tuple(ledger.by_job(span, store.read(JOBS.name))),
        by_week=tuple(ledger.by_week(timed, coverage)) if window.end_ns else (),
        parts=tuple(sorted(_parts(Period(store, window, rolled_up=True), real, span, ledger), key=ORDERS[rank])),
        alerts=_alerts(current),
        notes=tuple(_notes(loss, incidents, current, whole, covered)),
    )


def _parts(period: Period, incidents: Sequence[Incident], span: Span, ledger: Ledger) -> list[Part]:
    store = period.store
    places = by_place(incidents, store.read(LINKS.name), store.read(DEVICES.name))
    places = {place: own for place, own in places.items() if any(Stretches(one).share_in(span) for one in own)}
    ends = {end for place in places for end in place.ends}
    counts, transceivers = wear.counts(period, ends), transceivers_at(period, ends)
    return [describe(place, own, span, period.window, ledger, counts, transceivers) for place, own in places.items()]


def _alerts(incidents: Sequence[HandledIncident]) -> Alerts:
    raised = [one for one in incidents if one.severity != "info"]
    false_alarms = sum(one.false_alarm for one in raised)
    return Alerts(
        raised=len(raised),
        pages=sum(one.severity == "page" for one in raised),
        acknowledged=sum(any(note.action != "note" for note in one.notes) for one in raised),
        false_alarms=false_alarms,
        false_share=false_alarms / len(raised) if raised else None,
    )


def _notes(
    loss: Loss, incidents: Sequence[Incident], current: Sequence[HandledIncident], whole: Window, covered: float
) -> list[str]:
    wrong, untimed = sum(one.false_alarm for one in current), sum(one.start_ns == 0 for one in incidents)
    untimed -= sum(one.start_ns == 0 for one in current)
    said = {
        "The store has no data yet, so nothing is known of any loss.": not (whole.end_ns or incidents),
        f"The store covers {covered:.0%} of this period, so losses may be missing.": whole.end_ns and covered < COVERED,
        f"The cost of {plural(loss.unmeasured, 'incident')} was not fully measured.": loss.unmeasured,
        f"Left out of the losses and parts: {plural(wrong, 'false alarm')}.": wrong,
        f"Left out, as the input gave no time: {plural(untimed, 'incident')}.": untimed,
    }
    return [text for text, applies in said.items() if applies]
