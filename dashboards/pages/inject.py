"""In the demo only: break the simulated fabric, and watch the diagnosis."""

import time

import streamlit as st

from fabricscope.dashboards import markup
from fabricscope.dashboards.pages import overview
from fabricscope.dashboards.spelling import clock
from fabricscope.dashboards.visit import Visit, once
from fabricscope.model.incident import kind_name
from fabricscope.model.text import capitalised
from fabricscope.model.units import HOUR


def show(visit: Visit) -> None:
    control = visit.site.control
    assert control

    def request(kind: str) -> None:
        control.request(kind)
        st.session_state["injected"] = f"You asked for: {kind_name(kind)}, at {clock(time.time_ns(), HOUR)} UTC."

    note = "The simulator picks the culprit and does not tell. The diagnosis below sees only counters and timings."
    st.html(markup.heading("Break the simulated fabric", st.session_state.get("injected", note)))
    key, clicked = once("inject", request)
    with st.container(horizontal=True, gap="xsmall"):
        for kind in control.offered():
            st.button(markup.plain(capitalised(kind_name(kind))), key=f"{key}-{kind}", on_click=clicked, args=(kind,))
    overview.show(visit)
