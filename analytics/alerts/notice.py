"""What a receiver is told, as data and in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import BaseModel

from fabricscope.analytics.alerts.settings import AlertSettings
from fabricscope.analytics.alerts.silences import Silence
from fabricscope.ingest.store.incident_notes import Note
from fabricscope.model.errors import UnavailableError
from fabricscope.model.incident import Incident, JobImpact, Severity, kind_name
from fabricscope.model.text import capitalised, listed, place_name, plural
from fabricscope.model.units import format_duration, format_number, format_time

FORMAT_VERSION = 1
_LIST_LIMIT = 500
_TEXT_LIMIT = 2000
_NAMES_SHOWN, _JOBS_LABELLED = 8, 20

Event = Literal["firing", "updated", "silenced", "acknowledged", "resolved"]
ENDINGS = ("resolved", "silenced", "acknowledged")
"""After these, nobody should be called."""


class Stage(BaseModel):
    """An incident's time at one severity and kind. Its labels are fixed when it begins, whatever is revised later."""

    labels: dict[str, str]
    severity: Severity
    since_ns: int
    """By the wall clock, which in a replay is far from the incident's own times."""


@dataclass(frozen=True)
class Notice:
    event: Event
    revision: int
    incident: Incident
    stages: tuple[Stage, ...]
    stages_told: int
    silence: Silence | None = None
    note: Note | None = None
    """What acknowledged or closed it."""

    @property
    def missed(self) -> bool:
        """It ended before this receiver could be told of it, or of its escalation."""
        return self.event == "resolved" and self.stages_told < len(self.stages)


class DeliveryError(UnavailableError):
    def __init__(self, reason: str, content_refused: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.content_refused, self.retry_after_s = content_refused, retry_after_s


class Receiver(Protocol):
    """Each call returns once the receiver has accepted it, or raises `DeliveryError`."""

    batch: int
    """How many notices it takes in one call."""
    forgets: bool
    """Whether firing alerts must be posted again and again."""

    def deliver(self, notices: Sequence[Notice]) -> None: ...

    def heartbeat(self) -> None: ...


def linked(incident: Incident, settings: AlertSettings) -> dict[str, Any]:
    """Its JSON, with a link that works from anywhere."""
    return incident.model_dump(mode="json") | {"url": settings.dashboard_url + incident.url}


def place_labels(incident: Incident) -> dict[str, str]:
    """To route and inhibit by. What is unknown has no label."""
    root, remedy = incident.root, incident.remedy
    jobs = [job for job in dict.fromkeys((root.job, *(hit.job for hit in incident.jobs), *remedy.jobs)) if job]
    labels = {
        "node": remedy.nodes[0] if remedy.nodes else None,
        "device": root.device,
        "port": root.port,
        "job": jobs[0] if jobs else None,
        "jobs": ",".join(sorted(jobs[:_JOBS_LABELLED])),
    }
    return {name: value for name, value in labels.items() if value}


def document(revision: int, incident: Incident, settings: AlertSettings, **more: Any) -> dict[str, Any]:
    """The JSON of the incidents topic and of webhooks. Long lists are cut, so that it fits in a message."""
    body = linked(incident, settings)
    return {
        "version": FORMAT_VERSION,
        "revision": revision,
        **more,
        "labels": dict(settings.labels),
        "victim_count": len(incident.victims),
        "incident": {key: value[:_LIST_LIMIT] if isinstance(value, list) else value for key, value in body.items()},
    }


def describe(notice: Notice, dashboard_url: str = "") -> dict[str, str]:
    """Short texts by name, most important first. What is unknown is left out."""
    incident = notice.incident
    jobs = [f"{job.job} ({plural(job.gpus, 'GPU')}, {_effect(job)})" for job in incident.jobs]
    victims = [place_name(one.device, one.port) for one in incident.victims]
    texts = {
        "title": f"{capitalised(kind_name(incident.kind))} at {incident.root}",
        "status": _status(notice),
        "summary": incident.summary,
        "action": incident.action,
        "url": dashboard_url + incident.url,
        "remedy": incident.remedy.model_dump_json(),
        "root": str(incident.root),
        "kind": incident.kind,
        "layer": incident.layer,
        "onset": format_time(incident.start_ns),
        "jobs": listed(jobs, 5),
        "stalled": listed([job.job for job in incident.jobs if job.is_stalled], _NAMES_SHOWN),
        "gpu_hours_lost": _hours_lost(incident),
        "victims": f"{len(incident.victims):,}" if incident.victims else "",
        "victim_names": listed(victims, _NAMES_SHOWN),
        "evidence": "; ".join(map(str, incident.evidence[:3])),
        "missing": "; ".join(incident.missing),
        "sql": incident.sql if len(incident.sql) <= _TEXT_LIMIT else "",
    }
    return {name: text[:_TEXT_LIMIT] for name, text in texts.items() if text}


def _effect(job: JobImpact) -> str:
    if job.slowdown is not None:
        return f"{job.slowdown:.2f}x step time"
    return "stalled" if job.is_stalled else "slowdown not measured"


def _hours_lost(incident: Incident) -> str:
    if (lost := incident.gpu_hours_lost) is None:
        return ""
    return "at least " * bool(incident.unmeasured_jobs) + format_number(lost)


def _status(notice: Notice) -> str:
    incident = notice.incident
    if silence := notice.silence:
        by = f" by {silence.author}" if silence.author else ""
        return f"Still open, but silenced{by} until {format_time(silence.end_ns)}: {silence.reason}"
    if note := notice.note:
        done = {"close": "Closed", "false_alarm": "Marked as a false alarm"}.get(
            note.action, "Still open, and acknowledged"
        )
        return f"{done} by {note.author}" + f": {note.text}" * bool(note.text)
    if notice.event != "resolved":
        return f"Open, and back since {format_time(incident.episodes[-1].start_ns)}" if incident.relapses else "Open"
    lasted = format_duration((incident.end_ns or incident.last_seen_ns) - incident.start_ns)
    lasted = f"{incident.relapses + 1:,} episodes in {lasted}" if incident.relapses else lasted
    return f"Resolved after {lasted}" + (", before this alert could be delivered" if notice.missed else "")
