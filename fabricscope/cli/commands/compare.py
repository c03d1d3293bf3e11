from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.output import Format, FormatOption, note, print_rows, progress_bar
from fabricscope.model.errors import InputError
from fabricscope.model.text import plural
from fabricscope.model.units import format_duration

if TYPE_CHECKING:
    from fabricscope.studies.compare import Result


Failure = Literal["link_down", "switch_down", "plane_down", "none"]
_SHORT = {"step_p50_ns": "P50", "step_p99_ns": "P99", "paused_fraction": "paused", "dropped_packets": "drops"}
_SHORT |= {"host_gbps": "Gb/s", "switch_tbps": "Tb/s"}
_SPELL = {"P50": format_duration, "P99": format_duration, "hops": "{:.2f}".format, "paused": "{:.2%}".format}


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
    fail: Annotated[Failure, typer.Option(help="What fails in each design's second run.")] = "link_down",
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs to pool for each design.")] = 2,
    plot: Annotated[Path | None, typer.Option(help="Draw the results, as PNG, SVG or PDF.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Simulate one workload on several fabric designs."""
    from fabricscope.studies.compare import DEFAULT_DESIGNS, evaluate, load_design
    from fabricscope.synth.scenario import parse_overrides

    if plot is not None and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise InputError(f"--plot {plot}: expected a .png, .svg or .pdf file in a folder that exists")
    common = parse_overrides(assignments or [])
    scenarios = {design: load_design(workload, design, common) for design in designs or DEFAULT_DESIGNS}
    results, failure = [], None if fail == "none" else fail
    with progress_bar("Simulating") as progress:
        for done, (design, scenario) in enumerate(scenarios.items()):
            progress(done, len(scenarios))
            results.append(evaluate(design, scenario, range(seeds), failure))
    if output is Format.TABLE:
        print_rows([_in_short(result, failure) for result in results], output, spell=_SPELL)
    else:
        print_rows([asdict(result) for result in results], output)
    if plot is not None:
        from fabricscope.studies.compare_plot import plot as draw

        draw(results, f"{Path(workload).stem if workload else 'All-reduce'} (simulated)", plot)
    note(f"Simulated, over {plural(seeds, 'seed')}. P50 and P99 are step times.")


def _in_short(result: "Result", failure: str | None) -> dict[str, object]:
    row = {_SHORT.get(name, name): value for name, value in asdict(result).items() if "fail" not in name}
    if failure:
        slowdown = result.failure_slowdown
        row[failure] = f"{slowdown:.2f}x" if slowdown else (result.failure or "").rpartition(": ")[2]
    return row
