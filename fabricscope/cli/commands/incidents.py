"""`fabricscope incidents`: find incidents, and hand them over."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import fabricscope
from fabricscope.cli.incident_report import print_incident
from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, say
from fabricscope.model.units import SECOND, format_duration, format_time

if TYPE_CHECKING:
    from fabricscope.analytics.incidents.handling import HandledIncident

command = typer.Typer(no_args_is_help=True, help="List incidents, and acknowledge, annotate or close them.")

StoreOption = Annotated[str, typer.Option("--store", help="The store that holds them.", metavar="DIR")]
Id = Annotated[str, typer.Argument(metavar="ID", help="The incident, or the first characters of its id.")]
Text = Annotated[str, typer.Argument(metavar="TEXT", help="For whoever reads it next.")]
By = Annotated[str | None, typer.Option(help="Who you are. By default your login name.", metavar="NAME")]

_COLUMNS = ("id", "status", "severity", "kind", "root", "start_ns", "end_ns", "gpu_hours_lost", "by", "last_note")


def _row(one: "HandledIncident") -> dict[str, Any]:
    return one.model_dump(include=set(_COLUMNS)) | {
        "root": str(one.root),
        "gpu_hours_lost": one.gpu_hours_lost,
        "by": one.closed_by or one.acknowledged_by,
        "last_note": next((note.text for note in reversed(one.notes) if note.text), None),
        "began": format_time(one.start_ns, SECOND) if one.start_ns else None,
        "lasted": format_duration((one.end_ns or one.last_seen_ns) - one.start_ns) + "+" * (one.end_ns is None),
    }


@command.command("list")
def list_incidents(
    store: StoreOption,
    state: Annotated[
        str | None,
        typer.Option(help="open or resolved; or new, acknowledged, worsened, reopened, closed, false_alarm."),
    ] = None,
    severity: Annotated[str | None, typer.Option(help="The lowest to list: info, warn or page.")] = None,
    kind: Annotated[str | None, typer.Option(help="Such as pause_storm.")] = None,
    job: Annotated[str | None, typer.Option(help="Those that hit this job, or began in it.")] = None,
    device: Annotated[str | None, typer.Option(help="Those with this switch or host as root or victim.")] = None,
    last: Annotated[str | None, typer.Option(help="Such as 12h, back from the newest data.", metavar="SPAN")] = None,
    since: Annotated[str | None, typer.Option(help="Those not over by then.", metavar="TIME")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List them: open ones first, and then the most harmful."""
    from fabricscope.analytics.sql.window import choose, extent_with
    from fabricscope.ingest.store import Store

    opened = Store.open(store)
    since_ns = choose(extent_with(opened, opened.incidents()), last, since).start_ns if last or since else None
    found = fabricscope.incidents(opened).list(
        state=state, severity=severity, kind=kind, job=job, device=device, since_ns=since_ns
    )
    if output is Format.JSON:
        print_json({"incidents": [one.model_dump(mode="json") for one in found]})
    elif output is Format.CSV:
        print_rows([_row(one) for one in found], output, _COLUMNS)
    elif found:
        columns = [{"start_ns": "began", "end_ns": "lasted"}.get(name, name) for name in _COLUMNS]
        spell = {"gpu_hours_lost": "{:.3g}".format, "last_note": lambda text: " ".join(text.split())[:80]}
        print_rows([_row(one) for one in found], output, columns, spell)
    else:
        note("No incident matches.")


@command.command()
def show(incident_id: Id, store: StoreOption, output: FormatOption = Format.TABLE) -> None:
    """Show one with its evidence and its notes."""
    found = fabricscope.incidents(store).show(incident_id)
    if output is not Format.TABLE:
        return _report(found, output, "")
    print_incident(found)
    say(f"  Status: {found.standing}.")
    for one in found.notes:
        say(
            f"  {format_time(one.ts_ns, SECOND)}  {one.author}  {one.action}  {one.text}".rstrip().replace(
                "\n", "\n      "
            )
        )
    return None


@command.command()
def ack(
    incident_id: Id, store: StoreOption, text: Text = "", by: By = None, output: FormatOption = Format.TABLE
) -> None:
    """Say that you are on it. It alerts again only if it worsens."""
    _report(
        fabricscope.incidents(store).ack(incident_id, text, by=by),
        output,
        "Acknowledged {}. It alerts again only if it worsens.",
    )


@command.command("note")
def add_note(
    incident_id: Id, text: Text, store: StoreOption, by: By = None, output: FormatOption = Format.TABLE
) -> None:
    """Write down what you found or did."""
    _report(fabricscope.incidents(store).note(incident_id, text, by=by), output, "Added the note to {}.")


@command.command()
def close(
    incident_id: Id,
    store: StoreOption,
    text: Text = "",
    by: By = None,
    false_alarm: Annotated[bool, typer.Option("--false-alarm", help="Record that it was wrong.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Say that it is dealt with. A fault that is still there reopens it."""
    closed = fabricscope.incidents(store).close(incident_id, text, by=by, false_alarm=false_alarm)
    done = "Closed {} as a false alarm." if false_alarm else "Closed {}. It reopens if the fault is still there."
    _report(closed, output, done)


def _report(incident: "HandledIncident", output: Format, done: str) -> None:
    if output is Format.JSON:
        print_json(incident.model_dump(mode="json"))
    elif output is Format.CSV:
        print_rows([_row(incident)], output, _COLUMNS)
    else:
        note(done.format(f"{incident.kind} at {incident.root} [{incident.id}]"))
