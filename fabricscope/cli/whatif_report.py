"""What `whatif` prints, and whether its gate holds."""

import math
from typing import Any

import polars as pl

from fabricscope.analytics.capacity.load import Load
from fabricscope.analytics.capacity.ranking import HARM, Ranking
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.bounds import Bounds
from fabricscope.cli.output import Format, note, print_json, print_rows, say
from fabricscope.model.errors import InputError
from fabricscope.model.text import listed

_SHOWN, _LISTED_OUTCOMES, _LISTED_LINKS = 15, 1_000, 200_000
_LONGEST_TABLE = 20_000
_ORDER = {"harm": HARM, "load": "utilization", "lost": "unreachable_gbps", "slowdown": "slowdown"}
_SPELL: dict[str, Any] = {
    **dict.fromkeys(("utilization", "max_utilization", "before"), "{:.1%}".format),
    **dict.fromkeys(("gbps", "unreachable_gbps"), "{:,.1f}".format),
    "alike": "{:,}".format,
    "slowdown": lambda value: "stops" if math.isinf(value) else f"{value:.2f}x",
}


def print_load(
    study: Study, fail: list[str], planes: list[str], limit: float | None, every: bool, output: Format
) -> str | None:
    """Returns why the gate fails, if it does."""
    load, failed = study.after(fail, planes), [*fail, *(f"plane {plane}" for plane in planes)]
    notes = study.notes + [f"{', '.join(failed)}: nothing that is up was named, so no load changes."] * (
        load is study.now
    )
    if study.routing.split == "hashed":
        notes.append("The busiest link is an expected value over hashes; the figure of each link is its mean.")
    links, bounds = load.links_by_harm if output is Format.TABLE else load.links, study.bounds_after(load)
    links = links if every else links.head(_SHOWN if output is Format.TABLE else _LISTED_LINKS)
    if links.height < load.links.height:
        notes.append(f"These are the first {links.height:,} of {load.links.height:,} link directions; --all lists all.")
    if output is Format.JSON:
        summary = {"failed": failed, **_figures(load), "slowdown": load.slowdown, "before": _figures(study.now)}
        summary |= {"utilization_bounds": bounds.to_json(), "stopped_jobs": load.stopped_jobs}
        rows = {"jobs": load.jobs.to_dicts(), "links": links.to_dicts()}
        print_json(summary | {"may_stop": load.may_stop, **rows, "notes": notes})
    elif output is Format.CSV:
        print_rows(links.to_dicts(), output, load.links.columns)
    else:
        say(f"After losing {', '.join(failed)}:", "bold")
        if load.stopped_jobs:
            say(f"  jobs that stop: {listed(load.stopped_jobs, 3)}", "bold red")
        if load.may_stop:
            say(f"  jobs may stop: {load.may_stop}", "bold")
        say(f"  traffic with no path: {load.unreachable_gbps:,.1f} Gb/s", "bold red" if load.unreachable_gbps else "")
        estimate = " (not measured; see the notes)" * bool(bounds.reason)
        say(f"  busiest link: {load.max_utilization:.1%}, from {study.now.max_utilization:.1%}{estimate}")
        if load.fabric_utilization is not None:
            say(f"  between switches: {load.fabric_utilization:.1%}, from {study.now.fabric_utilization:.1%}")
        if bounds.reason:
            say(f"  the peak is not known: {bounds.span}, as {bounds.reason}")
        if load.jobs.is_empty():
            say(f"  transfers: {_transfers(load.slowdown)}")
        else:
            _table(load.jobs if every else load.jobs.head(_SHOWN))
        _table(links)
    _print_notes(notes, output)
    return None if limit is None else _load_breach(load, bounds, limit)


def _load_breach(load: Load, bounds: Bounds, limit: float) -> str | None:
    if load.stopped_jobs:
        return f"{listed(load.stopped_jobs, 3)} would stop"
    if load.newly_unreachable_gbps or load.severed_gbps:
        return f"{load.unreachable_gbps:,.1f} Gb/s would have no path"
    if load.may_stop and bounds.within(limit) is not False:
        return f"unknown whether a job would stop: {load.may_stop}. Load a `placement` table into the store."
    return _breach(bounds, limit)


