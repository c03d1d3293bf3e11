"""Where an incident stands with the people on call, as its notes have it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, Self

from fabricscope.analytics.detectors.registry import precedence
from fabricscope.ingest.store.incident_notes import CLOSINGS, Note
from fabricscope.model.incident import SEVERITY_RANK, Incident
from fabricscope.model.units import MINUTE

Status = Literal["new", "acknowledged", "worsened", "reopened", "resolved", "closed", "false_alarm"]
_CALM_NS = 15 * MINUTE


def acknowledgement(incident: Incident, notes: Sequence[Note]) -> Note | None:
    """The note that keeps it from alerting. Calling it a false alarm is one; closing it, or its worsening, ends one."""
    last = _last_decision(notes)
    if last is None or last.action == "close" or _has_worsened(incident, last):
        return None
    return None if last.action == "ack" and _is_back(incident, last) else last


def _last_decision(notes: Sequence[Note]) -> Note | None:
    return next((note for note in reversed(notes) if note.action != "note"), None)


def _has_worsened(incident: Incident, since: Note) -> bool:
    now, then = SEVERITY_RANK[incident.severity], SEVERITY_RANK[since.severity]
    return now > then or (now == then and precedence(incident.kind) < precedence(since.kind))


def _is_back(incident: Incident, since: Note) -> bool:
    """Whoever saw a page end has gone back to bed."""
    return incident.severity == "page" and any(
        later.start_ns > since.seen_ns and later.start_ns - (one.end_ns or later.start_ns) >= _CALM_NS
        for one, later in pairwise(incident.episodes)
    )


class HandledIncident(Incident):
    """An incident, with what has been said of it."""

    status: Status
    acknowledged_by: str | None = None
    """Empty again once it has worsened or been reopened."""
    closed_by: str | None = None
    false_alarm: bool = False
    notes: tuple[Note, ...] = ()
    """Oldest first."""

    @property
    def standing(self) -> str:
        """Its status in words: `acknowledged by ana`."""
        by = {"acknowledged": self.acknowledged_by, "closed": self.closed_by}.get(self.status)
        words = {
            "new": "open, and not acknowledged",
            "worsened": "worse than when it was acknowledged",
            "reopened": "reopened, as it showed again after it was closed",
            "false_alarm": "marked as a false alarm",
        }
        return words.get(self.status, self.status) + f" by {by}" * bool(by)

    @property
    def mark(self) -> str | None:
        """A word or three for a list, unless nobody has done anything about it."""
        if self.status in ("new", "resolved"):
            return None
        return self.standing if self.status in ("acknowledged", "closed") else self.status.replace("_", " ")

    @classmethod
    def of(cls, incident: Incident, notes: Sequence[Note]) -> Self:
        closing = next((note for note in reversed(notes) if note.action in CLOSINGS), None)
        closed = closing if closing and closing.keeps_closed(incident) else None
        wrong = bool(closing and closing.action == "false_alarm" and not _has_worsened(incident, closing))
        held = acknowledgement(incident, [note for note in notes if note.action == "ack" or not closed])
        last = _last_decision(notes)
        status: Status
        if closed or incident.state == "resolved":
            status = "false_alarm" if wrong else "closed" if closed else "resolved"
        elif last is None:
            status = "new"
        else:
            status = "reopened" if last.action in CLOSINGS else "acknowledged" if held else "worsened"
        return cls(
            **{name: getattr(incident, name) for name in Incident.model_fields},
            status=status,
            acknowledged_by=held.author if held else None,
            closed_by=closed.author if closed else None,
            false_alarm=wrong,
            notes=tuple(notes),
        )
