"""ECN, PFC and buffer settings that differ from those of like ports, or from the other end of the link."""

from typing import Any

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict, place_of
from fabricscope.analytics.audit.subject import Subject, usual

# What else must be equal for two queues of one tier to be peers in a setting.
_PORT_KIND = ("gbps_cabled", "peer_height")
_PEERS = {
    "pfc": (),
    "ecn": (),
    "watchdog": ("peer_height",),
    "kmin_bytes": _PORT_KIND,
    "kmax_bytes": _PORT_KIND,
    "pmax": _PORT_KIND,
    "alpha": ("peer_height",),
    "mtu_bytes": ("peer_height",),
    "buffer_bytes": (),
    "headroom_bytes": (*_PORT_KIND, "cable"),
}
_BREAKS_LOSSLESS = ("pfc", "ecn")


def check(subject: Subject) -> Verdict:
    queues = subject.queues.with_columns(
        gbps_cabled=pl.coalesce("nominal_gbps", "gbps"), cable=pl.coalesce("cable_m", "length_m")
    )
    # A port with no link is spare or unknown, so it has no peers, unless its switch has no links at all.
    queues = queues.filter(pl.col("peer_device").is_not_null() | pl.col("peer_device").is_null().all().over("device"))
    known = [name for name in _PEERS if queues[name].null_count() < queues.height]
    if not known:
        return Verdict(lacking="switch_settings holds no ECN, PFC or buffer value")
    faults = [*(fault for name in known for fault in _outliers(queues, name)), *_mismatched_ends(queues)]
    return Verdict(
        faults, "only one switch has settings, so it has no peers" if queues["device"].n_unique() < 2 else ""
    )


def _outliers(queues: pl.DataFrame, name: str) -> list[Fault]:
    if queues[name].drop_nulls().n_unique() < 2:
        return []
    peers = ("height", "queue", *_PEERS[name])
    judged = queues.drop_nulls(name).with_columns(expected=usual(name, *peers))
    judged = judged.with_columns(
        agreeing=(pl.col(name) == pl.col("expected")).sum().over(peers), all=pl.len().over(peers)
    )
    odd = judged.filter(pl.col(name) != pl.col("expected"))
    odd = odd.group_by("device", "queue", name, "expected", maintain_order=True).agg(
        "port", pl.col("agreeing", "all").first()
    )
    return [
        Fault(
            "warning" if name in _BREAKS_LOSSLESS else "degraded",
            place_of(device, ports, queue),
            f"{name} {_spelled(expected)}, as on {agreeing:,} of {total:,} like ports",
            _spelled(found),
            "Bring it in line with its peers.",
        )
        for device, queue, found, expected, ports, agreeing, total in odd.iter_rows()
    ]


def _mismatched_ends(queues: pl.DataFrame) -> list[Fault]:
    """A whole tier can agree with itself and still pause on another priority than the tier above."""
    ends = queues.drop_nulls(["pfc", "queue", "peer_port"]).filter(pl.col("peer_height") > 0)
    ends = ends.group_by("device", "port", "peer_device", "peer_port", maintain_order=True).agg(
        lossless=pl.col("queue").filter(pl.col("pfc")).sort().cast(pl.String).str.join(", ")
    )
    far = ends.select(peer_device="device", peer_port="port", far="lossless")
    odd = ends.join(far, on=["peer_device", "peer_port"], maintain_order="left")
    odd = odd.filter(pl.col("lossless") != pl.col("far"))
    # Blame the end that disagrees on more links, so that one odd switch is one finding.
    blame = odd.group_by("device").len()
    odd = odd.join(blame, on="device", maintain_order="left")
    odd = odd.join(blame, left_on="peer_device", right_on="device", maintain_order="left")
    odd = odd.filter(
        (pl.col("len") > pl.col("len_right"))
        | ((pl.col("len") == pl.col("len_right")) & (pl.col("device") < pl.col("peer_device")))
    )
    groups = odd.group_by("device", "lossless", "far", maintain_order=True)
    return [
        Fault(
            "warning",
            place_of(device, ports),
            f"lossless queues {far or 'none'}, as on {peer} at the other end",
            lossless or "none",
            "Enable PFC on the same priorities at both ends, or the link drops packets.",
        )
        for device, lossless, far, ports, peer in groups.agg("port", pl.col("peer_device").first()).iter_rows()
    ]


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"
