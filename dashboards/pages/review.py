"""What did the period cost, and which parts should be repaired?"""

from functools import partial

import streamlit as st

from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.review.summary import review_of
from fabricscope.dashboards import markup
from fabricscope.dashboards.parts import incident_parts, review_parts
from fabricscope.dashboards.visit import Visit, select, switch
from fabricscope.model.text import plural

_PARTS, _INCIDENTS = 10, 20
_RANKS = {"relapses": "Relapses", "trend": "Trend", "harm": "Harm"}


def show(visit: Visit) -> None:
    incidents, top = {one.id: one for one in Incidents(visit.site.store).list()}, st.container()
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(markup.heading("Parts to repair", "ranked first by"), width="content")
        rank = switch("Rank by", "rank", _RANKS)
        review = review_of(visit.site.store, list(incidents.values()), visit.window, rank)
        st.space("stretch")
        report = partial(review_parts.review_report, review)
        st.download_button(
            "Export review", report, "review.html", "text/html", on_click="ignore", icon=":material/download:"
        )
    top.html(review_parts.summary(review))
    top.html(review_parts.losses(review))
    if not review.parts:
        st.html(markup.empty("No fault was laid to a part in this range."))
    asked = st.query_params.get("parts", "")
    shown = int(asked) if asked.isdecimal() and len(asked) < 9 else _PARTS
    for number, part in enumerate(review.parts[:shown], 1):
        with st.container(border=True, gap="xsmall"):
            st.html(review_parts.part(number, part))
            newest = f", the newest {_INCIDENTS} listed" * (part.incidents > _INCIDENTS)
            with st.expander(plural(part.incidents, "incident") + newest):
                for incident_id in part.incident_ids[:_INCIDENTS]:
                    visit.link("incident", incident_parts.label(incidents[incident_id]), id=incident_id)
    if (rest := len(review.parts) - shown) > 0:
        st.button(f"Show more of the other {rest:,}", on_click=partial(select, parts=str(2 * shown or _PARTS)))
