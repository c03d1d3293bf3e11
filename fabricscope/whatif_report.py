"""What `whatif` prints, and whether its gate holds."""

import math
from typing import Any

import polars as pl

from analytics.capacity import Load, Study
from fabricmodel.errors import InputError
from fabricscope.output import Format, note, print_json, print_rows, say

_SHOWN, _LISTED_OUTCOMES, _LISTED_LINKS = 15, 1_000, 200_000
_LONGEST_TABLE = 20_000
_ORDER = {"load": "utilization", "lost": "unreachable_gbps", "slowdown": "slowdown"}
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
    links = load.links if every else load.links.head(_SHOWN if output is Format.TABLE else _LISTED_LINKS)
    if links.height < load.links.height:
        notes.append(
            f"These are the {links.height:,} busiest of {load.links.height:,} link directions; --all lists all."
        )
    if output is Format.JSON:
        summary = {"failed": failed, **_figures(load), "slowdown": load.slowdown, "before": _figures(study.now)}
        print_json(summary | {"jobs": load.jobs.to_dicts(), "links": links.to_dicts(), "notes": notes})
    elif output is Format.CSV:
        print_rows(links.to_dicts(), output, load.links.columns)
    else:
        say(f"After losing {', '.join(failed)}:", "bold")
        say(f"  traffic with no path: {load.unreachable_gbps:,.1f} Gb/s", "bold red" if load.unreachable_gbps else "")
        say(f"  busiest link: {load.max_utilization:.1%}, from {study.now.max_utilization:.1%}")
        if load.fabric_utilization is not None:
            say(f"  between switches: {load.fabric_utilization:.1%}, from {study.now.fabric_utilization:.1%}")
        if load.jobs.is_empty():
            say(f"  transfers: {_transfers(load.slowdown)}")
        else:
            _table(load.jobs if every else load.jobs.head(_SHOWN))
        _table(links)
    _print_notes(notes, output)
    if limit is not None and load.utilization > limit:
        return f"a link would be at {load.utilization:.1%}, above --max-utilization {limit:g}"
    if limit is not None and (load.newly_unreachable_gbps or load.severed_gbps):
        return f"{load.unreachable_gbps:,.1f} Gb/s would have no path"
    return None


def print_ranking(study: Study, order: str, limit: float | None, every: bool, output: Format) -> str | None:
    """Returns why the gate fails, if it does."""
    ranking = study.rank()
    notes = [*study.notes, *ranking.notes]
    if study.now.unreachable_gbps:
        notes.append(f"{study.now.unreachable_gbps:,.1f} Gb/s has no path even before any failure.")
    most = _SHOWN if output is Format.TABLE else _LISTED_OUTCOMES
    rows = ranking.each(_ORDER[order]) if every else ranking.distinct(_ORDER[order], most)
    if not every and output is not Format.TABLE and rows["alike"].sum() < ranking.n_failures:
        notes.append(f"Only the worst {most:,} outcomes are listed; --all lists every failure.")
    safe_load = None if ranking.safe_scale is None else round(study.host_load * ranking.safe_scale, 6)
    if output is Format.JSON:
        summary = {
            "verdict": ranking.verdict,
            "n1_utilization": ranking.n1_utilization,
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
            enough = ", more than hosts can send" if safe_load > 1 else ""
            say(f"Highest N+1 safe load: {safe_load:.1%} of the busiest host's line rate{enough}.")
        if stopping := ranking.outcomes.filter(pl.col("slowdown").is_null())["alike"].sum():
            say(f"At any load, {stopping:,} single failures cut hosts off and stop their jobs; --sort lost ranks them.")
        hidden = ["device", "port", "plane", "severed_gbps", *["max_utilization"] * (not study.fabric_only)]
        _table(rows.drop(hidden))
        if not every:
            say(
                f"These stand for {rows['alike'].sum():,} of {ranking.n_failures:,} single failures: `alike` counts "
                "those with the same outcome. --all lists each.",
                "dim",
            )
    _print_notes(notes, output)
    if limit is not None and ranking.n1_utilization > limit:
        return (
            f"after losing {ranking.worst_failure} a link would be at {ranking.n1_utilization:.1%}, "
            f"above --max-utilization {limit:g}"
        )
    if limit is not None and ranking.severing_failure:
        return f"losing {ranking.severing_failure} cuts off hosts whose own links are up"
    if limit is not None and study.now.severed_gbps:
        return f"{study.now.severed_gbps:,.1f} Gb/s already has no path between hosts whose own links are up"
    return None


def _figures(load: Load) -> dict[str, float | None]:
    return {
        "max_utilization": load.max_utilization,
        "fabric_utilization": load.fabric_utilization,
        "unreachable_gbps": load.unreachable_gbps,
    }


def _transfers(slowdown: float | None) -> str:
    if slowdown is None:
        return "those with no path stop"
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
