"""The cabling that was intended against the cabling that is observed."""

import numpy as np
import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.text import plural
from fabricscope.model.topology import Topology


def check(subject: Subject) -> Verdict:
    if subject.intended is None:
        return Verdict(lacking="no intended cabling was given (--intended)")
    plan, seen = _ends(subject.intended), _ends(subject.topology)
    both = plan.join(seen, on=["device", "port"], how="left", suffix="_seen", maintain_order="left")
    # LLDP from a few switches is silent about the rest. A device counts as surveyed once half its links are seen.
    both = both.with_columns(surveyed=pl.col("peer_seen").is_not_null().mean().over("device") >= 0.5)
    lead = both.sort(pl.col("peer_seen").is_null(), ~pl.col("surveyed"), maintain_order=True)
    links = lead.unique("link", keep="first", maintain_order=True).sort("link")

    moved = pl.col("peer_seen") != pl.col("peer")
    absent = pl.col("peer_seen").is_null()
    faults = [
        Fault("warning", end, peer, found or "no link", "Recable it, or correct the plan.")
        for end, peer, found in links.filter(moved | (absent & pl.col("surveyed")))
        .select("end", "peer", "peer_seen")
        .iter_rows()
    ]
    slow = links.filter(~moved & (pl.col("gbps") != pl.col("gbps_seen"))).select("end", "gbps", "gbps_seen")
    faults += [
        Fault("degraded", end, f"{wanted:g} Gb/s", f"{found:g} Gb/s", "Check its optics and port speed.")
        for end, wanted, found in slow.iter_rows()
    ]
    unplanned = seen.join(plan, on=["device", "port"], how="anti", maintain_order="left").filter(
        pl.len().over("link") == 2
    )
    faults += [
        Fault("degraded", end, "no link", peer, "Remove it, or add it to the plan.")
        for end, peer in unplanned.unique("link", keep="first", maintain_order=True).select("end", "peer").iter_rows()
    ]
    unseen = links.filter(absent & ~pl.col("surveyed"))["end"]
    which = plural(len(unseen), "planned link", "join")
    return Verdict(faults, f"{which} devices that were barely observed, such as {unseen[0]}" if len(unseen) else "")


def _ends(topology: Topology) -> pl.DataFrame:
    ports = np.arange(topology.n_ports)
    ends = topology.ports.with_columns(end=pl.format("{}:{}", "device", "port"), link=ports // 2)
    return ends.with_columns(peer=ends["end"].gather(ports ^ 1), gbps=pl.Series(topology.speed_gbps, nan_to_null=True))