def print_ranking(study: Study, order: str, limit: float | None, every: bool, output: Format) -> str | None:
    """Returns why the gate fails, if it does."""
    ranking = study.rank()
    notes = [*study.notes, *ranking.notes]
    if study.now.unreachable_gbps:
        notes.append(f"{study.now.unreachable_gbps:,.1f} Gb/s has no path even before any failure.")
    most = _SHOWN if output is Format.TABLE else _LISTED_OUTCOMES
    if every:
        rows = ranking.each(_ORDER[order])
    elif output is Format.TABLE and order == "harm":
        rows = ranking.most_harmful(most)
    else:
        rows = ranking.distinct(_ORDER[order], most)
    if not every and output is not Format.TABLE and rows["alike"].sum() < ranking.n_failures:
        notes.append(f"Only the worst {most:,} outcomes are listed; --all lists every failure.")
    safe_load = None if ranking.safe_scale is None else round(study.host_load * ranking.safe_scale, 6)
    if output is Format.JSON:
        summary = {
            "verdict": ranking.verdict,
            "safe": ranking.safe,
            "n1_utilization": ranking.n1_utilization,
            "n1_utilization_bounds": ranking.bounds.to_json(),
            "worst_failure": ranking.worst_failure,
            "severing_failure": ranking.severing_failure,
            "safe_scale": ranking.safe_scale,
            "safe_load": safe_load,
            "single_failures": ranking.n_failures,
        }
        print_json(summary | _figures(study.now) | {"failures": rows.to_dicts(), "notes": notes})
    elif output is Format.CSV:
        print_rows(rows.to_dicts(), output, rows.columns)
    else:
        say(ranking.verdict, "bold")
        if safe_load is not None and not (ranking.severing_failure or study.now.severed_gbps):
            share = "more than hosts can send" if safe_load > 1 else f"{safe_load:.1%} of the busiest host's line rate"
            say(f"Highest N+1 safe load: {share}.")
        if ranking.stopping:
            say(f"At any load, {ranking.stopping:,} single failures cut ranks off and stop their jobs.")
        hidden = ["device", "port", "plane", "severed_gbps", *["max_utilization"] * (not study.fabric_only)]
        _table(rows.drop(*hidden, *["jobs_stopped"] * (study.fabric.placed is None)))
        if not every:
            say(
                f"These stand for {rows['alike'].sum():,} of {ranking.n_failures:,} single failures: `alike` counts "
                "those with the same outcome. --all lists each.",
                "dim",
            )
    _print_notes(notes, output)
    return None if limit is None else _ranking_breach(ranking, limit)


def _ranking_breach(ranking: Ranking, limit: float) -> str | None:
    if ranking.severing_failure:
        return f"losing {ranking.severing_failure} cuts off hosts whose own links are up"
    if ranking.now.severed_gbps:
        return f"{ranking.now.severed_gbps:,.1f} Gb/s already has no path between hosts whose own links are up"
    return _breach(ranking.bounds, limit, f"after losing {ranking.worst_failure} ")


def _breach(bounds: Bounds, limit: float, when: str = "") -> str | None:
    if (within := bounds.within(limit)) is None:
        return f"unknown against --max-utilization {limit:g}: {when}a link would be at {bounds.explained}"
    load = bounds.span if bounds.reason else f"{bounds.least:.1%}"
    return None if within else f"{when}a link would be at {load}, above --max-utilization {limit:g}"


def _figures(load: Load) -> dict[str, float | None]:
    return {
        "max_utilization": load.max_utilization,
        "fabric_utilization": load.fabric_utilization,
        "unreachable_gbps": load.unreachable_gbps,
    }


def _transfers(slowdown: float | None) -> str:
    if slowdown is None:
        return "those that are cut off stop"
    return f"take up to {slowdown:.2f} times as long" if slowdown > 1 else "no slower"


def _table(rows: pl.DataFrame) -> None:
    if rows.height > _LONGEST_TABLE:
        raise InputError(f"--all would print a table of {rows.height:,} rows: add --format csv")
    say()
    if "slowdown" in rows.columns:
        rows = rows.with_columns(pl.col("slowdown").fill_null(math.inf))
    print_rows(rows.to_dicts(), Format.TABLE, rows.columns, _SPELL)


def _print_notes(notes: list[str], output: Format) -> None:
    for text in notes if output is not Format.JSON else ():
        note(f"note: {text}")
