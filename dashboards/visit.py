"""One rendering of one page: the store, the range in the URL, and the widgets that every page uses.

The URL is the only record of what is selected. Widgets are set from it on each run and write to it when changed,
so a link reproduces the page and a refresh disturbs nothing.
"""

import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import streamlit as st

from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.sql.window import LATEST_NS, Window
from fabricscope.analytics.views import incidents
from fabricscope.analytics.views.freshness import Freshness
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import markup
from fabricscope.dashboards.charts import Figure, Panel, TimeAxis, over_time
from fabricscope.dashboards.demo_control import DemoControl
from fabricscope.dashboards.parts import incident_parts
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Incident
from fabricscope.model.text import plural

RANGE_KEYS = ("last", "from", "to")
_MOST_LISTED = 3
_PLOTLY = {"displayModeBar": False, "scrollZoom": False, "doubleClick": False}


@dataclass(frozen=True)
class Site:
    store: Store
    control: DemoControl | None = None


@dataclass(frozen=True)
class Visit:
    site: Site
    pages: Mapping[str, Any]
    fresh: Freshness
    whole: Window
    period: Period
    current: bool
    """The range ends at the newest data of a stream, and moves with it."""

    @property
    def window(self) -> Window:
        return self.period.window

    @cached_property
    def incidents(self) -> list[Incident]:
        """A range that follows a stream may be a few seconds behind it, but its incidents never are."""
        window = replace(self.window, end_ns=LATEST_NS) if self.current else self.window
        return incidents.in_window([*Incidents(self.site.store).list()], window)

    def link(self, page: str, label: str, **selection: str | None) -> None:
        """To another page, in the same range unless `selection` gives one."""
        given = {name: value for name, value in selection.items() if value is not None}
        kept = {} if given.keys() & RANGE_KEYS else range_in_url()
        icon = ":material/arrow_forward:"
        st.page_link(
            self.pages[page], label=markup.plain(label), icon=icon, icon_position="right", query_params=kept | given
        )

    def time_chart(
        self, key: str, panels: Sequence[Panel], shaded: Sequence[Incident], height: int, titled: bool = True
    ) -> None:
        time_figure(key, over_time(panels, self.window, shaded, height, titled), self.window)

    def list_incidents(self, found: Sequence[Incident]) -> None:
        """Those of the job or port that the page is about, each with a way to it."""
        for incident in found[:_MOST_LISTED]:
            with st.container(border=True, horizontal=True, vertical_alignment="center"):
                st.html(incident_parts.line(incident, self.window.end_ns))
                self.link("incident", "Root, victims and evidence", id=incident.id)
        if rest := found[_MOST_LISTED:]:
            self.link("incident", plural(len(rest), "more incident"), id=rest[0].id)


def range_in_url() -> dict[str, str]:
    return {key: st.query_params[key] for key in RANGE_KEYS if key in st.query_params}


def fixed_range(window: Window) -> dict[str, str]:
    return {"from": str(window.start_ns), "to": str(window.end_ns)}


def select(**values: str | None) -> None:
    """Changes the URL. None removes a value."""
    for name, value in values.items():
        if value is None:
            st.query_params.pop(name, None)
        else:
            st.query_params[name] = value


def set_range(chosen: Mapping[str, str]) -> None:
    select(**{key: chosen.get(key) for key in RANGE_KEYS})


def pick(
    label: str,
    name: str,
    options: Mapping[str, str],
    *,
    default: str | None = None,
    pin: bool = False,
    clears: Sequence[str] = (),
    any_value: bool = False,
    widget: Callable[..., Any] = st.selectbox,
    **settings: Any,
) -> str:
    """One of `options`, which map a value in the URL to its label. The option "" stands for none.

    `pin` writes the default to the URL too, for a default that new data could change. With `any_value`, a value in
    the URL stays chosen though it is no option, so that a link to something absent never shows something else.
    """
    chosen = st.query_params.get(name, "")
    if any_value and chosen and chosen not in options:
        options = {**options, chosen: chosen}
    chosen = chosen if chosen in options else default or next(iter(options))
    if pin and name not in st.query_params:
        select(**{name: chosen})
    key = f"pick-{name}"
    st.session_state[key] = chosen

    def changed() -> None:
        select(**dict.fromkeys(clears), **{name: st.session_state[key] or None})

    widget(label, list(options), format_func=options.get, key=key, on_change=changed, **settings)
    return chosen


def switch(label: str, name: str, options: Mapping[str, str]) -> str:
    """`pick` as a row of buttons. Their labels are Markdown, so they must be our own words."""
    return pick(label, name, options, widget=st.segmented_control, required=True, label_visibility="collapsed")


def typed(label: str, name: str, default: str, hint: str = "", **settings: Any) -> str:
    """Free text in the URL. The default is only a placeholder, so that its changing does not interrupt typing."""
    key, given = f"typed-{name}", st.query_params.get(name, "")
    if st.session_state.get(key) != given:
        st.session_state[key] = given
    st.text_input(
        label,
        key=key,
        placeholder=hint or default,
        on_change=lambda: select(**{name: st.session_state[key] or None}),
        **settings,
    )
    return given or default


def once(name: str, action: Callable[..., object]) -> tuple[str, Callable[..., None]]:
    """The key and the callback for a button whose action must not be repeated.

    A click that meets a refresh can reach the server twice, even in two threads. The button that was drawn acts
    once, and the next click is on a new one.
    """
    slot = f"once-{name}"
    if slot not in st.session_state or st.session_state[slot][1].locked():
        st.session_state[slot] = (uuid.uuid4().hex, threading.Lock())
    key, used = st.session_state[slot]

    def clicked(*args: object) -> None:
        if used.acquire(blocking=False):
            action(*args)

    return f"{slot}-{key}", clicked


def chart(key: str, figure: Figure, on_select: Callable[[Any], None] | None = None, mode: str = "points") -> None:
    # Acting on a selection starts the chart afresh, or it would stay dimmed and deaf to the same click.
    turn = f"turn-{key}"
    widget = f"chart-{key}-{st.session_state.get(turn, 0)}"

    def selected() -> None:
        st.session_state[turn] = st.session_state.get(turn, 0) + 1
        assert on_select
        on_select(st.session_state[widget]["selection"])

    settings: dict[str, Any] = {"on_select": selected, "selection_mode": mode} if on_select else {}
    st.plotly_chart(figure, key=widget, config=_PLOTLY, **settings)


def time_figure(key: str, figure: Figure, window: Window) -> None:
    """Dragging across it narrows the range."""

    def zoom(selection: Any) -> None:
        if selection["box"]:
            start_ns, end_ns = sorted(TimeAxis(window).time_at(place) for place in selection["box"][0]["x"])
            set_range(fixed_range(Window(start_ns, end_ns)))

    chart(key, figure, zoom, "box")


def split(key: str, *widths: float) -> Sequence[Any]:
    """Columns that stack in a narrow window."""
    return st.container(key=f"split-{key}").columns(widths, gap="medium")
