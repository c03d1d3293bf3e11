"""Alertmanager's API v2. An alert is its labels, and it fires until its `endsAt`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from fabricscope.analytics.alerts.endpoint import Endpoint
from fabricscope.analytics.alerts.notice import ENDINGS, Notice, describe
from fabricscope.analytics.alerts.settings import AlertSettings
from fabricscope.model.units import MINUTE, SECOND

# Long enough that a restart of the service resolves nothing. It is the heartbeat that reports a dead one.
_FIRING_NS = 15 * MINUTE
# An end that is still ahead by Alertmanager's clock would lose to the later one that it already holds.
_CLOCK_SKEW_NS = 5 * SECOND


class Alertmanager:
    batch = 100
    forgets = True

    def __init__(self, name: str, settings: AlertSettings) -> None:
        self._endpoint = Endpoint(name, settings.receivers[name], "/api/v2/alerts")
        self._settings, self._started_ns = settings, time.time_ns()

    def deliver(self, notices: Sequence[Notice]) -> None:
        self._endpoint.post([alert for notice in notices for alert in self._alerts(notice, time.time_ns())])

    def heartbeat(self) -> None:
        labels = {**self._settings.labels, "alertname": "FabricscopeHeartbeat", "severity": "none"}
        texts = {"summary": "fabricscope is running. Page when this alert stops."}
        ends_ns = time.time_ns() + 4 * self._settings.repeat_interval
        self._endpoint.post([_alert(labels, texts, self._started_ns, ends_ns)])

    def _alerts(self, notice: Notice, now_ns: int) -> Iterator[dict[str, Any]]:
        texts, over = describe(notice, self._settings.dashboard_url), notice.event in ENDINGS
        # Newest first, so that the incident is never without a firing alert.
        for nth in reversed(range(notice.stages_told if over else len(notice.stages))):
            stage = notice.stages[nth]
            # A page inhibits the warning before it, but a graver kind has to end the alert that it replaces.
            replaced = any(later.severity == stage.severity for later in notice.stages[nth + 1 :])
            if not replaced or nth + 1 >= notice.stages_told:
                ends_ns = now_ns + (-_CLOCK_SKEW_NS if over or replaced else _FIRING_NS)
                yield _alert(stage.labels, texts, stage.since_ns, ends_ns)
        if notice.missed:
            # Alertmanager tells nobody of an alert that arrives resolved, so this one fires for a short while.
            stage = notice.stages[-1]
            yield _alert(stage.labels, texts, stage.since_ns, now_ns + 2 * self._settings.repeat_interval)


def _alert(labels: Mapping[str, str], texts: Mapping[str, str], starts_ns: int, ends_ns: int) -> dict[str, Any]:
    starts, ends = (datetime.fromtimestamp(ns / SECOND, UTC).isoformat() for ns in (min(starts_ns, ends_ns), ends_ns))
    link = {"generatorURL": texts["url"]} if "url" in texts else {}
    return {"labels": labels, "annotations": texts, "startsAt": starts, "endsAt": ends, **link}
