from pathlib import Path
from typing import Annotated

import typer

from fabricmodel.text import plural
from fabricmodel.units import format_duration, parse_duration
from fabricscope.output import Format, FormatOption, print_json, print_rows, progress_bar, say

_SHARES = ("precision", "recall", "root_right", "kind_and_root_right", "within_5s")


def command(
    runs: Annotated[int, typer.Option(min=0, help="Runs with a fault, spread over scenarios and presets.")] = 50,
    quiet: Annotated[
        str, typer.Option(help="Fabric time to spend on scenarios with no fault.", metavar="TIME")
    ] = "10m",
    seed: Annotated[int, typer.Option(min=0, help="The first run's seed; each later run takes the next.")] = 0,
    telemetry: Annotated[str, typer.Option(help="ideal, sonic or messy.", metavar="PROFILE")] = "ideal",
    scenario: Annotated[
        list[str] | None, typer.Option(help="Only this scenario; repeat for more.", metavar="NAME")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(help="Only this preset; repeat for more.", metavar="NAME")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings to score, in YAML.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Score the detectors and three common rules on simulated faults."""
    from fabricscope.config import load_config
    from fabricscope.studies.evaluation.runs import OURS, carry_out, plan
    from fabricscope.studies.evaluation.scoring import Score

    settings, totals = load_config(config), {OURS: Score()}
    planned = plan(runs, parse_duration(quiet), seed, telemetry, scenario or [], preset or [])
    with progress_bar("Simulating") as progress:
        for done, run in enumerate(planned):
            progress(done, len(planned))
            for method, score in carry_out(run, settings).items():
                totals.setdefault(method, Score()).add(score)
    rows = [{"method": method, **score.figures()} for method, score in totals.items()]
    if output is Format.JSON:
        print_json({"simulated": True, "runs": len(planned), "methods": rows, "mistakes": totals[OURS].mistakes})
        return
    if output is Format.TABLE:
        count = plural(len(planned), "run")
        say(f"Simulated results of {count} with {telemetry} telemetry, from seed {seed}.\n")
    times = dict.fromkeys(("delay_p50_ns", "delay_p90_ns", "quiet_ns"), format_duration)
    print_rows(
        rows, output, spell={**dict.fromkeys(_SHARES, "{:.3f}".format), "alerts_per_fault": "{:.2f}".format, **times}
    )
    if output is Format.TABLE and totals[OURS].mistakes:
        say("\n".join(["", "Where fabricscope went wrong:", *totals[OURS].mistakes]))
