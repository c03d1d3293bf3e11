"""The Jobs page's view of one collective in two periods, which never overlap."""

import streamlit as st

from fabricscope.analytics.sql.window import Window, instant
from fabricscope.analytics.views import incidents, jobs
from fabricscope.analytics.views.jobs import Collective
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import markup
from fabricscope.dashboards.parts import job_charts
from fabricscope.dashboards.spelling import moment, span, spell
from fabricscope.dashboards.visit import Visit, chart, pick, split, typed
from fabricscope.model.errors import InputError
from fabricscope.model.units import HOUR, format_duration, parse_duration

MEASURES = {
    "p50_ns": "P50",
    "p99_ns": "P99",
    "max_ns": "Longest",
    "transfer_p50_ns": "Transfer P50",
    "transfer_p99_ns": "Transfer P99",
}


def _two_windows(visit: Visit, job: str, usual_ns: float) -> tuple[Window, Window]:
    window = visit.window
    with st.container(horizontal=True, vertical_alignment="bottom"):
        ways = {"split": "Before and after a moment", "earlier": "With an earlier period"}
        if pick("Compare", "compare", ways, width=260) == "earlier":
            hours = max(1, -(-window.length_ns // HOUR))
            return _shifted(window, parse_duration(typed("How much earlier", "shift", f"{hours}h", width=220)))
        # The first collective that a fault slows began before it, and belongs to the later period.
        lead_ns = visit.period.sample_ns + int(2 * usual_ns)
        before = (one.start_ns - lead_ns for one in incidents.of_job(visit.incidents, job))
        onsets = [ns for ns in before if window.start_ns + window.length_ns // 20 < ns < window.end_ns]
        usual = moment(onsets[0] if onsets else window.start_ns + window.length_ns // 2, window.length_ns)
        return _cut(window, instant(typed("The moment", "split", usual, width=260)))


def _shifted(window: Window, shift_ns: int) -> tuple[Window, Window]:
    if shift_ns < window.length_ns:
        raise InputError(
            f"They would overlap: the range lasts {format_duration(window.length_ns)}. "
            "Go back at least that far, or choose a shorter range."
        )
    earlier = Window(window.start_ns - shift_ns, min(window.end_ns - shift_ns, window.start_ns - 1))
    return earlier, Window(window.start_ns, window.end_ns)


def _cut(window: Window, at_ns: int) -> tuple[Window, Window]:
    if not window.start_ns < at_ns <= window.end_ns:
        raise InputError(f"The moment must lie inside the range, {span(window)}.")
    return Window(window.start_ns, at_ns - 1), Window(at_ns, window.end_ns)


def show(visit: Visit, collective: Collective, usual_ns: float) -> None:
    try:
        windows = _two_windows(visit, collective.job, usual_ns)
    except InputError as error:
        st.html(markup.empty("Those periods cannot be compared.", str(error)))
        return
    periods = [Period(visit.site.store, window) for window in windows]
    before, after = jobs.compare(periods, collective)
    if not (before and after):
        st.html(
            markup.empty(
                "This collective did not run in both periods.", f"There is nothing from {span(windows[bool(before)])}."
            )
        )
        return
    rows = [("Durations", f"{before['n']:,}", f"{after['n']:,}", "")]
    for key, name in (*MEASURES.items(), ("ratio", "P99/P50")):
        old, new, unit = before[key], after[key], "x" if key == "ratio" else "ns"
        rows.append((name, spell(old, unit), spell(new, unit), _change(old, new)))
    left, right = split("compare", 1, 1)
    left.html(markup.table(["", "Earlier", "Later", "Change"], rows, (1, 2, 3)))
    left.html(markup.notes([f"Earlier: {span(windows[0])}", f"Later: {span(windows[1])}"]))
    with right:
        st.html(markup.heading("Distribution", "share of the durations"))
        chart(
            "compared",
            job_charts.distribution(
                dict(zip(("Earlier", "Later"), jobs.distributions(periods, collective), strict=True)), {}
            ),
        )


def _change(old: float | None, new: float | None) -> str:
    if not old or new is None:
        return ""
    return spell(new / old, "x") if new >= 2 * old else f"{round(100 * (new / old - 1)):+d}%"
