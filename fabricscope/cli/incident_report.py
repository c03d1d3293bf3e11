"""Incidents in the terminal."""

from fabricscope.cli.output import say
from fabricscope.model.incident import Episode, Incident, JobImpact
from fabricscope.model.text import listed, place_name, plural
from fabricscope.model.units import format_duration, format_gpu_time, format_time

_STYLES = {"page": "bold red", "warn": "bold yellow", "info": "bold"}
_MOST_LISTED = 8


class Announcer:
    """Prints an incident when it opens, changes its kind or severity, or resolves."""

    def __init__(self) -> None:
        self._said: dict[str, tuple[str, str]] = {}

    def __call__(self, incident: Incident) -> None:
        if incident.end_ns is not None:
            self._said.pop(incident.id, None)
            lasted = format_duration(incident.end_ns - incident.start_ns)
            say(f"RESOLVED  {_what(incident)} after {lasted}  [{incident.id}]", "bold green")
            for line in (*_episodes(incident), *_costs(incident)):
                say(f"  {line}")
        elif self._said.get(incident.id) != (incident.kind, incident.severity):
            self._said[incident.id] = incident.kind, incident.severity
            print_incident(incident, brief=True)


def print_incident(incident: Incident, brief: bool = False) -> None:
    title = f"{incident.severity.upper()}  {_what(incident)}  ({incident.layer})  [{incident.id}]"
    say(title, _STYLES[incident.severity])
    when = f"From {_span(incident)}." if incident.start_ns > 0 else "The input does not say when."
    ended = incident.end_ns is not None
    lines = [incident.summary, when + " It has ended." * ended, *_episodes(incident), *_costs(incident)]
    if not brief:
        lines += [f"- {evidence}" for evidence in incident.evidence]
        names = [place_name(one.device, one.port) for one in incident.victims]
        lines += [f"Victims: {listed(names, _MOST_LISTED)}"] if names else []
        lines += [f"Also explains: {listed(incident.symptoms, _MOST_LISTED)}"] if incident.symptoms else []
    advice = f"{'Advice while it was open' if ended else 'Next'}: {incident.action}"
    for line in (*lines, *(f"Missing: {gap}" for gap in incident.missing), advice):
        say(f"  {line}")


def _what(incident: Incident) -> str:
    return f"{incident.kind} at {incident.root}" if incident.root.is_known else incident.kind


def _span(one: Incident | Episode) -> str:
    until = "still open" if one.end_ns is None else f"for {format_duration(one.end_ns - one.start_ns)}"
    return f"{format_time(one.start_ns)}, {until}"


def _episodes(incident: Incident) -> list[str]:
    """Nothing for an incident that never relapsed."""
    if incident.episode_count < 2:
        return []
    shown = [*incident.episodes[:1], *incident.episodes[1:][1 - _MOST_LISTED :]]
    lines = [f"  {_span(one)}" for one in shown]
    if left_out := incident.episode_count - len(shown):
        lines.insert(1, f"  ({left_out:,} not listed)")
    return [f"{incident.episode_count:,} episodes:", *lines]


def _costs(incident: Incident) -> list[str]:
    return [
        f"Job {job.job} ({plural(job.gpus, 'GPU')}): {_cost(job, incident.end_ns is not None)}."
        for job in incident.jobs
    ]


def _cost(job: JobImpact, ended: bool) -> str:
    if not job.is_measured:
        return "slowdown and cost not measured"
    pace = "was " * ended + "stalled" if job.is_stalled else f"up to {job.slowdown:.2f}x slower"
    return f"{pace}, " + (
        "cost not measured" if job.gpu_hours_lost is None else f"{format_gpu_time(job.gpu_hours_lost)} lost"
    )
