"""Capacity below each switch and tier against the capacity above it."""

from typing import Literal

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.rules.uplinks import without_uplinks
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.text import plural

WARNING_ABOVE = 3.0
_ROUNDING = 1 + 1e-6
_TIER = ("height", "role", "plane", "site")


def switch_capacities(subject: Subject) -> pl.DataFrame:
    """Live Gb/s `below` and `above` each switch that should have uplinks, and whether any speed is `unknown`."""
    live = pl.col("gbps") * pl.col("up")
    return (
        subject.ports.filter(pl.col("role") != "host")
        .group_by("device", *_TIER, maintain_order=True)
        .agg(
            below=live.filter(pl.col("peer_height") < pl.col("height")).sum(),
            above=live.filter("uplink").sum(),
            cabled=pl.col("uplink").any(),
            unknown=live.filter(pl.col("up")).has_nulls(),
        )
        .filter(pl.col("cabled") | (pl.col("cabled").mean().over(_TIER) >= 0.5))
    )


def severity_of(below: float, above: float, allowed: float) -> Literal["degraded", "warning"] | None:
    if below <= allowed * above * _ROUNDING:
        return None
    return "warning" if below > WARNING_ABOVE * above * _ROUNDING else "degraded"


def check(subject: Subject) -> Verdict:
    switches = switch_capacities(subject)
    if switches.is_empty():
        return without_uplinks(subject)
    tiers = switches.group_by(_TIER, maintain_order=True).agg(pl.col("below", "above").sum(), pl.col("unknown").any())
    tiers = tiers.with_columns(
        device=pl.concat_str(
            pl.format("{} tier", "role"),
            pl.when(pl.col("height").n_unique().over("role") > 1).then(pl.format("level {}", "height")),
            pl.format("plane {}", "plane"),
            pl.format("site {}", "site"),
            separator=", ",
            ignore_nulls=True,
        )
    )
    places = pl.concat(
        frame.filter(~pl.col("unknown")).select("device", "below", "above") for frame in (tiers, switches)
    )
    faults = [
        Fault(
            severity,
            place,
            f"at most {subject.oversubscription:g}:1",
            (f"{below / above:.2f}:1" if above else "no live uplink") + f" ({below:,g} Gb/s down, {above:,g} up)",
            "Repair or add uplinks; if the design means it, say so with --oversubscription.",
        )
        for place, below, above in places.iter_rows()
        if (severity := severity_of(below, above, subject.oversubscription))
    ]
    unknown = switches.filter("unknown")["device"]
    who = plural(len(unknown), "switch", "have")
    return Verdict(faults, f"{who} links of no known speed, {unknown[0]} among them" if len(unknown) else "")
