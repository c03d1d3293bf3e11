"""`fabricscope report`: one incident as a self-contained HTML file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.output import note
from fabricscope.model.errors import InputError


def command(
    store: Annotated[str, typer.Option(help="The store that holds the incident.", metavar="DIR")],
    incident: Annotated[str | None, typer.Argument(help="Its id. By default the most harmful one.")] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write. By default standard output.")] = None,
) -> None:
    """Write an incident as one HTML file that needs no network."""
    from fabricscope.analytics.views.health import title
    from fabricscope.analytics.views.incidents import find
    from fabricscope.dashboards.report import incident_report
    from fabricscope.ingest.store import Store

    opened = Store.open(store)
    found = find(opened, incident)
    if out is None and sys.stdout.isatty():
        raise InputError("a report is megabytes of HTML: give --out FILE, or redirect the output")
    page = incident_report(opened, found).encode()
    if out is None:
        sys.stdout.buffer.write(page)
    else:
        out.write_bytes(page)
        note(f"Wrote {out}: {title(found)} ({found.id}).")
