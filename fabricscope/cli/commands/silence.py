import time
from dataclasses import asdict
from typing import Annotated

import typer

from fabricscope.cli.output import Format, FormatOption, note, print_rows
from fabricscope.model.errors import InputError
from fabricscope.model.units import SECOND, format_time, parse_duration, parse_time

command = typer.Typer(no_args_is_help=True, help="Keep planned work from paging anyone.")

StoreOption = Annotated[str, typer.Option("--store", help="The service's store.", metavar="DIR")]


@command.command()
def add(
    store: StoreOption,
    reason: Annotated[str, typer.Option(help="Why, for whoever finds it later.")],
    device: Annotated[str | None, typer.Option(help="A switch, host or server, and the ports that face it.")] = None,
    port: Annotated[str | None, typer.Option(help="Only this port of the device, and the far end of its link.")] = None,
    plane: Annotated[str | None, typer.Option(help="Every device of a plane.")] = None,
    job: Annotated[str | None, typer.Option(help="Incidents whose root is in this job.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only this kind of incident, such as link_down.")] = None,
    incident: Annotated[str | None, typer.Option(help="One incident.", metavar="ID")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every incident.")] = False,
    start: Annotated[
        str | None, typer.Option(help="Such as 2026-01-31T22:00Z. By default now.", metavar="TIME")
    ] = None,
    end: Annotated[str | None, typer.Option(help="When it expires.", metavar="TIME")] = None,
    duration: Annotated[str | None, typer.Option(help="How long it lasts, such as 2h, in place of --end.")] = None,
    by: Annotated[str | None, typer.Option(help="Who you are. By default your login name.", metavar="NAME")] = None,
) -> None:
    """Add a silence and print its id. In a device, port or job, * stands for any text."""
    from fabricscope.analytics.alerts.silences import Scope, Silences
    from fabricscope.analytics.incidents.desk import author
    from fabricscope.ingest.store import Store
    from fabricscope.model.settings import validate

    terms = {"device": device, "port": port, "plane": plane, "job": job, "kind": kind, "incident": incident}
    scope = validate(Scope, {**terms, "all": everything}, "silence add")
    if (end is None) == (duration is None):
        raise InputError("a silence must expire: give either --duration or --end")
    start_ns = time.time_ns() if start is None else parse_time(start)
    duration_ns = parse_duration(duration or "") if end is None else parse_time(end) - start_ns
    opened = Store.open(store)
    silences = Silences(opened)
    if incident and all(one.id != incident for one in opened.incidents()):
        raise InputError(f"{store} has no incident {incident!r}")
    silence = silences.add(scope, duration_ns, reason, start_ns, author(by))
    note(f"Silenced {scope} from {format_time(silence.start_ns, SECOND)} until {format_time(silence.end_ns, SECOND)}.")
    if silences.names_unknown_place(scope):
        note("Warning: nothing in the stored topology matches it. Check the spelling.")
    print(silence.id)


@command.command("list")
def list_silences(
    store: StoreOption,
    expired: Annotated[bool, typer.Option("--expired", help="Include those that have ended.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Show active and scheduled silences."""
    from fabricscope.analytics.alerts.silences import Silences
    from fabricscope.ingest.store import Store

    rows = [{**asdict(silence), "state": silence.state()} for silence in Silences(Store.open(store)).all()]
    rows = [row for row in rows if expired or row["state"] != "expired"]
    if output is not Format.TABLE:
        print_rows(rows, output, ["id", "state", "scope", "start_ns", "end_ns", "reason", "author"])
    elif rows:
        spelled = [
            {**row, "start": format_time(row["start_ns"], SECOND), "end": format_time(row["end_ns"], SECOND)}
            for row in rows
        ]
        print_rows(spelled, output, ["id", "state", "scope", "start", "end", "reason", "author"])
    else:
        note("No silences." if expired else "No active or scheduled silences.")


@command.command()
def expire(silence_id: Annotated[str, typer.Argument(metavar="ID")], store: StoreOption) -> None:
    """End a silence now. Incidents that it covered and that are still open then alert."""
    from fabricscope.analytics.alerts.silences import Silences
    from fabricscope.ingest.store import Store

    silence = Silences(Store.open(store)).expire(silence_id)
    note(f"The silence of {silence.scope} ended at {format_time(silence.end_ns, SECOND)}.")
