from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.allocators import keep_freed_memory
from fabricscope.cli.incident_report import print_incident
from fabricscope.cli.input_options import InputOptions, with_input_options
from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, progress_bar, say
from fabricscope.model.text import rows_by_table
from fabricscope.model.units import format_bytes, format_duration

if TYPE_CHECKING:
    from fabricscope.analytics.bandwidth_tests import BandwidthReport
    from fabricscope.batch.analysis import Analysis

_RUNS_SHOWN = 20
_CSV_COLUMNS = ("id", "kind", "severity", "layer", "state", "start_ns", "end_ns", "summary", "action")


@with_input_options
def command(
    paths: Annotated[
        list[Path], typer.Argument(help="Captures, files, stores and Prometheus URLs.", metavar="PATH...")
    ],
    inputs: InputOptions,
    topology: Annotated[Path | None, typer.Option(help="Links, if the inputs have none.", metavar="FILE")] = None,
    store: Annotated[str | None, typer.Option(help="Keep the rows and incidents in this store.", metavar="DIR")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
    engine: Annotated[
        Literal["local", "ray"], typer.Option(help="With ray: the cluster at RAY_ADDRESS, or else one on this machine.")
    ] = "local",
    workers: Annotated[int | None, typer.Option(min=1, help="On Ray; by default one a CPU, up to 16.")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Diagnose captures and files: name each fault's root, and report latency tails."""
    keep_freed_memory()
    from fabricscope.batch.analysis import analyze_files

    settings = inputs.load(config)
    with progress_bar("Reading rows") as progress:
        analysis = analyze_files(paths, topology, store, settings, engine, workers, progress)
    _print_notes(analysis, kept=store is not None)
    if output is Format.JSON:
        print_json(analysis.to_json())
    elif output is Format.CSV:
        rows = [
            one.model_dump() | {f"root_{name}": value for name, value in one.root.model_dump().items()}
            for one in analysis.incidents
        ]
        print_rows(rows, output, (*_CSV_COLUMNS, "root_device", "root_port", "root_job", "root_ranks", "root_plane"))
    else:
        _print_report(analysis)


def _print_notes(analysis: "Analysis", kept: bool) -> None:
    for line in analysis.notes:
        note(line)
    if rejected := analysis.rows.get("rejects"):
        where = "The store's rejects table has them all" if kept else "With --store, the rejects table keeps them all"
        note(f"Rows that could not be used: {rejected:,}. {where}.")
        for reject in analysis.rejects.iter_rows(named=True):
            note(f"  {reject['source']}, {reject['position']}: {reject['reason']}")


def _print_report(analysis: "Analysis") -> None:
    read = rows_by_table({name: count for name, count in analysis.rows.items() if name != "rejects"})
    say(f"Rows read: {read}.")
    idle = [name for name, outcome in analysis.detectors.items() if outcome == "not_enough_data"]
    if analysis.bandwidth_tests:
        _print_bandwidth_tests(analysis.bandwidth_tests)
    elif len(idle) == len(analysis.detectors):
        say(
            "Nothing could be diagnosed: that needs collective timings, probes, or two samples of each counter.", "bold"
        )
    elif not analysis.incidents:
        say("No incidents.", "bold green")
    for incident in analysis.incidents:
        say()
        print_incident(incident)
    if analysis.tails.height:
        say()
        tails = analysis.tails.drop("start_ns", "end_ns", strict=False)
        spell = {name.removesuffix("_ns"): format_duration for name in tails.columns if name.endswith("_ns")}
        rows = tails.rename(lambda name: name.removesuffix("_ns")).to_dicts()
        print_rows(rows, Format.TABLE, spell={**spell, "bytes": format_bytes, "ratio": "{:.2f}".format})
    if idle and len(idle) < len(analysis.detectors):
        say()
        say(f"Not checked, for lack of data: {', '.join(idle)}.", "dim")


def _print_bandwidth_tests(report: "BandwidthReport") -> None:
    say(report.summary, "bold")
    for runs in (report.slow, report.failed):
        if runs:
            say()
            print_rows([run.model_dump() for run in runs[:_RUNS_SHOWN]], Format.TABLE, spell={"hosts": ", ".join})
        if len(runs) > _RUNS_SHOWN:
            say(f"and {len(runs) - _RUNS_SHOWN:,} more, which --format json lists")
