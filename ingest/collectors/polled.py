"""What the readers make of one poll after another."""

import logging

from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.model.schema import Batch, concat

log = logging.getLogger(__name__)


class Polled:
    def __init__(self, settings: ReaderSettings, source: str) -> None:
        self._emitted: list[Batch] = []
        self._notes_said = 0
        self._trouble: dict[str, str] = {}
        self.reading = InputReading(Session(settings, self._emitted.append, streaming=True), source)

    def take(self) -> Batch:
        """The rows since the last call. Each note is logged once."""
        self.reading.session.finish()
        self.reading.flush()
        report, rows = self.reading.report, concat(self._emitted)
        for note in report.notes[self._notes_said :]:
            log.warning("%s: %s", report.source, note)
        self._notes_said = len(report.notes)
        self._emitted.clear()
        return rows

    def failed(self, source: str, error: Exception) -> None:
        """Logged once, however long it lasts."""
        if self._trouble.get(source) != str(error):
            log.warning("%s; still trying", error)
        self._trouble[source] = str(error)

    def answered(self, source: str) -> None:
        if self._trouble.pop(source, None):
            log.warning("%s answers again", source)
