"""`gpu_fault`: a GPU or NVSwitch has failed, or a GPU is throttled. One host is one incident, named by its first sign.

An error is over in an instant and the GPU stays broken, while the exporter's gauge of it outlasts the repair. So a
fault begins with a new error, and lasts until the GPU is seen to work.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Query, Snapshot
from fabricscope.analytics.detectors.gpus.signs import Limits, Sign, Signs
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence, Root, Severity
from fabricscope.model.tables import EVENTS, GPUS
from fabricscope.model.text import plural, sql_literal
from fabricscope.model.units import SECOND

_MOST_EVIDENCE = 8
_IDLE, _BUSY = 0.05, 0.5


@dataclass
class _Broken:
    """A host whose GPU has had an error."""

    first: Sign
    last_ns: int
    signs: dict[tuple[str, int | None], Sign] = field(default_factory=dict)
    was_idle: bool = False
    is_new: bool = True
    """It has had an error since the previous snapshot. A gauge that stays set is none."""


class _Hosts:
    def __init__(self) -> None:
        self.signs, self.broken = Signs(), dict[str, _Broken]()
        self.slowed: dict[str, list[Sign]] = {}
        self.undated: dict[str, Sign] = {}
        """Errors from before the host's first sample, while it has had no second."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    hosts, signs = snapshot.state(_Hosts), list[Sign]()
    if (samples := snapshot.rows.get(GPUS.name)) is not None:
        signs += hosts.signs.in_samples(samples, limits)
        _follow_repairs(hosts, samples)
    if (events := snapshot.rows.get(EVENTS.name)) is not None:
        signs += hosts.signs.in_events(events)
    for sign in sorted(signs, key=lambda sign: sign.ts_ns):
        if sign.effect == "stops":
            _add(hosts.broken, sign, limits)
        elif sign.effect == "unknown":
            hosts.undated.setdefault(sign.device, sign)
        else:
            hosts.slowed.setdefault(sign.device, []).append(sign)
    for device, broken in list(hosts.broken.items()):
        if broken.is_new or not _has_recovered(snapshot, broken, limits):
            yield _failure(snapshot, broken)
            broken.is_new = False
        else:
            del hosts.broken[device]
    for device, own in list(hosts.slowed.items()):
        # They stand until the host's next sample.
        own[:] = [sign for sign in own if sign.ts_ns == hosts.signs.heard_ns(device)]
        if not own or snapshot.fabric.now_ns - own[0].ts_ns > limits.open_for:
            del hosts.slowed[device]
        elif device not in hosts.broken:
            yield _slowdown(own)
    if snapshot.last:
        yield from (_undated(sign) for sign in hosts.undated.values() if sign.device not in hosts.broken)


def _add(known: dict[str, _Broken], sign: Sign, limits: Limits) -> None:
    broken = known.get(sign.device)
    if broken is None or sign.ts_ns - broken.last_ns > limits.open_for:
        broken = known[sign.device] = _Broken(sign, sign.ts_ns)
    broken.last_ns, broken.was_idle = max(broken.last_ns, sign.ts_ns), False
    broken.is_new |= sign.logged or (sign.what, sign.gpu) not in broken.signs
    if len(broken.signs) < _MOST_EVIDENCE:
        broken.signs.setdefault((sign.what, sign.gpu), sign)


def _follow_repairs(hosts: _Hosts, samples: pl.DataFrame) -> None:
    """A GPU that hangs looks busy too, so it works again only if it was idle in between."""
    for device, gpu in hosts.signs.cleared:
        if (broken := hosts.broken.get(device)) and broken.first.gpu == gpu:
            del hosts.broken[device]
    if not (hosts.broken or hosts.undated):
        return
    own = samples.filter(pl.col("device").cast(pl.String).is_in([*hosts.broken, *hosts.undated])).sort("ts_ns")
    for ts_ns, device, gpu, load in own.select("ts_ns", "device", "gpu", "utilization").iter_rows():
        if device in hosts.undated and ts_ns > hosts.undated[device].ts_ns:
            del hosts.undated[device]
        if (broken := hosts.broken.get(device)) and broken.first.gpu == gpu and ts_ns > broken.last_ns:
            broken.was_idle |= load is not None and load < _IDLE
            if broken.was_idle and (load or 0) >= _BUSY:
                del hosts.broken[device]


