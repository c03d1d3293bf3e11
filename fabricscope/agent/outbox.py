"""Rows on their way out. A thread of their own sends them, since a disk or a broker can block for any time."""

import logging
import threading
from collections import deque
from typing import Protocol

MOST_ROWS = 20_000
_ROWS_A_WRITE = 1000
_EVERY_S = _RETRY_S = 0.5

log = logging.getLogger("fabricscope.agent")


class Sink(Protocol):
    def write(self, lines: bytes) -> None:
        """Returns once they are delivered. After it has raised, it is given the same lines again."""


class Outbox:
    """When it is full the oldest rows go, since the newest say where a job is stuck."""

    def __init__(self, sink: Sink) -> None:
        self.dropped = 0
        self._sink, self._lock = sink, threading.Lock()
        self._rows: deque[str] = deque(maxlen=MOST_ROWS)
        self._sending: list[str] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fabricscope-outbox", daemon=True)
        self._thread.start()

    def add(self, rows: list[str]) -> None:
        with self._lock:
            self.dropped += max(0, len(self._rows) + len(rows) - MOST_ROWS)
            self._rows.extend(rows)

    def close(self, within_s: float) -> int:
        """Returns how many rows are still unsent."""
        self._closing.set()
        self._thread.join(max(0, within_s))
        return len(self._rows) + len(self._sending)

    def _run(self) -> None:
        failing = closing = False
        while not closing:
            closing = self._closing.wait(_RETRY_S if failing else _EVERY_S)
            try:
                while self._sending or self._take():
                    self._sink.write("\n".join([*self._sending, ""]).encode())
                    self._sending = []
                    if failing:
                        log.warning("fabricscope: the agent reaches %s again", self._sink)
                    failing = False
            except Exception as error:  # noqa: BLE001 - whatever is wrong with a sink may pass
                if not failing:
                    log.warning("fabricscope: the agent cannot write to %s, and keeps trying: %s", self._sink, error)
                failing = True

    def _take(self) -> list[str]:
        with self._lock:
            self._sending = [self._rows.popleft() for _ in range(min(len(self._rows), _ROWS_A_WRITE))]
        return self._sending
