"""Which failure hurts most, can I take this out, and is the design sound?"""

import time
from typing import TYPE_CHECKING

import polars as pl
import streamlit as st

from fabricscope.analytics.views import planning
from fabricscope.analytics.views.health import Verdict
from fabricscope.analytics.views.planning import Plan
from fabricscope.dashboards import markup
from fabricscope.dashboards.charts import BLUE, GREY, VERMILLION, Figure, axis, figure, markers, text, upright_line
from fabricscope.dashboards.spelling import span, spell
from fabricscope.dashboards.visit import Visit, chart, range_in_url, split, switch
from fabricscope.model.errors import InputError
from fabricscope.model.text import capitalised, plural

if TYPE_CHECKING:
    from fabricscope.analytics.capacity.load import Load

_RANKED, _BARS, _MOST_FINDINGS = 12, 12, 200
_KEPT_S = 60


def show(visit: Visit) -> None:
    if not visit.period.topology.n_ports:
        st.html(
            markup.empty(
                "The store has no topology.", "Load links with --topology to rank failures and audit the design."
            )
        )
    elif switch("View", "view", {"failures": "Failures", "audit": "Audit"}) == "audit":
        _audit(visit)
    else:
        _failures(_plan(visit))


def _plan(visit: Visit) -> Plan:
    """Kept for a minute, so that trying one failure after another compares them on the same demand."""
    asked, made, plan = st.session_state.get("plan", (None, 0, None))
    if asked != range_in_url() or time.monotonic() - made > _KEPT_S:
        with st.spinner("Working out every single failure"):
            plan = planning.plan(visit.period)
        st.session_state["plan"] = (range_in_url(), time.monotonic(), plan)
    return plan


def _failures(plan: Plan) -> None:
    ranking = plan.ranking
    headline, _, detail = ranking.verdict.partition(": ")
    detail = f"{capitalised(detail).replace('`', '')} Demand is that of {span(plan.measured)}."
    if ranking.stopping:
        detail += f" At any load, {plural(ranking.stopping, 'single failure')} would stop a job."
    st.html(markup.banner(Verdict(planning.headroom_of(ranking).status, headline.rstrip(".") + ".", detail)))
    left, right = split("capacity", 1, 1)
    with left:
        rows = [
            (
                _failure(row["failure"], row["alike"]),
                _effect(row["slowdown"], row["jobs_stopped"]),
                spell(row["unreachable_gbps"], "Gb/s"),
                _load(row["utilization"]),
            )
            for row in ranking.most_harmful(_RANKED).iter_rows(named=True)
        ]
        st.html(markup.heading("Single failures", f"the most harmful of {ranking.n_failures:,}"))
        if rows:
            st.html(markup.table(["Failure", "Jobs", "No path for", "Busiest link"], rows, (2, 3)))
        else:
            st.html(markup.empty("No single failure stops a job or adds to the busiest link.", ""))
        st.html(markup.tag("div", markup.notes([*plan.study.notes, *ranking.notes]), style="detail"))
    with right:
        _what_if(plan)


def _failure(name: str, alike: int) -> markup.Html:
    return markup.join([name, markup.tag("span", f" and {alike - 1:,} alike" * (alike > 1), style="detail")])


def _load(utilization: float) -> markup.Html:
    shown = spell(utilization, "fraction")
    return markup.status("warning", shown) if round(utilization, 2) > 1 else markup.join([shown])


def _effect(slowdown: float | None, stopped: int | None) -> markup.Html:
    if slowdown is None:
        return markup.status("warning", f"stops {plural(stopped, 'job')}" if stopped else "stops")
    return markup.join([f"{spell(slowdown, 'x')} step time" if slowdown > 1 else "no slower"])


def _what_if(plan: Plan) -> None:
    def changed() -> None:
        st.query_params["fail"] = st.session_state["fail"]

    st.html(markup.heading("What if these fail too?"))
    failed = st.session_state["fail"] = list(dict.fromkeys(st.query_params.get_all("fail")))
    hint = "Choose switches, links or planes, or type device:port"
    options = list(dict.fromkeys([*planning.candidates(plan), *failed]))
    st.multiselect(
        "Failures",
        options,
        key="fail",
        on_change=changed,
        accept_new_options=True,
        placeholder=hint,
        label_visibility="collapsed",
        select_all=False,
    )
    try:
        load = planning.after(plan, failed)
    except InputError as error:
        st.html(markup.empty("That failure cannot be worked out.", str(error)))
        return
    st.html(markup.tiles([planning.jobs_reading(load), planning.load_reading(load, plan.study.bounds_after(load))]))
    chart("loads", _bars(load.links_by_harm.head(_BARS), load))


def _bars(links: pl.DataFrame, load: "Load") -> Figure:
    names = [
        text(f"{device}:{port} to {peer}")
        for device, port, peer in links.select("device", "port", "peer_device").rows()
    ]
    after = (100 * links["utilization"]).to_list()
    across = {"y": names, "hovertemplate": "%{x:.1f}%"}
    bars = {"type": "bar", "orientation": "h", "name": "After" if load.earlier else "Now", "x": after}
    traces: list[Figure] = [
        across | bars | {"marker": {"color": [VERMILLION if round(value) > 100 else BLUE for value in after]}}
    ]
    if load.earlier:
        tick = {"symbol": "diamond", "size": 9, "color": GREY, "line": {"width": 1, "color": "white"}}
        traces.append(markers((100 * links["before"]).to_list(), names, tick, name="Before") | across)
    return figure(
        traces,
        24 * len(names) + 70,
        xaxis=axis(ticksuffix="%", range=[0, 1.05 * max([100, *after])], showgrid=True),
        yaxis=axis(type="category", autorange="reversed", showgrid=False),
        shapes=[upright_line(100, "dash")],
        showlegend=True,
    )


def _audit(visit: Visit) -> None:
    from fabricscope.analytics.audit import audit_store

    with st.spinner("Checking the design"):
        report = audit_store(visit.site.store)
    st.html(markup.heading(plural(len(report.findings), "finding"), "about the cabling and settings as they are now"))
    rows = [
        (markup.status(one.severity, one.rule.replace("_", " ")), one.place, one.expected, one.found, one.advice)
        for one in report.findings[:_MOST_FINDINGS]
    ]
    if rows:
        st.html(markup.table(["Rule", "Place", "Expected", "Found", "Advice"], rows))
    if len(report.findings) > len(rows):
        st.caption(f"These are the first {len(rows)}. `fabricscope audit` lists them all.")
    tones = {"passed": "healthy", "findings": "degraded"}
    rules = [
        (
            one.rule.replace("_", " "),
            markup.status(
                tones.get(one.outcome, "unknown"),
                plural(one.findings, "finding") if one.findings else one.outcome.replace("_", " "),
            ),
            one.detail or "",
        )
        for one in report.rules
    ]
    st.html(
        markup.join(
            [markup.heading("Rules"), markup.table(["Rule", "Outcome", "Detail"], rules), markup.notes(report.notes)]
        )
    )
