"""The incidents that hit a job, how sure that is, and the suspects that they name."""

from collections.abc import Iterator
from typing import NamedTuple

from fabricscope.analytics.detectors.registry import FABRIC
from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.why.answer import Suspect
from fabricscope.analytics.why.run import Run
from fabricscope.model.incident import SEVERITY_RANK, Incident, JobImpact, by_harm
from fabricscope.model.units import HOUR, MINUTE

SLACK_NS = 2 * MINUTE
"""Hosts' clocks, and NCCL's retries, put a cause and its effect this far apart."""
# A timeout is logged long after its cause.
_TIMEOUT_NS = HOUR


class Blow(NamedTuple):
    incident: Incident
    impact: JobImpact | None
    stopped: bool
    """The job hung or died of it."""
    is_proven: bool
    """The job's own logs or timings show the harm. Otherwise the fault was only in its way."""


class Bearing(NamedTuple):
    blows: list[Blow]
    """The likeliest cause first."""
    survived: list[Incident]
    """On its hosts, and it carried on."""
    unrelated: list[Incident]
    """The rest of the faults of its time."""


def sort_incidents(run: Run) -> Bearing:
    blows, near, elsewhere = list[Blow](), list[Incident](), list[Incident]()
    for incident in by_harm([one for one in run.records.incidents if one.layer != "telemetry"]):
        impact = next((one for one in incident.jobs if one.job == run.name), None)
        if impact or (incident.root.job == run.name and run.name is not None):
            blows.append(_listed(run, incident, impact))
        elif incident.severity != "info" and not is_of_a_job(incident) and _is_in_time(run, incident):
            (near if _is_near(run, incident) else elsewhere).append(incident)
    slack_ns = min(SLACK_NS, run.span.length_ns // 10) if run.span else SLACK_NS
    outlived_ns = run.heard_ns - slack_ns if run.heard_ns else -1
    survived = [one for one in near if one.start_ns < outlived_ns]
    near = [one for one in near if one.start_ns >= outlived_ns]
    # The diagnosis has weighed them as causes of what the job reported, and found against them.
    if any(one.is_proven and one.incident.layer != "unknown" and one.incident.severity == "page" for one in blows):
        near, elsewhere = [], near + elsewhere
    blows += [Blow(one, None, False, False) for one in near]
    return Bearing(sorted(blows, key=lambda blow: _likelihood(run, blow), reverse=True), survived, elsewhere)


def is_of_a_job(incident: Incident) -> bool:
    """It was found in a job's own logs or timings. A GPU's fault only borrows the ranks that it has stopped."""
    return incident.root.job is not None and incident.kind != "gpu_fault"


def _listed(run: Run, incident: Incident, impact: JobImpact | None) -> Blow:
    is_own = incident.root.job == run.name
    alarmed = any(
        incident.start_ns - SLACK_NS <= one.ts_ns <= incident.last_seen_ns + _TIMEOUT_NS for one in run.alarms
    )
    measured = bool(impact and impact.is_measured)
    # Of a job that logs a failure, an incident lists only what explains it, though the loss may not be known.
    stopped = incident.kind == "hang" or bool(impact and (impact.is_stalled or (alarmed and not measured)))
    return Blow(incident, impact, stopped, is_own or measured or stopped)


def _is_in_time(run: Run, incident: Incident) -> bool:
    span = run.span
    return not span or (
        incident.start_ns <= span.end_ns + SLACK_NS and incident.last_seen_ns >= span.start_ns - SLACK_NS
    )


def _is_near(run: Run, incident: Incident) -> bool:
    """On one of its hosts or their cables. A job that cannot be placed may have been anywhere."""
    root, span = incident.root, run.span
    if not (hosts := run.hosts(Window(incident.start_ns - SLACK_NS, incident.last_seen_ns))):
        return not run.hosts()
    # A link that was dead before the job began is part of the landscape.
    if span and incident.kind in FABRIC and incident.start_ns < span.start_ns - SLACK_NS:
        return False
    return any(name and run.host_of(name) in hosts for name in (root.device, run.far_end(root.device, root.port)[0]))


def _likelihood(run: Run, blow: Blow) -> tuple[float, ...]:
    """What ended the job matters more than what it lived through."""
    incident, lost = blow.incident, (blow.impact and blow.impact.gpu_hours_lost) or 0
    fatal = blow.stopped and (incident.end_ns is None or (run.heard_ns or 0) <= incident.last_seen_ns)
    severity = SEVERITY_RANK[incident.severity]
    return blow.is_proven and severity > 0, fatal * max(1, incident.start_ns), lost, severity, incident.harm


def suspects_of(run: Run, blow: Blow) -> Iterator[Suspect]:
    """Ranks on several hosts are a suspect a host."""
    incident, root = blow.incident, blow.incident.root
    seats = run.seats(max(incident.last_seen_ns, incident.updated_ns))
    blamed = root.ranks if root.job == run.name else ()
    if root.device or root.plane:
        peer, peer_port = run.far_end(root.device, root.port)
        hosts = {run.host_of(name) for name in (root.device, peer) if name}
        there = [rank for rank, seat in seats.items() if run.host_of(seat.host) in hosts]
        if incident.kind == "gpu_fault":
            there = [rank for rank in there if root.gpu is None or seats[rank].gpu in (None, root.gpu)]
        # Where each NIC is a device of its own, only its ranks are behind it.
        there = [rank for rank in there if seats[rank].host in (root.device, peer)] or there
        yield Suspect(
            **root.model_dump(include={"device", "port", "gpu", "plane"}),
            ranks=blamed or tuple(sorted(there)),
            peer_device=peer,
            peer_port=peer_port,
            reason=incident.summary,
            incident=incident.id,
        )
        return
    by_host: dict[str | None, list[int]] = {}
    for rank in blamed:
        by_host.setdefault(seats[rank].host if rank in seats else None, []).append(rank)
    for host, ranks in by_host.items():
        gpu = seats[ranks[0]].gpu if host and len(ranks) == 1 else None
        yield Suspect(device=host, gpu=gpu, ranks=tuple(ranks), reason=incident.summary, incident=incident.id)
