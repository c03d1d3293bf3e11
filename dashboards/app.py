"""The frame around every page: navigation, the time range, the warning about stale data, and the refresh."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import streamlit as st

from fabricscope.analytics.review.summary import USUAL_LENGTH
from fabricscope.analytics.sql.window import Window, choose, extent, extent_with
from fabricscope.analytics.views.freshness import Freshness, freshness
from fabricscope.analytics.views.health import Verdict
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import markup
from fabricscope.dashboards.pages import capacity, fabric, incident, inject, jobs, overview, pipeline, review, sql
from fabricscope.dashboards.spelling import moment, span
from fabricscope.dashboards.visit import Site, Visit, range_in_url, set_range
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.units import format_duration, parse_duration

_FRAME_STYLE = (files("fabricscope.dashboards") / "frame.css").read_text(encoding="utf-8")
_HISTORY = (files("fabricscope.dashboards") / "history.js").read_text(encoding="utf-8")
_LOGO = (files("fabricscope.dashboards") / "logo.svg").read_text(encoding="utf-8")
LIVE_RANGE, DEMO_RANGE = "15m", "2m"
_PRESETS = ("1m", "5m", "15m", "1h", "6h", "1d", "7d", "30d")
_ROLLED_UP = "Drawn from roll-ups of {} each: the highest load, pause, marking and buffer, and the mean of other rates."
_IDLE_REFRESH_S = 15
# A page that costs more CPU than this follows the data only every so many times its cost.
_CHEAP_S, _REST_RATIO, _LONGEST_HOLD_S = 1.0, 4, 20


@dataclass(frozen=True)
class PageSpec:
    title: str
    show: Callable[[Visit], None]
    refresh_s: int | None
    """While data is streaming in."""
    usual_range: str | None = None
    """Where the URL gives none. By default, the last minutes of a stream and the whole of a recording."""


PAGES = {
    "overview": PageSpec("Overview", overview.show, 2),
    "incident": PageSpec("Incident", incident.show, 5),
    "fabric": PageSpec("Fabric", fabric.show, 5),
    "jobs": PageSpec("Jobs", jobs.show, 5),
    "review": PageSpec("Review", review.show, None, USUAL_LENGTH),
    "capacity": PageSpec("Capacity", capacity.show, None),
    "sql": PageSpec("SQL", sql.show, None),
    "pipeline": PageSpec("Pipeline", pipeline.show, 5),
    "inject": PageSpec("Inject a fault", inject.show, 2),
}


def show(site: Site, home: str = "overview") -> None:
    st.set_page_config(layout="wide", page_icon=_LOGO)
    st.html(f"<style>{markup.STYLE}{_FRAME_STYLE}</style>")
    with st.container(key="script"):
        st.html(f"<script>{_HISTORY}</script>", unsafe_allow_javascript=True)
    st.logo(_LOGO)
    pages: dict[str, Any] = {}
    for name, spec in PAGES.items():
        if name != "inject" or site.control:
            run = partial(_open, site, pages, name)
            pages[name] = st.Page(run, title=spec.title, url_path=name, default=name == home)
    page = st.navigation(list(pages.values()), position="top")
    st.set_page_config(page_title=f"{page.title} · fabricscope")
    page.run()


def _open(site: Site, pages: dict[str, Any], name: str) -> None:
    # The navigation bar drops the URL's query, but the range should carry over. Links and Back bring their own.
    if st.session_state.get("page", name) != name and not st.query_params:
        set_range(st.session_state.get("range", {}))
    st.session_state["page"] = name
    refresh_s = PAGES[name].refresh_s
    if refresh_s and not site.control and extent(site.store).end_ns and not site.store.statuses():
        refresh_s = _IDLE_REFRESH_S
    st.fragment(_render, run_every=refresh_s)(site, pages, name)


def _render(site: Site, pages: dict[str, Any], name: str) -> None:
    began = time.monotonic()
    # On a large fabric the same range is asked for again for a while, and answered from memory.
    held, held_until = st.session_state.get("held", (None, 0))
    try:
        fresh, whole = freshness(site.store, time.time_ns()), held if began < held_until else extent(site.store)
        if name == "review":  # incidents outlive their samples
            whole = extent_with(site.store, site.store.incidents())
        window, follows = _header(PAGES[name], fresh, whole, DEMO_RANGE if site.control else LIVE_RANGE)
        # The Pipeline page is about the samples themselves.
        period = Period(site.store, window, rolled_up=name != "pipeline")
        with st.container():
            if fresh.why and not (name in ("overview", "inject") and follows):
                st.html(markup.banner(Verdict("warning", "This data is not live.", f"{fresh.why}.")))
            if name in ("overview", "fabric") and period.rollup_ns:
                st.html(markup.tag("div", _ROLLED_UP.format(format_duration(period.rollup_ns)), style="detail"))
        used = time.process_time()
        PAGES[name].show(Visit(site, pages, fresh, whole, period, follows and fresh.streaming))
    except FabricscopeError as error:
        st.html(markup.empty("This page cannot be shown.", str(error)))
        return
    if began >= held_until and (cost := time.process_time() - used) > _CHEAP_S and whole.end_ns:
        st.session_state["held"] = (whole, began + min(_REST_RATIO * cost, _LONGEST_HOLD_S))


def _header(page: PageSpec, fresh: Freshness, whole: Window, live_range: str) -> tuple[Window, bool]:
    """The range in the URL, and whether it ends at the newest sample."""
    asked = st.session_state["range"] = range_in_url()
    given = asked or {"last": page.usual_range or (live_range if fresh.streaming else "all")}
    last, problem = given.get("last"), ""
    try:
        window = choose(whole, None if last == "all" else last, given.get("from"), given.get("to"))
    except InputError as error:
        window, problem, given, last = whole, str(error), {}, "all"
    follows = "to" not in given
    label = (
        "Whole store"
        if last == "all"
        else f"Last {format_duration(parse_duration(last))}"
        if last and follows
        else "Fixed range"
    )
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(markup.tag("div", markup.tag("h2", page.title), _describe(fresh, window, follows), style="top"))
        if not follows:
            st.button(
                "Back to live" if fresh.streaming else "Show all", on_click=set_range, args=({},), type="tertiary"
            )
        with st.popover(label, icon=":material/schedule:", key="range-menu", on_change="rerun"):
            _range_menu(window)
    with st.container():
        if problem:
            st.html(markup.empty("That time range cannot be used, so the whole store is shown.", problem))
    return window, follows


def _describe(fresh: Freshness, window: Window, follows: bool) -> markup.Html:
    mode = "history" if fresh.mode == "live" and not follows else fresh.mode
    tone = {"live": "healthy", "stale": "warning", "stopped": "warning"}.get(mode, "unknown")
    return markup.tag(
        "span", markup.badge(mode, tone), markup.tag("span", span(window) if window.end_ns else "", style="detail")
    )


def _range_menu(window: Window) -> None:
    def choose_range(chosen: dict[str, str]) -> None:
        set_range(chosen)
        st.session_state["range-menu"] = False

    def apply() -> None:
        choose_range({key: text for key in ("from", "to") if (text := st.session_state[f"range-{key}"].strip())})

    with st.container(horizontal=True, gap="xsmall"):
        for preset in (*_PRESETS, "all"):
            st.button(preset, on_click=choose_range, args=({"last": preset},))
    with st.form("range-form", border=False):
        st.text_input("From", key="range-from", placeholder=moment(window.start_ns, window.length_ns))
        st.text_input("To", key="range-to", placeholder="the newest sample")
        st.form_submit_button("Show this range", on_click=apply)
    st.caption("Times are UTC unless they carry an offset. You can also drag across a chart.")
