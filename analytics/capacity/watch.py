"""Continuous validation for the running service: N+1 headroom, and drift since ECN was tuned, at a bounded cost."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import BaseModel

from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.ingest.store import Store
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.tables import DEVICES, LINKS, PORTS, QUEUES
from fabricscope.model.units import SECOND, format_duration

log = logging.getLogger(__name__)

N1_HEADROOM, N1_UNKNOWN, ECN_DRIFT = "n1_headroom", "n1_unknown", "ecn_drift"
# The watch rests this many times as long as it worked, so that a large fabric does not starve the pipeline.
_REST = 9
# The first result may have had to compile, which says nothing about how long the next will take.
_COMPILING_S = 60
# From this size a check has a process of its own, so that it holds up no alert and gives its memory back.
APART_FROM_PORTS = 16_384
# About what such a check takes. The watch rests before the first too, while the service has most to do.
_SECONDS_A_PORT = 1e-5
# Polars and Arrow each keep freed memory for a while, which the other then cannot use.
_FREE_AT_ONCE = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0", "MIMALLOC_PURGE_DELAY": "0"}


@dataclass(frozen=True)
class Outlook:
    n1_utilization: float | None = None
    n1_worst_failure: str | None = None
    advisories: dict[str, str] = field(default_factory=dict)


class Request(BaseModel):
    store: str
    settings: CapacitySettings
    before: Outlook


class Answer(BaseModel):
    outlook: Outlook = Outlook()
    problems: list[str] = []


class _Apart:
    """A check in another process. It ends by itself within `max_cpu`, also if the service is killed."""

    def __init__(self, request: Request) -> None:
        self._answer, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._max_cpu_ns = request.settings.max_cpu
        with tempfile.TemporaryFile() as question:
            question.write(request.model_dump_json().encode())
            question.seek(0)
            command = sys.executable, "-P", "-m", "fabricscope.analytics.capacity.outlook"
            self.process = subprocess.Popen(
                command, stdin=question, stdout=self._answer, stderr=self._errors, env=os.environ | _FREE_AT_ONCE
            )

    def answer(self) -> Answer:
        with self._answer as answer, self._errors as errors:
            answer.seek(0)
            errors.seek(0)
            if (status := self.process.wait()) == -signal.SIGPROF:
                problem = (
                    f"N+1 headroom and ECN drift are unknown: a check was stopped after capacity.max_cpu, which is "
                    f"{format_duration(self._max_cpu_ns)}. Raise it, or run `fabricscope whatif` on another machine"
                )
                return Answer(problems=[problem])
            if status:
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise FabricscopeError(f"its process ended with status {status}: {said or 'it may be out of memory'}")
            return Answer.model_validate_json(answer.read())

    def stop(self) -> None:
        with self._answer, self._errors, self.process:
            self.process.kill()


class CapacityWatch:
    """A check in a process of its own holds `room`, and waits for other work that takes much memory to give it up."""

    def __init__(
        self,
        store: Store,
        settings: CapacitySettings,
        clock: Callable[[], float] = time.monotonic,
        room: threading.Semaphore | None = None,
    ) -> None:
        self._store, self._settings, self._clock, self._room = store, settings, clock, room or threading.Semaphore()
        self._outlook = Outlook()
        self._created = self._started = self._due = clock()
        self._versions: list[int | None] = []
        self._problems: list[str] = []
        self._apart: _Apart | None = None
        self._excused_s, self._has_input = _COMPILING_S, False

    def check(self) -> Outlook:
        """Cheap to call often: it works only when it is due and the store has changed. Unknown stays None."""
        if self._apart and self._apart.process.poll() is not None:
            apart, self._apart = self._apart, None
            self._room.release()
            self._conclude(apart.answer)
        elif self._settings.enabled and not self._apart and self._clock() >= self._due:
            versions = [self._store.version(table.name) for table in (LINKS, DEVICES, PORTS, QUEUES)]
            if versions != self._versions:
                self._begin(versions)
        return self._outlook

    def close(self) -> None:
        if self._apart:
            self._apart.stop()
            self._apart = None
            self._room.release()

    def _begin(self, versions: list[int | None]) -> None:
        files, settings = self._store.tables[LINKS.name].files(), self._settings
        ports = 2 * int(files["num_records"].sum()) if files.height else 0
        self._has_input = ports > 0 and any(self._store.time_range(table.name) for table in (PORTS, QUEUES))
        if APART_FROM_PORTS <= ports <= settings.max_ports:
            self._due = self._created + _REST * _SECONDS_A_PORT * ports
            if self._clock() < self._due or not self._room.acquire(blocking=False):
                return
        self._started, self._versions, before = self._clock(), versions, self._outlook
        if ports > settings.max_ports:
            problem = (
                f"N+1 headroom and ECN drift are not checked: the topology lists {ports:,} ports, and "
                f"capacity.max_ports is {settings.max_ports:,}. Raise it where 1 GB a million ports can be spared"
            )
            self._conclude(lambda: Answer(problems=[problem]))
        elif ports >= APART_FROM_PORTS:
            self._excused_s = 0
            try:
                self._apart = _Apart(Request(store=self._store.location, settings=settings, before=before))
            except BaseException:
                self._room.release()
                raise
        else:
            from fabricscope.analytics.capacity.outlook import look

            self._conclude(lambda: look(self._store, settings, before))

    def _conclude(self, work: Callable[[], Answer]) -> None:
        # If the work fails, the last figure must not stand as if it were fresh, and the watch rests all the same.
        self._outlook, versions, self._versions = Outlook(), self._versions, []
        try:
            answer = work()
            self._outlook, self._versions = answer.outlook, versions
        finally:
            worked = self._clock() - self._started
            if self._outlook.n1_worst_failure is not None:
                worked, self._excused_s = worked - self._excused_s, 0
            self._due = self._clock() + max(self._settings.interval / SECOND, _REST * worked)
        # A store without links or counters yet is no news.
        problems = answer.problems if self._has_input else []
        for problem in problems:
            if problem not in self._problems:
                log.warning("%s", problem)
        self._problems = problems
