"""Puts the answer together. `none` takes data that could have shown a fault, and a suspect alone is no verdict."""

from collections.abc import Iterator

from fabricscope.analytics.detectors.registry import CONGESTION
from fabricscope.analytics.why import wording
from fabricscope.analytics.why.answer import Answer, Suspect, Verdict
from fabricscope.analytics.why.blows import Blow, is_of_a_job, sort_incidents, suspects_of
from fabricscope.analytics.why.checks import UNPLACED, Check, checks_of
from fabricscope.analytics.why.records import Records
from fabricscope.analytics.why.run import Run
from fabricscope.analytics.why.timeline import timeline_of
from fabricscope.model.incident import Incident
from fabricscope.model.text import plural
from fabricscope.model.units import MINUTE, format_duration

_BY_SCHEDULER: dict[str, tuple[Verdict, str]] = {
    "NODE_FAIL": (
        "host",
        "was ended by the scheduler because one of its nodes failed, and the data does not show which",
    ),
    "OUT_OF_MEMORY": ("application", "was killed because it used more host memory than it had asked for"),
    "FAILED": ("unknown", "failed, and the data does not show why"),
    "BOOT_FAIL": ("host", "could not start, because one of its nodes did not boot"),
    "TIMEOUT": ("unknown", "ran into its time limit, and the data does not show whether it was still working"),
}
_NAMES = {"log": "its log", "timings": "its timings", "network": "the network", "gpus": "its GPUs"}
# A job that says nothing for this long, and for a tenth of its run, may have hung unseen.
_SILENCE_NS = 10 * MINUTE
_MOST_FAULTS = 20


def explain(records: Records, job: str | None) -> Answer:
    run = Run(records, job)
    blows, survived, unrelated = sort_incidents(run)
    checks = checks_of(run, blows)
    verdict, summary = _by_fault(run, blows[0]) if blows else _without_a_fault(run, checks)
    # The scheduler's word on why it ended the job counts for more than a mere suspicion.
    if verdict == "unknown" and _BY_SCHEDULER.get(run.state or "", ("unknown",))[0] != "unknown":
        verdict, summary = _without_a_fault(run, checks)
    named: dict[str, Suspect] = {}
    for suspect in (one for blow in blows[:_MOST_FAULTS] for one in suspects_of(run, blow)):
        named.setdefault(str(suspect), suspect)
    suspects = list(named.values())
    hours = [one.gpu_hours_lost for _, one, *_ in blows if one and one.gpu_hours_lost is not None]
    lost = sum(hours) if hours else 0.0 if verdict == "none" and run.heard_ns else None
    return Answer(
        job=job,
        verdict=verdict,
        summary=summary,
        gpu_hours_lost=lost,
        cost=wording.cost(lost, blows) if job else "",
        action=_action(run, blows[0].incident, suspects) if blows else "",
        suspects=suspects,
        timeline=timeline_of(run, blows, suspects),
        incidents=[blow.incident for blow in blows],
        checked=[*(one.cleared for one in checks.values() if one.cleared), *_other_faults(survived, unrelated)],
        missing=_missing(run, verdict, blows, checks),
    )


def _by_fault(run: Run, lead: Blow) -> tuple[Verdict, str]:
    incident = lead.incident
    if lead.is_proven:
        # A hang that does not page is a doubt, such as one report of a job that may be running.
        is_sure = incident.severity == "page" or (incident.kind != "hang" and incident.severity == "warn")
    else:
        failed = run.state in _BY_SCHEDULER and run.span and incident.last_seen_ns >= run.span.end_ns - _SILENCE_NS
        grave = incident.severity == "page" or bool(failed)
        is_sure = run.name is None or (grave and bool(lead.impact or run.hosts()))
    layer = incident.layer
    return (layer if is_sure and layer != "telemetry" else "unknown"), wording.summary(run.name, lead, is_sure)


def _without_a_fault(run: Run, checks: dict[str, Check]) -> tuple[Verdict, str]:
    if run.name is None:
        return "unknown", "The data names no job, and shows no fault."
    job, span = f"Job {run.name}", run.span
    silent_ns = span.end_ns - run.heard_ns if span and run.heard_ns else 0
    is_silent = bool(span) and silent_ns > max(_SILENCE_NS, (span.length_ns if span else 0) // 10)
    worked_to_the_end = run.state == "TIMEOUT" and run.heard_ns and not is_silent
    if run.state in _BY_SCHEDULER and not worked_to_the_end:
        verdict, what = _BY_SCHEDULER[str(run.state)]
        return verdict, f"{job} {what}."
    if any(one.ts_ns >= (run.heard_ns or 0) for one in run.alarms):
        return "unknown", f"{job} logged errors, and the data does not show their cause."
    if is_silent and run.state != "COMPLETED":
        return "unknown", f"{job} reported no progress in its last {format_duration(silent_ns)}, and logged no error."
    # Healthy GPUs alone say little, as most faults leave no mark on them.
    whole = [name for name, check in checks.items() if check.is_whole]
    if whole and whole != ["gpus"]:
        ended = " It was still working when it ran into its time limit." if worked_to_the_end else ""
        return (
            "none",
            f"{job} shows no sign of trouble in {wording.listed([_NAMES[name] for name in whole], 'or')}.{ended}",
        )
    return "unknown", f"{job} shows no fault, but there is too little data to have shown one."


def _action(run: Run, incident: Incident, suspects: list[Suspect]) -> str:
    if is_of_a_job(incident):
        return incident.action
    places = [name for one in suspects if one.incident == incident.id for name in (one.device, one.peer_device) if name]
    own = sorted(run.hosts().intersection(map(run.host_of, places))) if incident.kind not in CONGESTION else []
    avoid = f"Keep the job off {own[0]} until it has been looked at. " if own else ""
    return f"{'It has ended. ' * (incident.state == 'resolved')}{avoid}For whoever runs the cluster: {incident.action}"


def _other_faults(survived: list[Incident], unrelated: list[Incident]) -> Iterator[str]:
    for faults, what in ((survived, "It carried on despite"), (unrelated, "Nothing ties it to")):
        if faults:
            place = f" at {faults[0].root}" * faults[0].root.is_known
            more = f", and {plural(len(faults) - 1, 'other fault')}" * (len(faults) > 1)
            yield f"{what} the {wording.in_words(faults[0].kind)}{place}{more}."


def _missing(run: Run, verdict: Verdict, blows: list[Blow], checks: dict[str, Check]) -> list[str]:
    """Once the cause is known, only what would say more of that cause."""
    lead = blows[0] if blows else None
    if run.name is not None and (lead is None or verdict == "unknown"):
        wanted = list(checks)
    elif lead is None or not lead.is_proven:
        wanted = ["log"]
    else:
        wanted = ["gpus"] if verdict in ("compute", "host") and lead.incident.kind in ("hang", "straggler") else []
    if verdict == "none" and checks["timings"].is_whole:
        wanted.remove("log")
    lines = [*(lead.incident.missing if lead else ()), *(checks[name].lacks for name in wanted if name in checks)]
    if run.name and lead and not lead.is_proven and not lead.impact and not run.hosts():
        lines.insert(0, UNPLACED)
    return list(dict.fromkeys(filter(None, lines)))
