"""Uplinks that are down, slower than their peers, missing, or cabled to the wrong switch."""

from collections import Counter

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.subject import Subject, usual
from fabricscope.model.islands import components
from fabricscope.model.text import listed, plural

_PEERS = ("height", "plane", "site")


def check(subject: Subject) -> Verdict:
    uplinks = subject.ports.filter("uplink")
    if uplinks.is_empty():
        return without_uplinks(subject)
    miswired = _unlike_siblings(uplinks.filter(pl.col("peer_height") > pl.col("height")))
    named = {fault.place for fault in miswired}
    once = uplinks.filter((pl.col("peer_height") > pl.col("height")) | (pl.col("device") <= pl.col("peer_device")))
    faults = [*down_or_slow(once, "height"), *miswired, *(one for one in _too_few(subject) if one.place not in named)]
    return Verdict(faults, unknown_speeds(uplinks))


def without_uplinks(subject: Subject) -> Verdict:
    """A rack on its own needs none. Racks that nothing joins are more likely a topology that lists only hosts."""
    topology = subject.topology
    part = components(topology.n_devices, topology.port_device, topology.peer_device)
    if len(set(part[topology.port_device])) > 1:
        return Verdict(lacking="no uplink is known, though the links fall into separate parts")
    return Verdict(exempt="no switch has uplinks")


def unknown_speeds(ports: pl.DataFrame) -> str:
    unknown = ports.filter(pl.col("up") & pl.col("gbps").is_null())
    return f"{plural(unknown.height, 'link', 'have')} no known speed" if unknown.height else ""


def down_or_slow(ports: pl.DataFrame, *peers: str) -> list[Fault]:
    """Links that are down, or slower than they are cabled for or than most like them."""
    common = usual("gbps", *peers, "peer_height", "site")
    ports = ports.with_columns(expected=pl.max_horizontal(common, "nominal_gbps"))
    bad = ports.filter(~pl.col("up") | (pl.col("gbps") < pl.col("expected")))
    return [
        Fault(
            "degraded",
            f"{device}:{port}",
            f"{expected:g} Gb/s",
            f"{gbps:g} Gb/s to {peer}",
            "Check its optics and cable.",
        )
        if up
        else Fault(
            "degraded", f"{device}:{port}", "up", f"down, to {peer}", "Repair it; `whatif` shows the load until then."
        )
        for device, port, peer, up, gbps, expected in bad.select(
            "device", "port", "peer_device", "up", "gbps", "expected"
        ).iter_rows()
    ]


def _too_few(subject: Subject) -> list[Fault]:
    switches = subject.ports.filter(pl.col("role") != "host").group_by("device", *_PEERS, maintain_order=True)
    counts = switches.agg(found=pl.col("uplink").sum()).with_columns(expected=usual("found", *_PEERS))
    short = counts.filter(pl.col("found") < pl.col("expected")).select("device", "expected", "found")
    return [
        Fault(
            "degraded" if found else "warning",
            device,
            f"{plural(expected, 'uplink')}, like its peers",
            str(found),
            "Cable the rest.",
        )
        for device, expected, found in short.iter_rows()
    ]


def _unlike_siblings(uplinks: pl.DataFrame) -> list[Fault]:
    """Switches under the same upper switches should have the same number of links to each."""
    trunk = pl.col("peer_device").unique_counts().cast(pl.Int64)
    switches = uplinks.group_by("device", maintain_order=True).agg(
        above=pl.col("peer_device").sort(), links=pl.len(), evenness=trunk.min() - trunk.max()
    )
    switches = switches.with_columns(pattern=pl.col("above").list.join("\n").rank("dense"))
    switches = switches.with_columns(followers=pl.len().over("pattern"))
    switches = switches.with_columns(merit=pl.struct("followers", "links", "evenness").rank("dense"))
    # Each upper switch votes for the best pattern below it, and a switch is held to what its own vote for.
    votes = uplinks.select("device", "peer_device").join(switches.drop("above"), on="device")
    votes = votes.with_columns(vote=pl.col("pattern").sort_by("merit", "pattern").last().over("peer_device"))
    norms = votes.group_by("device").agg(norm=pl.col("vote").mode().max())
    patterns = switches.unique("pattern").select(
        pl.col("above", "followers", "merit").name.prefix("norm_"), norm="pattern"
    )
    judged = switches.join(norms, on="device", maintain_order="left").join(patterns, on="norm", maintain_order="left")
    outvoted = (pl.col("norm_followers") > 2 * pl.col("followers")) | (
        (pl.col("followers") == 1) & (pl.col("norm_merit") > pl.col("merit"))
    )
    faults = []
    for device, own, norm in judged.filter(outvoted).select("device", "above", "norm_above").iter_rows():
        found, expected = Counter(own), Counter(norm)
        if expected - found:
            differing = [*(expected - found), *(found - expected)]
            wanted, had = (listed([f"{counts[name]} to {name}" for name in differing]) for counts in (expected, found))
            faults.append(Fault("degraded", device, f"uplinks: {wanted}", had, "Cable it like the switches beside it."))
    return faults
