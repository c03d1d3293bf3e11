"""A review in plain words and rows, for the terminal, the page and the report."""

import re

from fabricscope.analytics.review.coverage import COVERED
from fabricscope.analytics.review.losses import Loss
from fabricscope.analytics.review.parts import Part
from fabricscope.analytics.review.summary import Review
from fabricscope.analytics.sql.window import Window
from fabricscope.dashboards.spelling import span, spell
from fabricscope.model.incident import kind_name
from fabricscope.model.text import capitalised, plural
from fabricscope.model.units import format_duration, format_time

Rows = tuple[str, tuple[str, ...], list[tuple[str, ...]]]
"""A title, a header and its rows."""

_TYPES = {"nic": "NIC", "gpu": "GPU", "host": "server"}
_TRENDS = {"rising": "getting worse", "steady": "steady", "falling": "getting better"}


def hours(loss: Loss | Part) -> str:
    if loss.gpu_hours_lost is None:
        return "not measured"
    return "at least " * bool(loss.unmeasured) + spell(loss.gpu_hours_lost, "count")


def headline(review: Review) -> str:
    incidents = plural(review.incidents, "incident")
    if not review.incidents:
        return f"No {'incident' if review.covered else 'data'} in this period." if review.end_ns else "No data yet."
    if review.gpu_hours_lost is None:
        return f"{incidents}, at a cost that was not measured."
    return f"{capitalised(hours(review))} GPU-hours were lost to {incidents}."


def period(review: Review) -> str:
    window = Window(review.start_ns, review.end_ns)
    return f"{span(window)}, {format_duration(window.length_ns)}." if review.end_ns else "The data has no times."


def change(review: Review) -> str:
    if review.change is None:
        return "no comparison"
    if review.change >= 1:
        return f"{spell(review.change + 1, 'count')} times the loss"
    return (
        f"{abs(review.change):,.0%} {'more' if review.change > 0 else 'less'}"
        if abs(review.change) >= 0.005
        else "no change"
    )


def comparison(review: Review) -> str:
    if (before := review.before) is None:
        return "The store does not cover the period before."
    cost = "cost not measured" if before.gpu_hours_lost is None else f"{hours(before)} GPU-hours"
    partly = review.change is not None and (review.unmeasured or before.unmeasured)
    return (
        f"The period before: {plural(before.incidents, 'incident')}, {cost}."
        + " Only measured losses are compared." * bool(partly)
    )


def alerts(review: Review) -> str:
    of = review.alerts
    if of.false_share is None:
        return "Nothing called for an alert."
    return (
        f"Of {plural(of.raised, 'alert')}, {of.pages:,} paged, {of.acknowledged:,} were acknowledged or closed, "
        f"and {of.false_alarms:,} ({spell(of.false_share, 'fraction')}) turned out false."
    )


def tables(review: Review) -> list[Rows]:
    figures, compared = ("Incidents", "GPU-hours lost"), review.before is not None

    def row(name: str, loss: Loss, *more: str) -> tuple[str, ...]:
        return name, f"{loss.incidents:,}", hours(loss), *more

    kinds = [row(_cause(one.kind), one, *([hours(one.before)] if one.before else [])) for one in review.by_kind]
    jobs = [
        row(one.job + (f" ({', '.join(known)})" if (known := [n for n in (one.name, one.user) if n]) else ""), one)
        for one in review.by_job
    ]
    weeks = [row(one.week + " (part)" * (one.partial or 0 < one.covered < COVERED), one) for one in review.by_week]
    return [
        ("By cause", ("Cause", *figures, *["Period before"] * compared), kinds),
        ("By job", ("Job", *figures), jobs),
        ("By week", ("Week of", *figures), weeks),
    ]


def _cause(kind: str) -> str:
    return capitalised(kind_name(kind)).replace("Gpu", "GPU")


def marks(part: Part) -> list[str]:
    """What it is, and how it stands."""
    return [_TYPES.get(part.type, part.type), *["open"] * part.is_open, *([_TRENDS[part.trend]] if part.trend else [])]


def record(part: Part) -> str:
    cost = "cost not measured" if part.gpu_hours_lost is None else f"{hours(part)} GPU-hours lost"
    seen = f" Last seen {format_time(part.last_seen_ns)[:16]} UTC." * bool(part.last_seen_ns)
    return (
        f"{', '.join(map(_cause, part.kinds))}: {plural(part.relapses, 'relapse')}, "
        f"{plural(part.incidents, 'incident')}, {cost}.{seen}"
    )


def evidence(part: Part) -> list[str]:
    ends: dict[str, list[str]] = {}
    for one in part.counts:
        what = re.sub(r"s\b", "", one.what) if one.count == 1 else one.what
        ends.setdefault(f"{one.device}:{one.port}", []).append(
            f"{one.count:,} {what}" + f" ({one.trend})" * bool(one.trend)
        )
    counted = [f"{end} counted {', '.join(figures)}." for end, figures in ends.items()]
    return [*part.evidence, *counted, *(f"Transceiver {one}." for one in part.transceivers)]
