import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.output import Format, FormatOption, print_rows, progress_bar, say
from fabricscope.model.errors import InputError
from fabricscope.model.units import SECOND, format_duration, parse_duration

if TYPE_CHECKING:
    from fabricscope.model.schema import Batch
    from fabricscope.synth.simulation import Simulation


Emit = Literal["native", "gnmic"]


def command(
    scenario: Annotated[
        str | None, typer.Argument(help="A built-in scenario's name, or a YAML file.", metavar="SCENARIO")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write a capture and truth.json here.", metavar="DIR")] = None,
    kafka: Annotated[
        str | None, typer.Option(help="Publish to HOST:PORT, or to file:DIR for the embedded log.", metavar="ADDR")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the culprit, onset and strength.")] = 0,
    preset: Annotated[str | None, typer.Option(help="Run it on another fabric design.", metavar="NAME")] = None,
    telemetry: Annotated[str | None, typer.Option(help="ideal, sonic or messy.", metavar="PROFILE")] = None,
    wear: Annotated[bool, typer.Option("--wear", help="Add everyday wear: dead links, restarts, bad polls.")] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="Change a key, as in switch.pmax=0.1.", metavar="KEY=VALUE")
    ] = None,
    duration: Annotated[str | None, typer.Option(help="Fabric time, such as 90s, or forever.", metavar="TIME")] = None,
    realtime: Annotated[bool, typer.Option("--realtime", help="Start now, and keep pace with the clock.")] = False,
    emit: Annotated[Emit, typer.Option(help="Switch counters as tables, or as gnmic's events.")] = "native",
    config: Annotated[Path | None, typer.Option(help="Kafka and reader settings, in YAML.", metavar="FILE")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the built-in scenarios.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Simulate a fabric and its faults, as a capture or as a stream."""
    from fabricscope.cli.simulation_sinks import open_sinks
    from fabricscope.ingest.readers import read_table
    from fabricscope.synth.scenario import load_scenario, parse_overrides
    from fabricscope.synth.simulation import FOREVER, Simulation

    if listing:
        _list(output)
        return
    if scenario is None or (out is None and kafka is None):
        raise InputError("give a scenario, and --out DIR or --kafka ADDR; `fabricscope simulate --list` names them")
    duration_ns = None if duration is None else FOREVER if duration == "forever" else parse_duration(duration)
    if duration_ns == 0:
        raise InputError("--duration must be longer than 0")
    overrides = ({"wear.profile": "everyday"} if wear else {}) | parse_overrides(assignments or [])
    loaded = load_scenario(scenario, read_table, preset=preset, telemetry=telemetry, overrides=overrides)
    simulation = Simulation(loaded, seed, time.time_ns() // SECOND * SECOND if realtime else None, duration_ns)
    with ExitStack() as stack:
        _run(simulation, open_sinks(stack, simulation, out, kafka, config, emit == "gnmic"), realtime)
    _report(simulation, " and ".join(str(place) for place in (out, kafka) if place), output)


def _list(output: Format) -> None:
    from fabricscope.synth.presets import PRESETS
    from fabricscope.synth.scenario import describe, scenario_names

    described = {name: describe(name) for name in scenario_names()}
    rows = [{"scenario": name, "shows": shows, "presets": presets} for name, (shows, presets) in described.items()]
    print_rows(rows, output, spell={"presets": lambda names: "all" if len(names) == len(PRESETS) else ", ".join(names)})


def _run(simulation: "Simulation", sinks: list[Callable[["Batch"], None]], realtime: bool) -> None:
    from fabricscope.synth.simulation import FOREVER

    for sink in sinks:
        sink(simulation.static)
    step = simulation.comfortable_step_ns
    step = min(step, SECOND) if realtime else step
    total = None if simulation.duration_ns == FOREVER else simulation.duration_ns
    with progress_bar("Starting") as progress:
        while not simulation.done:
            batch = simulation.advance(step)
            if realtime:
                time.sleep(max(0, simulation.now_ns - time.time_ns()) / SECOND)
            for sink in sinks:
                sink(batch)
            progress(simulation.elapsed_ns, total, format_duration(simulation.elapsed_ns))


def _report(simulation: "Simulation", where: str, output: Format) -> None:
    columns = ["kind", "device", "port", "job", "ranks", "plane", "start_ns", "end_ns"]
    rows = [asdict(fault) for fault in simulation.truth]
    if output is Format.TABLE:
        say(f"Simulated {format_duration(simulation.elapsed_ns)} to {where}. Faults: {len(rows) or 'none'}.")
        columns = [name for name in columns if any(row[name] for row in rows)]
    if rows or output is not Format.TABLE:

        def since_start(ns: int) -> str:
            return f"+{round((ns - simulation.epoch_ns) / SECOND, 4):.10g} s"

        spell = {"start_ns": since_start, "end_ns": since_start, "ranks": lambda ranks: " ".join(map(str, ranks))}
        print_rows(rows, output, columns, spell)
