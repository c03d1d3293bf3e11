from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.output import Format, FormatOption, note, print_rows
from fabricscope.model.errors import InputError
from fabricscope.model.text import plural
from fabricscope.model.units import format_duration


class Failure(StrEnum):
    LINK = "link_down"
    SWITCH = "switch_down"
    PLANE = "plane_down"
    NONE = "none"


def command(
    designs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Presets or infiniband, each with any keys: leaf-spine:oversubscription=2,balance=spray. "
            "By default, every design that spans racks.",
            metavar="[DESIGN]...",
        ),
    ] = None,
    workload: Annotated[
        str | None,
        typer.Option(help="A scenario with jobs. By default, a 2 GB all-reduce on 64 GPUs.", metavar="SCENARIO"),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="Change a key for every design.", metavar="KEY=VALUE")
    ] = None,
    fail: Annotated[Failure, typer.Option(help="What fails in each design's second run.")] = Failure.LINK,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs to pool for each design.")] = 2,
    plot: Annotated[Path | None, typer.Option(help="Draw the results, as PNG, SVG or PDF.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Simulate one workload on several fabric designs."""
    from rich.console import Console
    from rich.progress import track

    from fabricscope.studies.compare import DEFAULT_DESIGNS, evaluate, load_design
    from fabricscope.synth.scenario import parse_overrides

    if plot is not None and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise InputError(f"--plot {plot}: expected a .png, .svg or .pdf file in a folder that exists")
    common = parse_overrides(assignments or [])
    scenarios = {design: load_design(workload, design, common) for design in designs or DEFAULT_DESIGNS}
    console, failure = Console(stderr=True), None if fail is Failure.NONE else fail.value
    todo = track(scenarios.items(), "Simulating", console=console, transient=True, disable=not console.is_terminal)
    results = [evaluate(design, scenario, range(seeds), failure) for design, scenario in todo]
    spell = dict.fromkeys(("step_p50_ns", "step_p99_ns"), format_duration) | {
        "hops": "{:.2f}".format,
        "paused_fraction": "{:.2%}".format,
    }
    rows = [asdict(result) for result in results]
    if output is Format.TABLE:
        short = {"step_p50_ns": "P50", "step_p99_ns": "P99", "paused_fraction": "paused", "dropped_packets": "drops"}
        short |= {"host_gbps": "Gb/s", "switch_tbps": "Tb/s"}
        spell = {short.get(name, name): how for name, how in spell.items()}
        rows = [{short.get(name, name): value for name, value in row.items() if "fail" not in name} for row in rows]
        for row, result in zip(rows, results, strict=True) if failure else ():
            row[fail.value] = (
                f"{result.failure_slowdown:.2f}x"
                if result.failure_slowdown
                else (result.failure or "").rpartition(": ")[2]
            )
    print_rows(rows, output, spell=spell)
    if plot is not None:
        from fabricscope.studies.compare_plot import plot as draw

        draw(results, f"{Path(workload).stem if workload else 'All-reduce'} (simulated)", plot)
    note(f"Simulated, over {plural(seeds, 'seed')}. P50 and P99 are step times.")
