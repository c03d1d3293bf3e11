"""Planes should be alike, separate and reach every host: senders split evenly, so the weakest sets the pace."""

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.rules.uplinks import unknown_speeds
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.text import listed

WARNING_BELOW = 0.75


def check(subject: Subject) -> Verdict:
    labels, _ = subject.planes
    if len(labels) < 2:
        return Verdict(exempt="the fabric has one plane, as far as the devices table and the cabling show")
    ports = subject.ports.filter(pl.col("plane").is_not_null())
    lacking = unknown_speeds(ports)
    return Verdict([*([] if lacking else _uneven(ports)), *_crossed(ports), *_absent_hosts(subject, labels)], lacking)


def _uneven(ports: pl.DataFrame) -> list[Fault]:
    live = pl.col("gbps").filter(pl.col("up") & (pl.col("peer_height") == 0))
    inner = pl.col("gbps").filter(pl.col("up") & pl.col("plane").eq_missing(pl.col("peer_plane")))
    planes = ports.group_by("plane", maintain_order=True).agg(
        live.sum().alias("to hosts"), (inner.sum() / 2).alias("between switches")
    )
    return [
        Fault(
            "warning" if found < WARNING_BELOW * best else "degraded",
            f"plane {plane}",
            f"{best:,.0f} Gb/s {what}, like the largest plane",
            f"{found:,.0f} Gb/s ({found / best:.1%})",
            "Restore its links, or have senders weight the planes.",
        )
        for what in planes.columns[1:]
        for plane, found, best in planes.select("plane", what, best=pl.col(what).max()).iter_rows()
        if found < best * (1 - 1e-9)
    ]


def _crossed(ports: pl.DataFrame) -> list[Fault]:
    """Links within a tier may join planes on purpose, as the cross-links of a dual-plane design do."""
    crossed = ports.filter((pl.col("peer_height") > pl.col("height")) & (pl.col("plane") != pl.col("peer_plane")))
    return [
        Fault(
            "warning",
            f"{row['device']}:{row['port']}",
            f"an uplink within plane {row['plane']}",
            f"{row['peer_device']}, in plane {row['peer_plane']}",
            "Recable it: pauses can now spread from one plane to the other.",
        )
        for row in crossed.iter_rows(named=True)
    ]


def _absent_hosts(subject: Subject, labels: list[str]) -> list[Fault]:
    hosts = subject.host_ports.group_by("device", maintain_order=True).agg(
        planes=pl.col("peer_plane").filter(pl.col("up")).drop_nulls().unique(), cabled=pl.col("peer_plane").count()
    )
    hosts = hosts.filter(pl.col("cabled") > 0).with_columns(count=pl.col("planes").list.len())
    # Where each NIC is a host of its own, being in one plane is the design.
    if not hosts.select((pl.col("count") > 1).mean() >= 0.25).item():
        return []
    return [
        Fault(
            "degraded",
            device,
            f"a live link in each of {len(labels)} planes",
            f"none in plane {listed([label for label in labels if label not in planes])}",
            "Repair or recable the missing link.",
        )
        for device, planes in hosts.filter(pl.col("count") < len(labels)).select("device", "planes").iter_rows()
    ]
