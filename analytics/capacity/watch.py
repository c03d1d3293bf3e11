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

from fabricscope.analytics.capacity.outlook import Answer, Outlook, Request
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.ingest.store import Store
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.tables import DEVICES, LINKS, PORTS, QUEUES
from fabricscope.model.units import SECOND, format_duration

log = logging.getLogger(__name__)

# The watch rests this many times as long as it worked, so that a large fabric does not starve the pipeline.
_REST = 9
# The first result may have had to compile, which says nothing about how long the next will take.
_COMPILING_S = 60
# About what a check takes. The watch rests before the first too, while the service has most to do.
_SECONDS_TO_START, _SECONDS_A_PORT = 0.5, 1e-5
# Polars and Arrow each keep freed memory for a while, which the other then cannot use.
_FREE_AT_ONCE = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0", "MIMALLOC_PURGE_DELAY": "0"}


class _Apart:
    """A check in another process, so that it holds up no alert, and gives its memory back.

    It ends by itself within `max_cpu`, also if the service is killed.
    """

    def __init__(self, request: Request) -> None:
        self._answer, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._max_cpu_ns = request.settings.max_cpu
        with tempfile.TemporaryFile() as question:
            question.write(request.model_dump_json().encode())
            question.seek(0)
            command = sys.executable, "-P", "-m", "fabricscope.analytics.capacity.check"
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
    """A check holds `room`, and waits for other work that takes much memory to give it up."""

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
        self._excused_s = _COMPILING_S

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
        self._started, self._due = self._clock(), self._created + _REST * (_SECONDS_TO_START + _SECONDS_A_PORT * ports)
        if not ports or not any(self._store.time_range(table.name) for table in (PORTS, QUEUES)):
            self._conclude(Answer)
        elif ports > settings.max_ports:
            problem = (
                f"N+1 headroom and ECN drift are not checked: the topology lists {ports:,} ports, and "
                f"capacity.max_ports is {settings.max_ports:,}. Raise it where 1 GB a million ports can be spared"
            )
            self._conclude(lambda: Answer(problems=[problem]))
        elif self._started >= self._due and self._room.acquire(blocking=False):
            try:
                self._apart = _Apart(Request(store=self._store.location, settings=settings, before=self._outlook))
            except BaseException:
                self._room.release()
                raise
            self._versions = versions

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
        for problem in answer.problems:
            if problem not in self._problems:
                log.warning("%s", problem)
        self._problems = answer.problems
