"""The incidents topic: every change to every incident, in order, for other programs to read."""

import json

from pydantic import BaseModel

from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.analytics.alerts.notice import document
from fabricscope.analytics.alerts.settings import TOPIC, AlertSettings
from fabricscope.analytics.alerts.silences import Silences
from fabricscope.ingest.kafka.base import Partition, Producer, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Topics

_KEY = f"alerts-receiver-{TOPIC}"


class _Cursor(BaseModel):
    revision: int = 0


class TopicOutbox:
    def __init__(
        self,
        transport: Transport,
        topics: Topics,
        settings: AlertSettings,
        store: Store,
        log: IncidentLog,
        silences: Silences,
    ) -> None:
        self._transport, self._topics, self._settings = transport, topics, settings
        self._store, self._log, self._silences = store, log, silences
        self._producer: Producer | None = None
        saved = (store.load(_KEY, _Cursor) or _Cursor()).revision
        self._revision = saved if saved <= log.head() else 0
        self.backlog = self.delivered = 0

    def step(self, alive: bool) -> None:
        head = self._log.head()
        while self._revision < head:
            self.backlog = head - self._revision
            try:
                through = self._send_page(head)
            except BaseException:
                # What a failed producer still holds could arrive after the retry, out of order.
                self.close()
                raise
            self.delivered += through - self._revision
            self._revision, self.backlog = through, head - through
            self._store.save(_KEY, _Cursor(revision=through))

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.close()

    def _send_page(self, head: int) -> int:
        if self._producer is None:
            self._topics.ensure(self._transport)
            self._producer = self._transport.producer()
        (entries, through), silences = self._log.page(self._revision, head), self._silences.last_known()
        for revision, recorded_ns, incident, analysis in entries:
            silence = self._silences.covering(incident, recorded_ns, silences)
            history = analysis is not None or self._log.is_history(revision)
            more = {"catching_up": history, "silence": silence.id if silence else None}
            value = json.dumps(document(revision, incident, self._settings, **more)).encode()
            self._producer.send(Partition(self._topics.incidents, 0), value, incident.id.encode())
        self._producer.flush()
        return through
