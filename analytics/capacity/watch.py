"""Continuous validation for the running service: N+1 headroom, and drift since ECN was tuned, at a bounded cost."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import polars as pl

from fabricscope.analytics.capacity.link_changes import WHOLE, LinkChanges
from fabricscope.analytics.capacity.outlook import Answer, Outlook, Request
from fabricscope.analytics.capacity.process import CheckProcess
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.ingest.store import Store
from fabricscope.model.tables import DEVICES, LINKS, PORTS, QUEUES
from fabricscope.model.units import SECOND

log = logging.getLogger(__name__)

# The watch rests this many times as long as it worked, so that a large fabric does not starve the pipeline.
_REST = 9
# The first result may have had to compile, which says nothing about how long the next will take.
_COMPILING_S = 60
# About what a check takes. The watch rests before the first too, while the service has most to do.
_SECONDS_TO_START, _SECONDS_A_PORT = 0.5, 4e-6
# Even at the lowest priority, a process keeps a core for milliseconds each time that an alert's thread wants it. So the
# long check of a large fabric gets only idle cores, unless those leave it unfinished for many times its usual length.
_LARGE_PORTS, _STARVED_AFTER = 1_000_000, 10


class CapacityWatch:
    """A routine check waits for its turn, and for other work that takes much memory to give up the `room`.

    One after a change of the links waits for neither, and takes the place of a routine one that is under way. Its
    process starts with the first change, and is asked once they have settled.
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
        self._process: CheckProcess | None = None
        self._holding, self._changes = ExitStack(), LinkChanges(settings.interval / SECOND, store.version(LINKS.name))
        self._first, self._routine, self._excused_s = True, False, _COMPILING_S
        self._patience_s = math.inf

    def check(self, broken: pl.DataFrame | None = WHOLE) -> Outlook:
        """Cheap to call often: it works only when it is due and something has changed. Unknown stays None.

        `broken` is None while a backlog is read. A check would be of the past, and would only slow the backlog.
        """
        if not self._settings.enabled:
            return self._outlook
        if (process := self._asked) and process.ended:
            self._process = None
            self._holding.close()
            self._conclude(process.answer)
        if broken is not None:
            self._follow(broken)
        elif not self._asked:
            self.close()
        return self._outlook

    @property
    def urgent(self) -> bool:
        """Whether a check that follows a change of the links is under way."""
        return self._process is not None and not self._routine

    def close(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None
        self._holding.close()

    @property
    def _asked(self) -> CheckProcess | None:
        return self._process if self._process and self._process.request else None

    def _follow(self, broken: pl.DataFrame) -> None:
        now, changes = self._clock(), self._changes
        changes.follow(broken, self._store.version(LINKS.name), now)
        starved = self._asked is not None and now >= self._started + self._patience_s
        urgent = starved or (changes.untold and now >= self._ended + self._settings.interval / SECOND)
        if starved or (urgent and self._routine and self._asked):
            self.close()
        if not self._process and (urgent or now >= self._due):
            versions = [self._store.version(table.name) for table in (LINKS, DEVICES, PORTS, QUEUES)]
            if urgent or versions != self._versions:
                self._begin(versions, urgent, starved)
        if self._process and not self._asked and changes.have_settled(now):
            self._started = now
            self._process.ask(Request(settings=self._settings, before=self._outlook, news=changes.take_news()))

    def _begin(self, versions: list[int | None], urgent: bool, starved: bool) -> None:
        files, settings = self._store.tables[LINKS.name].files(), self._settings
        ports = 2 * int(files["num_records"].sum()) if files.height else 0
        usual_s = _SECONDS_TO_START + _SECONDS_A_PORT * ports
        self._started, self._due = self._clock(), self._created + _REST * usual_s
        if not ports or not any(map(self._has_two_polls, (PORTS.name, QUEUES.name))):
            self._conclude(Answer)
        elif ports > settings.max_ports:
            problem = (
                f"N+1 headroom and ECN drift are not checked: the topology lists {ports:,} ports, and "
                f"capacity.max_ports is {settings.max_ports:,}. Raise it where 0.3 GB a million ports can be spared"
            )
            self._conclude(lambda: Answer(problems=[problem]))
        elif urgent or self._started >= self._due:
            with ExitStack() as holding:
                if self._room.acquire(blocking=False):
                    holding.callback(self._room.release)
                elif not urgent:
                    return
                self._process = CheckProcess(self._store.location)
                self._holding, self._versions = holding.pop_all(), versions
            self._patience_s = math.inf
            if ports > _LARGE_PORTS and not starved:
                self._process.keep_to_idle_cores()
                self._patience_s = _STARVED_AFTER * usual_s
            # To the first check every broken link is news, though it may have been so for weeks.
            self._routine, self._first = self._first or not urgent, False

    def _has_two_polls(self, table: str) -> bool:
        """Until then, some ports have no rate."""
        times, intervals = self._store.time_range(table), self._store.tables[table].bounds("interval_ns")
        return bool(times and intervals and times[1] - times[0] >= 2 * intervals[0])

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
