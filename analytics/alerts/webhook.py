"""Webhooks: plain JSON, or a Slack message."""

import html
import time
from collections.abc import Sequence

from fabricscope.analytics.alerts.endpoint import Endpoint
from fabricscope.analytics.alerts.notice import ENDINGS, FORMAT_VERSION, Notice, describe, document
from fabricscope.analytics.alerts.settings import AlertSettings
from fabricscope.model.incident import Remedy

_DETAILS = {
    "onset": "Onset",
    "jobs": "Jobs",
    "gpu_hours_lost": "GPU-hours lost",
    "victim_names": "Victims",
    "evidence": "Evidence",
    "missing": "Missing data",
}


class Webhook:
    batch = 1
    forgets = False

    def __init__(self, name: str, settings: AlertSettings) -> None:
        self._endpoint, self._settings = Endpoint(name, settings.receivers[name]), settings

    def deliver(self, notices: Sequence[Notice]) -> None:
        for notice in notices:
            self._endpoint.post(self._body(notice))

    def heartbeat(self) -> None:
        body = {"version": FORMAT_VERSION, "event": "heartbeat", "labels": self._settings.labels}
        self._endpoint.post(body | {"sent_ns": time.time_ns()})

    def _body(self, notice: Notice) -> object:
        return document(
            notice.revision,
            notice.incident,
            self._settings,
            event=notice.event,
            missed=notice.missed,
            note=notice.note.model_dump() if notice.note else None,
            silence=notice.silence.id if notice.silence else None,
        )


class Slack(Webhook):
    def _body(self, notice: Notice) -> object:
        texts, severity = describe(notice, self._settings.dashboard_url), notice.stages[-1].severity
        tag = {"firing": severity, "updated": f"{severity}, updated"}.get(notice.event, notice.event).upper()
        lines = [f"[{tag}] {texts['title']}"]
        if notice.event in ENDINGS:
            lines.append(texts["status"])
        elif "stalled" in texts:
            lines.append(f"Stalled, and completing no step: {texts['stalled']}")
        if notice.event in ("firing", "updated") or notice.missed:
            lines.append(texts.get("summary", ""))
            lines += [f"{heading}: {texts[name]}" for name, heading in _DETAILS.items() if name in texts]
        if notice.event in ("firing", "updated") and "action" in texts:
            lines.append(f"Next: {texts['action']}")
            lines += _remedy(notice.incident.remedy)
        lines.append(", ".join([f"Incident {notice.incident.id}", *map(" ".join, self._settings.labels.items())]))
        lines.append(texts["url"])
        # Names come from telemetry. Unescaped, <!channel> in one would notify everybody.
        return {"text": html.escape("\n".join(lines), quote=False), "mrkdwn": False}


def _remedy(remedy: Remedy) -> list[str]:
    """Of a link, the action has said as much."""
    if remedy.action != "drain_node":
        return []
    safety = {True: "no job runs there", False: f"it holds ranks of {', '.join(remedy.jobs)}"}
    doubt = "it is not known whether a job runs there"
    return [f"Remedy: drain {', '.join(remedy.nodes)}; {doubt if remedy.safe is None else safety[remedy.safe]}"]
