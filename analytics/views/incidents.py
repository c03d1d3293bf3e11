"""What is drawn for one incident: its stretch of time, its pause tree and its timeline."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.views import jobs
from fabricscope.analytics.views.fabric_map import FabricMap, fold_map, link_ends, ordered_devices, peers_of
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.signals import Signal, best, over_time_by_group
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Episode, Incident, by_harm

ROOT, FACING, VICTIMS, REST = "Root", "Facing the root", "Victims", "All others"
_HOLDERS = "Facing the victims"
_CONTEXT_SAMPLES = 20
_MOST_JOBS = 4
_TELLING = {
    "corruption": ("errors",),
    "lossless_drop": ("drops", "ingress_drops"),
    "degrading_link": ("corrected", "retransmits"),
    "idle_link": ("port_throughput",),
    "link_flap": ("flaps", "down"),
    "link_down": ("down",),
}
_PORT = ("device", "port")


def in_window(incidents: list[Incident], window: Window) -> list[Incident]:
    """Those that overlap it: open ones first, and then by harm."""
    inside = [
        one
        for one in incidents
        if window.everything
        or (one.start_ns <= window.end_ns and (one.end_ns is None or one.end_ns >= window.start_ns))
    ]
    return sorted(by_harm(inside), key=lambda one: one.state != "open")


def episodes_of(incident: Incident) -> tuple[Episode, ...]:
    """One that lists none is a single episode."""
    return incident.episodes or (Episode(start_ns=incident.start_ns, end_ns=incident.end_ns),)


def of_job(incidents: list[Incident], job: str) -> list[Incident]:
    return [one for one in incidents if job in jobs_of(one)]


def jobs_of(incident: Incident) -> list[str]:
    """The job that started it, if one did, and those that it hit."""
    return [job for job in dict.fromkeys([incident.root.job, *(one.job for one in incident.jobs)]) if job]


def at_ports(incidents: list[Incident], ports: Collection[tuple[str | None, str | None]]) -> list[Incident]:
    """Those whose root or victims include one of these ports, or the whole of its device."""
    places = {*ports, *((device, None) for device, _ in ports)}
    return [
        one
        for one in incidents
        if (one.root.device, one.root.port) in places or any((at.device, at.port) in places for at in one.victims)
    ]


def find(store: Store, wanted: str | None) -> Incident:
    """The incident with that id, or else the most harmful."""
    incidents = store.incidents()
    if not incidents:
        raise InputError(f"{store.location}: no incident has been recorded")
    found = [one for one in by_harm(incidents) if wanted in (None, one.id)]
    if not found:
        raise InputError(f"no incident has the id {wanted!r}; list them with: SELECT id, summary FROM incidents")
    return found[0]


def around(store: Store, incident: Incident, whole: Window) -> Window:
    """The incident, with enough before and after it to show what is normal."""
    end = incident.end_ns or max(incident.last_seen_ns, whole.end_ns)
    sample_ns = Period(store, Window(incident.start_ns, max(incident.detected_ns, incident.start_ns))).sample_ns
    margin = max(end - incident.start_ns, _CONTEXT_SAMPLES * sample_ns)
    start, end = max(whole.start_ns, incident.start_ns - margin), min(whole.end_ns, end + margin)
    if start > end:  # its telemetry has expired
        return Window(incident.start_ns, incident.end_ns or incident.last_seen_ns)
    return whole if (start, end) == (whole.start_ns, whole.end_ns) else Window(start, end)


@dataclass(frozen=True)
class PauseTree:
    fabric: FabricMap
    root: int | None
    """The node where it started."""
    arrows: list[tuple[int, int]]
    """From the node that sent pause to the node that it held."""
    far_end: int | None
    """The node that the root's port is cabled to."""


def pause_tree(period: Period, incident: Incident) -> PauseTree | None:
    """None when neither the root nor a victim is in the topology."""
    root, victims = incident.root.device, incident.victims
    held = pl.DataFrame(
        [(one.device, one.paused_fraction) for one in victims],
        {"device": pl.String, "value": pl.Float64},
        orient="row",
    )
    nearest = list(dict.fromkeys(one.device for one in sorted(victims, key=lambda one: one.hops or 99)))[:4]
    devices = ordered_devices(period.topology)
    fabric = fold_map(period.topology, devices, held.group_by("device").max(), [*([root] if root else []), *nearest])
    node = fabric.node_of
    if root not in node and not any(one.device in node for one in victims):
        return None
    pairs = [(node[one.paused_by], node[one.device]) for one in victims if one.paused_by in node and one.device in node]
    arrows = [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]
    peer, _ = peers_of(period.topology, root or "").get(incident.root.port or "", ("", ""))
    return PauseTree(fabric, node.get(root or ""), arrows, node.get(peer))


@dataclass(frozen=True)
class Timeline:
    signals: dict[Signal, pl.DataFrame]
    """line, ts_ns and value, where the line is ROOT, FACING, VICTIMS or REST."""
    steps: pl.DataFrame
    """The same for step time, with a line for each job."""


def timeline(period: Period, incident: Incident) -> Timeline:
    signals = best(period, *_TELLING.get(incident.kind, ()), "pause", "buffer", "ecn", "load")
    series = over_time_by_group(period, signals, _lines(period, incident))
    named = [one.job for one in incident.jobs] or ([incident.root.job] if incident.root.job else jobs.names(period))
    return Timeline(
        {signal: _merged(signal, rows) for signal, rows in series.items()},
        jobs.step_times(period, named[:_MOST_JOBS]),
    )


def _lines(period: Period, incident: Incident) -> pl.DataFrame:
    """device, port and line. A port that fits two lines is on the one nearer to the root."""
    ends = link_ends(period.topology)
    lines = []
    for near, far, places in ((ROOT, FACING, [incident.root]), (VICTIMS, _HOLDERS, incident.victims)):
        given = pl.DataFrame([(one.device, one.port) for one in places], dict.fromkeys(_PORT, pl.String), orient="row")
        whole_devices = given.filter(pl.col("port").is_null()).select("device").join(ends, on="device")
        ports = pl.concat([given.drop_nulls(), whole_devices.select(_PORT)])
        peers = ports.join(ends, on=_PORT).select(device="peer_device", port="peer_port")
        lines += [ports.with_columns(line=pl.lit(near)), peers.with_columns(line=pl.lit(far))]
    return pl.concat(lines).unique(_PORT, keep="first", maintain_order=True).sort(_PORT)


def _merged(signal: Signal, rows: pl.DataFrame) -> pl.DataFrame:
    """The pause that a victim suffers may be reported only by the port that sends it."""
    line = pl.col("line").replace(_HOLDERS, VICTIMS if signal.key.startswith("pause") else REST).fill_null(REST)
    value = pl.sum("value") if signal.fold == "sum" else pl.max("value")
    return rows.group_by(line, "bucket_ns").agg(pl.max("ts_ns"), value).drop("bucket_ns").sort("ts_ns")