def _has_recovered(snapshot: Snapshot, broken: _Broken, limits: Limits) -> bool:
    """Or has been given up on. A host's other GPUs may have other jobs, so each has to have taken a step since."""
    now_ns, device = snapshot.fabric.now_ns, broken.first.device
    # A gauge that is still set will show again with the next sample.
    if now_ns - broken.last_ns <= 2 * snapshot.state(_Hosts).signs.interval_ns(device):
        return False
    names = {device, *(snapshot.wiring.devices[nic] for nic in snapshot.wiring.nics_of({device}).tolist())}
    jobs = [
        job
        for job in snapshot.jobs.by_name.values()
        if (job.ended_ns is None or job.ended_ns > now_ns) and not names.isdisjoint(job.hosts.values())
    ]
    if jobs and all(any(step.start_ns > broken.last_ns for step in job.steps.latest(1)) for job in jobs):
        return True
    return now_ns - broken.last_ns > limits.open_for and not any(job.waiting for job in jobs)


def _failure(snapshot: Snapshot, broken: _Broken) -> Finding:
    first, later = broken.first, len(broken.signs) - 1
    then = f" {plural(later, 'other sign')} followed on that host." if later else ""
    return _finding(
        list(broken.signs.values()),
        summary=f"{_part(first)} {first.what}.{then}",
        action=f"Drain {first.device or 'the host'} and {first.remedy}. If it happens again, have the {first.part} "
        "replaced.",
        sample=Sample(snapshot.fabric.now_ns, max(first.interval_ns, snapshot.beat_ns)),
        onset_ns=first.ts_ns - first.interval_ns,
        is_a_change=broken.is_new,
        samples_to_open=1,
    )


def _slowdown(signs: list[Sign]) -> Finding:
    first, others = signs[0], len({sign.gpu for sign in signs}) - 1
    too = f" The host has {plural(others, 'other GPU')} like it." if others else ""
    return _finding(
        signs[:_MOST_EVIDENCE],
        summary=f"{_part(first)} {first.what}.{too}",
        action=f"Move work off {_part(first)} and {first.remedy}.",
        sample=Sample(signs[-1].ts_ns, first.interval_ns or SECOND),
        severity="warn" if any(sign.effect == "slows" for sign in signs) else "info",
        least_samples=2,
        effects=("straggler", "tail_latency"),
    )


def _undated(sign: Sign) -> Finding:
    """One sample is all there is, so it cannot be told from an error of last week."""
    return _finding(
        [sign],
        summary=f"{_part(sign)} {sign.what} at some time since its driver started.",
        action=f"Look up when in the kernel log of {sign.device}. If it has not worked since, {sign.remedy}.",
        sample=Sample(sign.ts_ns, SECOND),
        missing=("The exporter does not say when, and goes on showing an error after the GPU has recovered.",),
        samples_to_open=1,
        effects=(),
        remedy="inspect",
    )


def _finding(signs: list[Sign], severity: Severity = "warn", **told: Any) -> Finding:
    first, names = signs[0], ("what", "value", "unit", "normal")
    on_host = f"device = {sql_literal(first.device)}" if first.device else "device IS NULL"
    if first.logged:
        query = Query("SELECT ts_ns, device, kind, code, pci, message\nFROM events", f"{on_host} AND kind LIKE '%xid'")
    else:
        query = Query("SELECT *\nFROM gpus", on_host)
    return Finding(
        kind="gpu_fault",
        layer="host",
        severity=severity,
        root=Root(device=first.device or None, gpu=first.gpu),
        key=("gpu", first.device),
        evidence=tuple(Evidence(**dict(zip(names, sign.reading, strict=True)), device=sign.device) for sign in signs),
        query=query,
        **told,
    )


def _part(sign: Sign) -> str:
    which = f" {sign.gpu}" if sign.gpu is not None else f" {sign.pci}" if sign.pci else ""
    return f"{sign.part}{which} of {sign.device or 'an unnamed host'}"


# It comes before any fault of the fabric, none of which can cause it.
_KINDS = (FaultKind("gpu_fault", 5, explains=("hang", "straggler", "tail_latency"), remedy="drain_node"),)
DETECTOR = Detector("gpu_fault", Limits, ("gpus.gpu|events.code",), detect, _KINDS)
