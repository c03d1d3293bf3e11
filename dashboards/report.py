"""An incident as one HTML file that needs no network, to attach to a ticket."""

import time

import plotly.io
import plotly.offline

from fabricscope.analytics.incidents.desk import Incidents
from fabricscope.analytics.sql.window import extent
from fabricscope.analytics.views import incidents
from fabricscope.analytics.views.period import Period
from fabricscope.dashboards import charts, maps, markup
from fabricscope.dashboards.markup import Html, tag
from fabricscope.dashboards.parts import incident_parts
from fabricscope.dashboards.spelling import span
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Incident
from fabricscope.model.units import SECOND, format_time


def incident_report(store: Store, incident: Incident) -> str:
    period = Period(store, incidents.around(store, incident, extent(store)), rolled_up=True)
    parts = [
        incident_parts.banner(incident),
        incident_parts.facts(incident, period.window.end_ns),
        incident_parts.evidence(incident, period.window.end_ns),
    ]
    if (handled := Incidents(store).handled([incident])[0]).notes:
        parts.append(incident_parts.notes(handled))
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
    written = format_time(time.time_ns(), SECOND)
    footer = tag("p", f"Incident {incident.id}, as fabricscope knew it at {written}.", style="detail")
    return markup.document(incident_parts.label(incident), *parts, footer, script=Html(plotly.offline.get_plotlyjs()))


def _drawn(figure: charts.Figure) -> Html:
    """Plotly's own serialiser escapes what could end the script."""
    figure["layout"] |= {"template": "plotly_white", "dragmode": False}
    size = f"{figure['layout']['height']}px"
    return Html(
        plotly.io.to_html(
            figure, {"displayModeBar": False}, include_plotlyjs=False, full_html=False, default_height=size
        )
    )
