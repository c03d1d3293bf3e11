"""An incident as one HTML file that needs no network, to attach to a ticket."""

import time

import plotly.io
import plotly.offline

from fabricscope.analytics.sql.window import extent
from fabricscope.analytics.views import incidents
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import charts, incident_parts, maps, markup
from fabricscope.dashboards.markup import Html, tag
from fabricscope.dashboards.spelling import span
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Incident
from fabricscope.model.units import SECOND, format_time

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_PAGE_STYLE = """
body { max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem; font: 15px/1.45 system-ui, sans-serif; color: #262a33;
       background: #fff; }
body > * { margin-bottom: 1.2rem; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: rgba(128, 138, 154, 0.12); padding: 0.8rem; }
"""


def incident_report(store: Store, incident: Incident) -> str:
    period = Period(store, incidents.around(store, incident, extent(store)))
    parts = [
        incident_parts.banner(incident),
        incident_parts.facts(incident, period.window.end_ns),
        incident_parts.evidence(incident, period.window.end_ns),
    ]
    if tree := incidents.pause_tree(period, incident):
        parts += [incident_parts.tree_heading(tree), _drawn(maps.pause_tree(tree))]
    if panels := incident_parts.panels(incidents.timeline(period, incident)):
        parts += [
            markup.heading("Timeline", span(period.window)),
            _drawn(charts.over_time(panels, period.window, [incident], 140)),
        ]
    if incident.victims:
        parts += [markup.heading("Victims"), incident_parts.victims(incident)]
    if incident.sql:
        parts += [markup.heading("SQL that reproduces the evidence"), tag("pre", incident.sql)]
    written = format_time(time.time_ns() // SECOND * SECOND)
    head = tag(
        "head",
        Html(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", incident_parts.label(incident)),
        tag("style", Html(markup.STYLE + _PAGE_STYLE)),
        tag("script", Html(plotly.offline.get_plotlyjs())),
    )
    footer = tag("p", f"Incident {incident.id}, as fabricscope knew it at {written}.", style="detail")
    return "<!doctype html>\n" + tag("html", head, tag("body", *parts, footer), lang="en")


def _drawn(figure: charts.Figure) -> Html:
    """Plotly's own serialiser escapes what could end the script."""
    figure["layout"] |= {"template": "plotly_white", "dragmode": False}
    size = f"{figure['layout']['height']}px"
    return Html(
        plotly.io.to_html(
            figure, {"displayModeBar": False}, include_plotlyjs=False, full_html=False, default_height=size
        )
    )
