from pathlib import Path
from typing import Annotated, Any

import typer

from fabricscope.cli.output import Format, FormatOption, print_json, print_rows, progress_bar, say
from fabricscope.model.errors import InputError
from fabricscope.model.text import plural
from fabricscope.model.units import HOUR, SECOND, format_duration, parse_duration

_SHARES = ("precision", "recall", "root_right", "kind_and_root_right", "within_5s")
_NOISE = (
    "alerts_per_fault",
    "worn_alerts",
    "quiet_ns",
    "quiet_pages",
    "false_pages",
    "gpu_days",
    "false_pages_per_1000_gpu_days",
)
_POLLS = ("1s", "15s")


def command(
    runs: Annotated[int, typer.Option(min=0, help="Runs with a fault, spread over scenarios and presets.")] = 50,
    quiet: Annotated[
        str, typer.Option(help="Fabric time to spend on scenarios with no fault, at 1 s polls.", metavar="TIME")
    ] = "10m",
    seed: Annotated[int, typer.Option(min=0, help="The first run's seed; each later run takes the next.")] = 0,
    telemetry: Annotated[str, typer.Option(help="ideal, sonic or messy.", metavar="PROFILE")] = "ideal",
    scenario: Annotated[
        list[str] | None, typer.Option(help="Only this scenario; repeat for more.", metavar="NAME")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(help="Only this preset; repeat for more.", metavar="NAME")] = None,
    poll: Annotated[
        list[str] | None,
        typer.Option(help="Time between polls; repeat for more. By default 1s and 15s.", metavar="TIME"),
    ] = None,
    wear: Annotated[bool, typer.Option(help="Add everyday wear: dead links, restarts, bad polls.")] = True,
    config: Annotated[Path | None, typer.Option(help="Settings to score, in YAML.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Score the detectors and three common rules on simulated faults."""
    from fabricscope.config import load_config
    from fabricscope.studies.evaluation.runs import OURS, carry_out, plan
    from fabricscope.studies.evaluation.scoring import Score

    settings, cadences = load_config(config), _cadences(poll or list(_POLLS))
    chosen = (runs, parse_duration(quiet), seed, telemetry, scenario or [], preset or [])
    planned = [run for poll_ns in cadences for run in plan(*chosen, poll_ns, wear)]
    totals = {poll_ns: {OURS: Score()} for poll_ns in cadences}
    with progress_bar("Simulating") as progress:
        for done, run in enumerate(planned):
            progress(done, len(planned))
            for method, score in carry_out(run, settings).items():
                totals[run.poll_ns].setdefault(method, Score()).add(score)
    reports: list[dict[str, Any]] = [
        {
            "poll_ns": poll_ns,
            "runs": len(planned) // len(cadences),
            "methods": [{"method": name, **score.figures(), "poll_ns": poll_ns} for name, score in scores.items()],
            "mistakes": scores[OURS].mistakes,
        }
        for poll_ns, scores in totals.items()
    ]
    if output is Format.JSON:
        print_json({"simulated": True, "wear": wear, **reports[0], "polls": reports})
    elif output is Format.CSV:
        print_rows([row for report in reports for row in report["methods"]], output)
    else:
        count, worn = plural(reports[0]["runs"], "run"), "everyday wear" if wear else "no wear"
        say(f"Simulated results of {count} with {telemetry} telemetry and {worn}, from seed {seed}.")
        for report in reports:
            _print_tables(report)


def _cadences(polls: list[str]) -> list[int]:
    cadences = {parse_duration(text): text for text in polls}
    for poll_ns, text in cadences.items():
        if not SECOND <= poll_ns <= HOUR:
            raise InputError(f"--poll {text}: expected from 1s to 1h")
    return list(cadences)


def _print_tables(report: dict[str, Any]) -> None:
    rows = report["methods"]
    spell = {
        **dict.fromkeys(_SHARES, "{:.3f}".format),
        **dict.fromkeys(("delay_p50_ns", "delay_p90_ns", "quiet_ns"), format_duration),
        **dict.fromkeys(("alerts_per_fault", "gpu_days"), "{:.2f}".format),
        "false_pages_per_1000_gpu_days": "{:,.0f}".format,
    }
    say(f"\nPolled every {format_duration(report['poll_ns'])}:\n")
    print_rows(rows, Format.TABLE, [name for name in rows[0] if name not in (*_NOISE, "poll_ns")], spell)
    say("")
    print_rows(rows, Format.TABLE, ["method", *_NOISE], spell)
    if report["mistakes"]:
        say("\n".join(["", "Where fabricscope went wrong:", *report["mistakes"]]))
