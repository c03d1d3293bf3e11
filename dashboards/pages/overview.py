"""Is it the network, where, and what do I do?"""

from concurrent.futures import ThreadPoolExecutor

import streamlit as st

from fabricscope.analytics.alerts.silences import Silences
from fabricscope.analytics.views import health, jobs, signals
from fabricscope.analytics.views.incidents import pause_tree
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.planning import headroom_reading
from fabricscope.dashboards import maps, markup
from fabricscope.dashboards.charts import Panel
from fabricscope.dashboards.markup import tag
from fabricscope.dashboards.parts.incident_parts import banner_of, card
from fabricscope.dashboards.visit import Visit, chart, split
from fabricscope.model.incident import Incident
from fabricscope.model.text import plural

_CARDS = 4
_CHART_HEIGHT = 155


def show(visit: Visit) -> None:
    period = visit.period
    rules = [health.tail_rule(period, visit.current, visit.incidents), health.loss_rule(period)]
    verdict = health.verdict(period, visit.fresh, visit.current, visit.incidents, rules)
    st.html(banner_of(verdict))
    if visit.fresh.mode == "empty":
        st.html(_how_to_start())
        return
    tiles = st.container()
    # The N+1 search of a past range takes a moment, so it runs beside the charts' queries.
    with ThreadPoolExecutor(1) as beside:
        headroom = beside.submit(headroom_reading, Period(period.store, period.window), visit.fresh, visit.current)
        left, right = split("overview", 1, 1.6)
        with left:
            _incidents(visit, verdict.incident)
        with right:
            _charts(visit)
    rules += [health.oversubscription_rule(period), headroom.result()]
    if visit.current and visit.fresh.mode != "live":
        rules = [health.out_of_date(rule) for rule in rules]
    tiles.html(markup.tiles([*rules, health.age_reading(visit.fresh)]))


def _how_to_start() -> markup.Html:
    return markup.empty(
        "This store is empty. The page will fill by itself.",
        *("Stream into it with ", tag("code", "fabricscope run --kafka ADDR --store DIR")),
        *(", load files with ", tag("code", "fabricscope analyze PATH --store DIR")),
        *(", or see a simulated fabric with ", tag("code", "fabricscope demo"), "."),
    )


def _incidents(visit: Visit, worst: Incident | None) -> None:
    active = [one for one in visit.incidents if one.state == "open"]
    resolved = [one for one in visit.incidents if one.state != "open"]
    if visit.current:
        resolved.sort(key=lambda one: -(one.end_ns or 0))
    if active or visit.current or not resolved:
        st.html(markup.heading("Open incidents", "most harmful first" if len(active) > 1 else ""))
        _cards(visit, active, _CARDS, worst)
    if resolved:
        st.html(markup.heading("Recently resolved" if visit.current else "Resolved incidents"))
        _cards(visit, resolved, max(1, _CARDS - len(active)), worst)
    advisories = [text for service in visit.fresh.current if service.running for text in service.advisories.values()]
    if visit.current and advisories:
        st.html(markup.join([markup.heading("For the morning"), markup.notes(dict.fromkeys(advisories))]))


def _cards(visit: Visit, incidents: list[Incident], most: int, worst: Incident | None) -> None:
    if not incidents:
        st.html(markup.empty("None."))
    silences = Silences(visit.site.store)
    for incident in incidents[:most]:
        with st.container(border=True, gap="xxsmall"):
            st.html(card(incident, visit.window.end_ns, silenced=silences.covering(incident) is not None))
            if incident == worst and (tree := pause_tree(visit.period, incident)):
                chart("where", maps.pause_tree(tree, compact=True))
            visit.link("incident", "Root, victims and evidence", id=incident.id)
    if len(incidents) > most:
        visit.link("incident", plural(len(incidents) - most, "more incident"), id=incidents[most].id)


def _charts(visit: Visit) -> None:
    series = signals.over_time(visit.period, signals.best(visit.period, "pause", "ecn", "buffer"))
    panels = [(Panel(signal.label, signal.unit, rows), "worst queue") for signal, rows in series.items()]
    ratios = jobs.worst_ratios(jobs.tails_over_time(visit.period))
    panels.insert(1, (Panel("Tail ratio", "x", ratios, absent="Too few job timings"), "P99/P50 of collectives"))
    if all(rows.is_empty() for rows in series.values()):
        steps = jobs.step_times(visit.period, jobs.names(visit.period))
        panels = [(Panel("Step time", "ns", steps), "longest step"), panels[1]]
        st.html(markup.empty("No pause, ECN or buffer counters in this range."))
    grid = st.grid(2, min_column_width=300, gap="small")
    for number, (panel, note) in enumerate(panels):
        with grid.container(gap="xxsmall"):
            st.html(markup.heading(panel.title, note))
            if panel.rows.is_empty():
                st.html(tag("div", panel.absent, style="empty blank"))
            else:
                visit.time_chart(f"overview-{number}", [panel], visit.incidents, _CHART_HEIGHT, titled=False)
