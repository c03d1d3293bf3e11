"""Incidents and tails in the terminal."""

from fabricmodel.incident import Incident
from fabricmodel.units import format_duration, format_time
from fabricscope.output import say

_STYLES = {"page": "bold red", "warn": "bold yellow", "info": "bold"}


class Announcer:
    """Prints an incident when it opens, changes its kind or severity, or resolves."""

    def __init__(self) -> None:
        self._said: dict[str, tuple[str, str]] = {}

    def __call__(self, incident: Incident) -> None:
        if incident.end_ns is not None:
            self._said.pop(incident.id, None)
            lasted = format_duration(incident.end_ns - incident.start_ns)
            say(f"RESOLVED  {_what(incident)} after {lasted}  [{incident.id}]", "bold green")
            for line in _costs(incident):
                say(f"  {line}")
        elif self._said.get(incident.id) != (incident.kind, incident.severity):
            self._said[incident.id] = incident.kind, incident.severity
            print_incident(incident, brief=True)


def print_incident(incident: Incident, brief: bool = False) -> None:
    title = f"{incident.severity.upper()}  {_what(incident)}  ({incident.layer})  [{incident.id}]"
    say(title, _STYLES[incident.severity])
    until = "still open" if incident.end_ns is None else f"for {format_duration(incident.end_ns - incident.start_ns)}"
    when = (
        f"From {format_time(incident.start_ns)}, {until}." if incident.start_ns > 0 else "The input does not say when."
    )
    lines = [incident.summary, when, *_costs(incident)]
    if not brief:
        lines += [f"- {evidence}" for evidence in incident.evidence]
        names = [f"{one.device}:{one.port}" if one.port else one.device for one in incident.victims]
        lines += [f"Victims: {_some(names)}"] if names else []
        lines += [f"Also explains: {_some(list(incident.symptoms))}"] if incident.symptoms else []
    for line in (*lines, *(f"Missing: {gap}" for gap in incident.missing), f"Next: {incident.action}"):
        say(f"  {line}")


def _what(incident: Incident) -> str:
    return f"{incident.kind} at {incident.root}" if incident.root.is_known else incident.kind


def _costs(incident: Incident) -> list[str]:
    stalled = "stalled" if incident.end_ns is None else "was stalled"
    return [
        f"Job {job.job} ({job.gpus} GPUs): {stalled if job.slowdown is None else f'up to {job.slowdown:.2f}x slower'}, "
        f"{job.gpu_hours_lost or 0:.3g} GPU-hours lost."
        for job in incident.jobs
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
