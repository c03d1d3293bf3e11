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

import polars as pl

from fabricscope.analytics.capacity.outlook import Answer, LinkNews, Outlook, Request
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
_SECONDS_TO_START, _SECONDS_A_PORT = 0.5, 4e-6
# A switch's links are heard of over a whole poll. A check waits for them to settle, for up to this many intervals.
_MOST_SETTLING = 3
WHOLE = pl.DataFrame(schema={"device": pl.String, "port": pl.String, "gbps": pl.Float64})
CHECK = sys.executable, "-P", "-m", "fabricscope.analytics.capacity.check"
# Polars and Arrow each keep freed memory for a while, which the other then cannot use.
FREE_AT_ONCE = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0", "MIMALLOC_PURGE_DELAY": "0"}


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
            self.process = subprocess.Popen(
                CHECK, stdin=question, stdout=self._answer, stderr=self._errors, env=os.environ | FREE_AT_ONCE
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
    """A routine check waits for its turn, and for other work that takes much memory to give up the `room`.

    One after a change of the links waits for neither, and takes the place of a routine one that is under way.
    """

    def __init__(
        self,
        store: Store,
        settings: CapacitySettings,
        clock: Callable[[], float] = time.monotonic,
        room: threading.Semaphore | None = None,
    ) -> None:
        self._store, self._settings, self._clock, self._room = store, settings, clock, room or threading.Semaphore()
        self._outlook = Outlook()
        self._created = self._started = self._ended = self._due = clock()
        self._versions: list[int | None] = []
        self._problems: list[str] = []
        self._apart: _Apart | None = None
        self._first, self._routine, self._has_room = True, False, False
        self._excused_s = _COMPILING_S
        self._broken = self._checked = WHOLE
        self._cabling = store.version(LINKS.name)
        self._changes: tuple[float, float] | None = None
        """When the first and the last came that no check has seen."""

    def check(self, broken: pl.DataFrame = WHOLE) -> Outlook:
        """Cheap to call often: it works only when it is due and something has changed. Unknown stays None.

        `broken` has the `device` and `port` of the links that are down or slow, and the `gbps` that they run at.
        """
        if not self._settings.enabled:
            return self._outlook
        if self._apart and self._apart.process.poll() is not None:
            self._conclude(self._take(self._apart).answer)
        if (urgent := self._follow_links(broken)) and self._routine:
            self.close()
        if not self._apart and (urgent or self._clock() >= self._due):
            versions = [self._store.version(table.name) for table in (LINKS, DEVICES, PORTS, QUEUES)]
            if urgent or versions != self._versions:
                self._begin(versions, urgent)
        return self._outlook

    def close(self) -> None:
        if self._apart:
            self._take(self._apart).stop()

    def _follow_links(self, broken: pl.DataFrame) -> bool:
        """Whether they have changed, and it is time to check."""
        now, interval_s, cabling = self._clock(), self._settings.interval / SECOND, self._store.version(LINKS.name)
        if cabling != self._cabling or not broken.equals(self._broken):
            self._broken, self._cabling, self._changes = (
                broken,
                cabling,
                (self._changes[0] if self._changes else now, now),
            )
        if self._changes is None or now < self._ended + interval_s:
            return False
        return now >= min(self._changes[0] + _MOST_SETTLING * interval_s, self._changes[1] + interval_s)

    def _take(self, apart: _Apart) -> _Apart:
        if self._has_room:
            self._room.release()
        self._apart, self._has_room = None, False
        return apart

    def _begin(self, versions: list[int | None], urgent: bool) -> None:
        files, settings = self._store.tables[LINKS.name].files(), self._settings
        ports = 2 * int(files["num_records"].sum()) if files.height else 0
        self._started, self._due = self._clock(), self._created + _REST * (_SECONDS_TO_START + _SECONDS_A_PORT * ports)
        if not ports or not any(map(self._has_two_polls, (PORTS.name, QUEUES.name))):
            self._conclude(Answer)
        elif ports > settings.max_ports:
            problem = (
                f"N+1 headroom and ECN drift are not checked: the topology lists {ports:,} ports, and "
                f"capacity.max_ports is {settings.max_ports:,}. Raise it where 0.3 GB a million ports can be spared"
            )
            self._conclude(lambda: Answer(problems=[problem]))
        elif urgent or self._started >= self._due:
            request = Request(store=self._store.location, settings=settings, before=self._outlook, news=self._news())
            if (has_room := self._room.acquire(blocking=False)) or urgent:
                try:
                    self._apart = _Apart(request)
                except BaseException:
                    if has_room:
                        self._room.release()
                    raise
                # To the first check every broken link is news, though it may have been so for weeks.
                self._routine, self._first = self._first or not urgent, False
                self._has_room, self._versions = has_room, versions
                self._checked, self._changes = self._broken, None

    def _has_two_polls(self, table: str) -> bool:
        """Until then, some ports have no rate."""
        times, intervals = self._store.time_range(table), self._store.tables[table].bounds("interval_ns")
        return bool(times and intervals and times[1] - times[0] >= 2 * intervals[0])

    def _news(self) -> list[LinkNews]:
        mended = self._checked.filter(gbps=0).drop("gbps").join(self._broken, ["device", "port"], "anti")
        return pl.concat([self._broken, mended], how="diagonal").rows()

    def _conclude(self, work: Callable[[], Answer]) -> None:
        # If the work fails, the last figure must not stand as if it were fresh, and the watch rests all the same.
        self._outlook, versions, self._versions = Outlook(), self._versions, []
        try:
            answer = work()
            self._outlook, self._versions = answer.outlook, versions
        finally:
            self._ended = self._clock()
            worked = self._ended - self._started
            if self._outlook.n1_worst_failure is not None:
                worked, self._excused_s = worked - self._excused_s, 0
            self._due = self._ended + max(self._settings.interval / SECOND, _REST * worked)
        for problem in answer.problems:
            if problem not in self._problems:
                log.warning("%s", problem)
        self._problems = answer.problems
