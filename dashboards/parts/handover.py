"""The part of an incident's page in which people acknowledge, annotate and close it."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.dashboards import markup
from fabricscope.dashboards.parts import incident_parts
from fabricscope.dashboards.visit import once
from fabricscope.model.errors import FabricscopeError, InputError


def attempt(change: Callable[[], object]) -> None:
    """A refusal is shown by `show_problem` when the page is next drawn."""
    try:
        change()
    except (FabricscopeError, OSError) as error:
        st.session_state["problem"] = f"Nothing was changed: {error}"


def show_problem() -> None:
    if problem := st.session_state.pop("problem", None):
        st.toast(markup.plain(problem), icon=":material/error:", duration="long")


def ask_name(form: str) -> None:
    """The login is one password for everybody, so people say who they are. It is remembered while the tab is open."""
    st.session_state[f"{form}-author"] = st.session_state.get(f"{form}-author") or st.session_state.get("author", "")
    st.text_input("Your name", key=f"{form}-author", width=200)


def name_given(form: str) -> str:
    if not (name := st.session_state[f"{form}-author"].strip()):
        raise InputError("give your name")
    st.session_state["author"] = name
    return str(name)


def handover(desk: Incidents, incident: HandledIncident) -> None:
    actions: dict[str, Callable[..., object] | None] = {
        "Acknowledge": desk.ack if incident.state == "open" and not incident.acknowledged_by else None,
        "Add note": desk.note,
        "Close": desk.close if incident.status != "closed" else None,
        "False alarm": partial(desk.close, false_alarm=True) if incident.status != "false_alarm" else None,
    }
    text = f"note-{incident.id}"

    def act(action: Callable[..., object]) -> None:
        attempt(lambda: action(incident.id, st.session_state[text], by=name_given("note")))
        if "problem" not in st.session_state:
            st.session_state[text] = ""

    with st.container(border=True, gap="xsmall"):
        st.html(incident_parts.notes(incident))
        with (
            st.form("handover", border=False, enter_to_submit=False),
            st.container(horizontal=True, vertical_alignment="bottom"),
        ):
            ask_name("note")
            st.text_input("What you found or did", key=text)
            with st.container(horizontal=True, width="content", gap="xsmall"):
                for label, action in actions.items():
                    if action:
                        key, clicked = once(label, act)
                        st.form_submit_button(
                            label,
                            key=key,
                            on_click=clicked,
                            args=(action,),
                            type="primary" if label == "Acknowledge" else "secondary",
                        )
