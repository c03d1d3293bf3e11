"""`fabricscope tune`: ECN thresholds for the burstiness of a store or a scenario."""

import json
from dataclasses import asdict
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, progress_bar, say
from fabricscope.cli.planning_options import From, Last, To
from fabricscope.model.errors import InputError
from fabricscope.model.units import format_bytes, format_duration

if TYPE_CHECKING:
    from fabricscope.studies.tune import Tuned

_STORE, _SCENARIO = "With --store", "With a scenario"
_SPELL: dict[str, Any] = {
    **dict.fromkeys(("kmin_bytes", "kmax_bytes", "peak_bytes"), format_bytes),
    **dict.fromkeys(("tail_ns", "paused_ns"), format_duration),
    "pmax": "{:.0%}".format,
    "throughput_gbps": "{:,.1f}".format,
    "dropped_packets": "{:,.0f}".format,
}


def command(
    scenario: Annotated[
        str | None, typer.Argument(metavar="[SCENARIO]", help="A built-in scenario's name, or a YAML file.")
    ] = None,
    store: Annotated[str | None, typer.Option(metavar="DIR", help="Take burstiness from telemetry instead.")] = None,
    trials: Annotated[int, typer.Option(min=1, max=1000, help="The most settings to try.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="The first of the five seeds used.")] = 0,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in duration=20s.", rich_help_panel=_SCENARIO),
    ] = None,
    last: Last = None,
    start: From = None,
    end: To = None,
    kmin: Annotated[
        int | None,
        typer.Option(metavar="BYTES", help="Today's Kmin, if the store has no settings.", rich_help_panel=_STORE),
    ] = None,
    kmax: Annotated[int | None, typer.Option(metavar="BYTES", help="Today's Kmax.", rich_help_panel=_STORE)] = None,
    pmax: Annotated[float | None, typer.Option(help="Today's Pmax, from 0 to 1.", rich_help_panel=_STORE)] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Recommend Kmin, Kmax and Pmax by searching with the simulator. No device is changed."""
    from fabricscope.cli.designs import recent_period
    from fabricscope.ingest.readers import read_table
    from fabricscope.ingest.store import Store
    from fabricscope.studies.tune import tune_scenario, tune_store
    from fabricscope.studies.tune_search import most_runs
    from fabricscope.studies.tune_trials import Thresholds
    from fabricscope.synth.scenario import load_scenario, parse_overrides

    if (scenario is None) == (store is None):
        raise InputError("give either a scenario or --store DIR")
    today = (kmin, kmax, pmax) != (None, None, None)
    if store is None and (today or last or start or end):
        raise InputError("--last, --from, --to, --kmin, --kmax and --pmax go with --store; a scenario takes --set")
    if store is not None and assignments:
        raise InputError("--set goes with a scenario")
    current = None
    if today:
        if kmin is None or not kmax or pmax is None or not (0 <= kmin <= kmax < 2**40 and 0 < pmax <= 1):
            raise InputError("give all of --kmin, --kmax and --pmax, with Kmin up to Kmax and Pmax above 0 and up to 1")
        current = Thresholds(kmin, kmax, pmax)

    with progress_bar("Simulating") as progress:
        done = count(1)
        effort = (trials, seed, lambda: progress(next(done), most_runs(trials)))
        if store is not None:
            opened = Store.open(store)
            tuned = tune_store(opened, recent_period(opened, last, start, end), current, *effort)
        else:
            loaded = load_scenario(scenario or "", read_table, overrides=parse_overrides(assignments or []))
            tuned = tune_scenario(loaded, *effort)
    _print(tuned, output)


def _print(tuned: "Tuned", output: Format) -> None:
    advice = tuned.advice
    before, after = asdict(advice.current) | asdict(advice.before), asdict(advice.best) | asdict(advice.after)
    if output is Format.JSON:
        print_json(
            {
                "change": advice.change,
                "recommended": asdict(advice.recommended),
                "before": before,
                "after": after,
                "search_seeds": advice.search_seeds,
                "check_seeds": advice.check_seeds,
                "trials": advice.tried,
                "workload": tuned.workload,
                "burstiness": tuned.burstiness and tuned.burstiness.model_dump(),
                "sonic": tuned.wred_profile,
                "notes": tuned.notes,
            }
        )
        return
    rows = [{"thresholds": "before", **before}, {"thresholds": "after" if advice.change else "best tried", **after}]
    if output is Format.TABLE:
        chosen = advice.recommended
        values = (
            f"Kmin {format_bytes(chosen.kmin_bytes)}, Kmax {format_bytes(chosen.kmax_bytes)}, Pmax {chosen.pmax:.0%}"
        )
        say(f"Change to {values}." if advice.change else f"Keep {values}: nothing tried was clearly better.", "bold")
        say(f"Simulated: {tuned.workload}")
        searched, checked = (", ".join(map(str, seeds)) for seeds in (advice.search_seeds, advice.check_seeds))
        say(f"{advice.tried} settings were tried on seeds {searched}. These are means over seeds {checked}.\n")
    print_rows(rows[: 1 + (advice.best != advice.current)], output, spell=_SPELL)
    if output is Format.TABLE:
        say(f"\nFor SONiC's config_db.json, to be named by QUEUE|<port>|{tuned.queue}. No device was changed.")
        say(json.dumps(tuned.wred_profile, indent=2))
    for text in tuned.notes:
        note(f"note: {text}")
