"""Webhooks: plain JSON, or a Slack message."""

import html
import time
from collections.abc import Sequence

from fabricscope.analytics.alerts.endpoint import Endpoint
from fabricscope.analytics.alerts.notice import ENDINGS, FORMAT_VERSION, Notice, describe, document
from fabricscope.analytics.alerts.settings import AlertSettings

_DETAILS = {
    "onset": "Onset",
    "jobs": "Jobs",
    "gpu_hours_lost": "GPU-hours lost",
    "victims": "Victims",
    "evidence": "Evidence",
    "missing": "Missing data",
}


class Webhook:
    batch = 1
    forgets = False

    def __init__(self, name: str, settings: AlertSettings) -> None:
        self._endpoint, self._labels = Endpoint(name, settings.receivers[name]), settings.labels

    def deliver(self, notices: Sequence[Notice]) -> None:
        for notice in notices:
            self._endpoint.post(self._body(notice))

    def heartbeat(self) -> None:
        body = {"version": FORMAT_VERSION, "event": "heartbeat", "labels": self._labels, "sent_ns": time.time_ns()}
        self._endpoint.post(body)

    def _body(self, notice: Notice) -> object:
        return document(
            notice.revision,
            notice.incident,
            self._labels,
            event=notice.event,
            missed=notice.missed,
            note=notice.note.model_dump() if notice.note else None,
            silence=notice.silence.id if notice.silence else None,
        )


class Slack(Webhook):
    def _body(self, notice: Notice) -> object:
        texts, severity = describe(notice), notice.stages[-1].severity
        tag = {"firing": severity, "updated": f"{severity}, updated"}.get(notice.event, notice.event).upper()
        lines = [f"[{tag}] {texts['title']}"]
        if notice.event in ENDINGS:
            lines.append(texts["status"])
        if notice.event in ("firing", "updated") or notice.missed:
            lines.append(texts.get("summary", ""))
            lines += [f"{heading}: {texts[name]}" for name, heading in _DETAILS.items() if name in texts]
        if notice.event in ("firing", "updated") and "action" in texts:
            lines.append(f"Next: {texts['action']}")
        lines.append(", ".join([f"Incident {notice.incident.id}", *map(" ".join, self._labels.items())]))
        # Names come from telemetry. Unescaped, <!channel> in one would notify everybody.
        return {"text": html.escape("\n".join(lines), quote=False), "mrkdwn": False}
