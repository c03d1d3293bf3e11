"""How hosts are attached: the state of their links, their redundancy and their rails."""

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.rules.uplinks import down_or_slow, unknown_speeds
from fabricscope.analytics.audit.subject import Subject, usual
from fabricscope.model.text import plural

_NO_HOSTS = "no link to a host is known"


def links(subject: Subject) -> Verdict:
    """A host is compared with the others on its switch, since storage and GPU racks may differ on purpose."""
    ports = subject.host_ports
    if ports.is_empty():
        return Verdict(lacking=_NO_HOSTS)
    return Verdict(down_or_slow(ports, "peer_device"), unknown_speeds(ports))


def single_homed(subject: Subject) -> Verdict:
    if subject.host_ports.is_empty():
        return Verdict(lacking=_NO_HOSTS)
    hosts = subject.host_ports.group_by("device", maintain_order=True).agg(
        cabled=pl.col("peer_device").n_unique(), live=pl.col("peer_device").filter(pl.col("up")).unique()
    )
    if not hosts.select((pl.col("cabled") > 1).mean() >= 0.25).item():
        return Verdict(exempt="the design is single-homed, so losing a leaf loses its hosts")
    return Verdict(
        [
            Fault(
                "warning",
                device,
                "live links to two or more switches",
                f"only {live[0]}" if live else "none",
                "Restore its other link: one more failure stops its job.",
            )
            for device, live in hosts.filter(pl.col("live").list.len() < 2).select("device", "live").iter_rows()
        ]
    )


def rails(subject: Subject) -> Verdict:
    """A NIC's rail is that of `devices`; for a whole server, it is where the same port leads on most servers."""
    ports = subject.host_ports
    if ports.is_empty():
        return Verdict(lacking=_NO_HOSTS)
    if ports["rail"].null_count() == ports["peer_rail"].null_count() == ports.height:
        if (
            ports.select((pl.col("device").n_unique().over("node") > 1) & pl.col("node").is_not_null())
            .to_series()
            .any()
        ):
            return Verdict(lacking="servers have several NICs, but the devices table gives no rails")
        return Verdict(exempt="the devices table names no rails")
    whole_server = pl.col("peer_rail").n_unique().over("device") > 1
    judged = ports.with_columns(
        wanted=pl.coalesce("rail", pl.when(whole_server).then(usual("peer_rail", "port"))),
        found=pl.coalesce("peer_rail", usual("rail", "peer_device")),
    )
    wrong = judged.filter(pl.col("wanted") != pl.col("found"))
    if ports["peer_rail"].null_count() == ports.height and 2 * wrong.height >= ports.height:
        return Verdict(exempt="leaves serve all rails alike, so the fabric is not rail-optimised")
    faults = [
        Fault(
            "degraded",
            f"{row['device']}:{row['port']}",
            f"a leaf of rail {row['wanted']}",
            f"{row['peer_device']}, of rail {row['found']}",
            "Recable it: its traffic crosses the spines where the others' stays in the leaf.",
        )
        for row in wrong.iter_rows(named=True)
    ]
    unknown = judged.filter(pl.col("wanted").is_null() & pl.col("found").is_not_null())["device"]
    return Verdict(
        faults, f"{plural(unknown.n_unique(), 'host', 'have')} no rail, {unknown[0]} among them" if len(unknown) else ""
    )
