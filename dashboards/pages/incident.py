"""One incident: its root, how it spread, the evidence, and what to do."""

import re
from functools import partial

import streamlit as st

from fabricscope.analytics.alerts.silences import Scope, Silences
from fabricscope.analytics.incidents.desk import STATES, Incidents
from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.views import incidents
from fabricscope.analytics.views.fabric_map import peers_of
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import charts, maps, markup
from fabricscope.dashboards.parts import incident_parts
from fabricscope.dashboards.parts.handover import ask_name, attempt, handover, name_given, show_problem
from fabricscope.dashboards.report import incident_report
from fabricscope.dashboards.spelling import moment, span
from fabricscope.dashboards.visit import Visit, chart, fixed_range, once, pick, range_in_url, select, split, time_figure
from fabricscope.model.incident import Incident
from fabricscope.model.text import capitalised, place_name, plural
from fabricscope.model.units import HOUR, parse_duration

_PANEL_HEIGHT = 125
_STATES = {"": "All incidents"} | {state: capitalised(state.replace("_", " ")) for state in STATES}


def show(visit: Visit) -> None:
    incident = _chosen(visit)
    if incident is None:
        return
    store = visit.site.store
    # A fixed range was asked for, perhaps by dragging. Any other would leave the incident a sliver.
    period = (
        visit.period
        if "to" in range_in_url()
        else Period(store, incidents.around(store, incident, visit.whole), rolled_up=True)
    )
    st.html(incident_parts.banner(incident))
    _actions(visit, incident, period.window)
    st.html(incident_parts.facts(incident, visit.whole.end_ns))
    desk = Incidents(store)
    handover(desk, desk.handled([incident])[0])
    left, right = split("incident", 1, 1)
    with left:
        if tree := incidents.pause_tree(period, incident):
            st.html(incident_parts.tree_heading(tree))
            chart("tree", maps.pause_tree(tree))
        elif incident.victims:
            st.html(markup.empty("The pause tree cannot be drawn.", "The store has no topology for these devices."))
        st.html(incident_parts.evidence(incident, visit.whole.end_ns))
    with right:
        st.html(markup.heading("Timeline", f"worst queue of each group, {span(period.window)}"))
        if panels := incident_parts.panels(incidents.timeline(period, incident)):
            height = max(_PANEL_HEIGHT, 340 // len(panels))
            time_figure("timeline", charts.over_time(panels, period.window, [incident], height), period.window)
        else:
            st.html(markup.empty("No samples in this range."))
    if incident.victims:
        with st.expander(f"Victims: {plural(len(incident.victims), 'port')}", key="victims"):
            st.html(incident_parts.victims(incident))
    if incident.sql:
        with st.expander("SQL that reproduces the evidence"):
            st.code(incident.sql, "sql", wrap_lines=True)
            visit.link("sql", "Open in the SQL editor", q=incident.sql)


def _chosen(visit: Visit) -> Incident | None:
    listed = {one.id: one for one in visit.incidents}
    if (wanted := st.query_params.get("id")) and wanted not in listed:
        listed |= {one.id: one for one in visit.site.store.incidents() if one.id == wanted}
        if wanted not in listed:
            st.html(markup.empty(f"This store has no incident {wanted}."))
            st.button("Show the others", on_click=partial(select, id=None))
            return None
    if not listed:
        st.html(markup.empty("No incident in this range.", "Widen the range to look further back."))
        return None
    with st.container(horizontal=True):
        box = st.container()
        state = pick("Only those that are", "state", _STATES, clears=["id"], label_visibility="collapsed", width=220)
    wanted_ids = {one.id for one in Incidents(visit.site.store).list(state=state)} | {wanted} if state else listed
    # One stays listed once it has been chosen, even if acknowledging it takes it out of the filter.
    if not (labels := {key: incident_parts.label(one) for key, one in listed.items() if key in wanted_ids}):
        st.html(markup.empty("No such incident in this range."))
        return None
    with box:
        chosen = pick("Incident", "id", labels, pin=True, label_visibility="collapsed")
    return listed[chosen]


def _actions(visit: Visit, incident: Incident, window: Window) -> None:
    root, store = incident.root, visit.site.store
    when = {} if incident.state == "open" and visit.current else fixed_range(window)
    with st.container(horizontal=True, vertical_alignment="center"):
        if root.device and incident.layer not in ("compute", "application"):
            visit.link(
                "fabric", "Root's queue" if root.port else "Root device", device=root.device, port=root.port, **when
            )
        if job := root.job or next((one.job for one in incident.jobs), None):
            ranks = {"view": "ranks", "measure": "all"} if root.ranks else {}
            visit.link("jobs", "Job timings", job=job, **ranks, **when)
        cabled = peers_of(visit.period.topology, root.device or "")
        if incident.layer == "fabric" and (root.port in cabled if root.port else cabled):
            visit.link("capacity", "Load without it", fail=place_name(root.device, root.port))
        st.space("stretch")
        _silence(Silences(store), incident)
        show_problem()
        name = re.sub(r"[^\w-]", "_", incident.id)
        report = partial(incident_report, store, incident)
        st.download_button(
            "Export report", report, f"incident-{name}.html", "text/html", on_click="ignore", icon=":material/download:"
        )


def _silence(silences: Silences, incident: Incident) -> None:
    if covering := silences.covering(incident):
        words = (
            f"{covering.scope}, until {moment(covering.end_ns, HOUR)}: {covering.reason}"
            + f" ({covering.author})" * bool(covering.author)
        )
        st.html(
            markup.tag("span", markup.badge("silenced"), markup.tag("span", words, style="detail")), width="content"
        )
        st.button("End silence", on_click=attempt, args=(partial(silences.expire, covering.id),))
        return
    scopes = {"This incident": Scope(incident=incident.id)}
    if incident.root.device and "*" not in incident.root.device:
        scopes["Its root device, and the ports that face it"] = Scope(device=incident.root.device)

    def add() -> None:
        scope, length, reason = (st.session_state[f"silence-{key}"] for key in ("scope", "length", "reason"))
        attempt(lambda: silences.add(scopes[scope], parse_duration(length), reason, author=name_given("silence")))

    with st.popover("Silence", icon=":material/notifications_off:"), st.form("silence", border=False):
        st.radio("Send no alerts for", list(scopes), key="silence-scope")
        st.text_input("For how long, such as 45m, 1h or 2d", "2h", key="silence-length")
        st.text_input("Reason", key="silence-reason")
        ask_name("silence")
        key, clicked = once("silence", add)
        st.form_submit_button("Silence alerts", key=key, on_click=clicked, type="primary")
