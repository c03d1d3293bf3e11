"""Keeps a store that is written every few seconds quick to read, small, rolled up, and within its retention."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from deltalake.exceptions import CommitFailedError
from pydantic import Field, model_validator

from fabricscope.ingest.store.maintenance import compaction, expiry, settling
from fabricscope.ingest.store.maintenance.periods import Periods, Span
from fabricscope.ingest.store.maintenance.port_states import PortStates
from fabricscope.ingest.store.maintenance.rollups import Rolled
from fabricscope.ingest.store.maintenance.table_files import EXPIRED, File, TableFiles, rows_in
from fabricscope.ingest.store.store import Store
from fabricscope.model.derived_tables import ROLLUPS, TAILS
from fabricscope.model.errors import UnavailableError
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.tables import PORTS, REJECTS, TABLES
from fabricscope.model.units import HOUR, MINUTE, SECOND

# Beside a service, each table merges no more than this in a round, so that its cost is bounded at any rate.
MERGED_ROWS_A_ROUND = 2_000_000
# A period that nothing has been written to for this long is unlikely to change again.
QUIET_NS = 2 * MINUTE
# Queries of this much of the newest data never meet a settled hour.
RECENT_NS = HOUR
# Older rows are written only from a backlog, which leaves no pause. Hours of it can go by in minutes.
_QUIET_IN_A_BACKLOG_NS = 10 * SECOND
# A period is rolled up again no sooner than this for each of its rows, which is several times what that takes.
_REST_NS_A_ROW = 2_000
# After this long no further hour of a table is begun, so that the next round and the other tables get their turn.
_SETTLING_A_ROUND_NS = 20 * SECOND
_VACUUM_EVERY_NS = 10 * MINUTE


class MaintenanceSettings(Settings):
    retention: Duration | None = Field(None, gt=0)
    """How long samples, collectives and rejects are kept; by default for ever."""
    rollup_period: Duration | None = Field(HOUR, gt=0)
    """The time that one row of `queue_rollups` and `port_rollups` covers. `null` makes no roll-ups."""
    rollup_retention: Duration | None = Field(None, gt=0)
    """How long roll-ups, `tails` and past placements are kept; by default for ever."""
    incident_retention: Duration | None = Field(None, gt=0)
    """How long resolved incidents and past silences are kept; by default for ever."""

    @model_validator(mode="after")
    def _rollups_outlive_samples(self) -> Self:
        if self.rollup_retention and self.rollup_retention < (self.retention or math.inf):
            raise ValueError("rollup_retention needs a retention that is no longer: roll-ups outlive their samples")
        return self


class _StoppedError(Exception):
    pass


class StoreMaintenance:
    """Safe beside writers, readers and another like it: every step is one commit, and may be lost or repeated.

    With `thorough`, a round does all there is to do. Without, it waits for periods to go quiet and limits its work.
    Rolling up and settling take much memory, so they are left for a later round while other such work holds `room`.
    Only a roll-up that holds up expiry is not.
    """

    def __init__(
        self,
        store: Store,
        settings: MaintenanceSettings,
        thorough: bool = False,
        clock: Callable[[], int] = time.time_ns,
        room: threading.Semaphore | None = None,
    ) -> None:
        self._room = room or threading.Semaphore()
        self._store, self._settings, self._thorough, self._clock = store, settings, thorough, clock
        self._period_ns = settings.rollup_period or HOUR
        self._vacuumed_ns = 0
        self._stop = threading.Event()
        self._done: dict[str, Counter[str]] = {}
        self._newest: dict[str, int] = {}
        self._failures: list[UnavailableError] = []

    def round(self) -> dict[str, Counter[str]]:
        """Both kinds of work. Returns what was done, by table."""
        return self._run(threading.Event(), self._retain, self._pack)

    def retain(self, stop: threading.Event) -> None:
        """Rolls up, expires and frees space: what keeps a store within its limits. It ends early once `stop` is set."""
        self._run(stop, self._retain)

    def pack(self, stop: threading.Event) -> None:
        """Settles and merges, which can take many minutes, and can wait."""
        self._run(stop, self._pack)

    def _run(self, stop: threading.Event, *steps: Callable[[], None]) -> dict[str, Counter[str]]:
        self._stop, self._failures, self._newest = stop, [], {}
        self._done = {name: Counter() for name in self._store.tables}
        with suppress(_StoppedError):
            for step in steps:
                step()
        if self._failures:
            raise self._failures[0]
        return {name: +done for name, done in self._done.items() if +done}

    def _retain(self) -> None:
        # Space comes first, since on a full disk nothing else can be written.
        self._vacuum()
        self._for_each_table(self._keep)
        self._forget()

    def _pack(self) -> None:
        self._for_each_table(self._tighten)

    def _for_each_table(self, work: Callable[[TableFiles, Periods, Rolled | None], None]) -> None:
        for name, folder in self._store.tables.items():
            with self._attempt(), folder.explained():
                folder.upgrade()
                if folder.version() is None or name in (rollup.name for rollup in ROLLUPS.values()):
                    continue
                rolled = None
                if rollup := ROLLUPS.get(name):
                    (target := self._store.tables[rollup.name]).identity()
                    rolled = Rolled(rollup, TableFiles(target))
                table = TableFiles(folder, "received_ns" if name == REJECTS.name else None)
                work(table, Periods(self._period_ns, rolled.files if rolled else ()), rolled)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """A writer that got there first is no fault, and one damaged table must not hold up the others."""
        self._check()
        try:
            yield
        except CommitFailedError:
            pass
        except UnavailableError as error:
            self._failures.append(error)

    def _check(self) -> None:
        if self._stop.is_set():
            raise _StoppedError

    def _keep(self, table: TableFiles, periods: Periods, rolled: Rolled | None) -> None:
        name, settings = table.folder.table.name, self._settings
        unsplit_ns = self._split(table, periods)
        newest_ns = expiry.newest_believable(table.files.values(), self._clock())
        table.files = {path: file for path, file in table.files.items() if (file.last_ns or 0) < unsplit_ns}
        if name in TABLES and newest_ns is not None:
            self._newest[name] = newest_ns
        retention_ns = settings.rollup_retention if name == TAILS.name else settings.retention
        # Rejects are timed by the wall clock, and may stop coming.
        latest_ns = self._clock() if name == REJECTS.name else newest_ns
        cutoff_ns = latest_ns - retention_ns if retention_ns and latest_ns else 0
        making = rolled if settings.rollup_period else None
        if making:
            self._roll_up(table, periods, making, newest_ns or 0, cutoff_ns)
        if name == PORTS.name:
            cutoff_ns = self._keep_states(cutoff_ns)
        if table.time and retention_ns:
            self._expire(table, periods, making, cutoff_ns, self._clock() - retention_ns)
        if rolled and settings.rollup_retention and newest_ns:
            self._expire_rollups(rolled, periods.group(table.files.values()), newest_ns - settings.rollup_retention)

    def _tighten(self, table: TableFiles, periods: Periods, _: Rolled | None) -> None:
        newest_ns = expiry.newest_believable(table.files.values(), self._clock()) or 0
        unsplit = [table.files.pop(file.path).first_ns or 0 for file in compaction.straddlers(table, periods)]
        if table.folder.table.shape == "samples" and newest_ns:
            before_ns = math.inf if self._thorough else newest_ns - RECENT_NS
            self._settle(table, periods, newest_ns, min([before_ns, *unsplit]))
        self._merge(table, periods, newest_ns)

    def _split(self, table: TableFiles, periods: Periods) -> float:
        """Returns the time before which no file straddles. A writer may be replacing the newest as they are split."""
        unsplit_ns = math.inf
        for file in compaction.straddlers(table, periods):
            self._check()
            try:
                compaction.split(table, file, periods)
                self._done[table.folder.table.name]["files_split"] += 1
            except CommitFailedError:
                unsplit_ns = min(unsplit_ns, periods.around(file.first_ns or 0).start_ns)
        return unsplit_ns

    def _roll_up(self, table: TableFiles, periods: Periods, rolled: Rolled, newest_ns: int, cutoff_ns: int) -> None:
        for span, files in periods.group(table.files.values()).items():
            if span is None or rolled.reflects(span, files):
                continue
            rest_ns = _REST_NS_A_ROW * rows_in(files)
            rested = all(self._clock() - file.written_ns >= rest_ns for file in rolled.files.get(span, []))
            last_chance = span.end_ns <= cutoff_ns and not table.has_expired(span.start_ns)
            if self._thorough or last_chance or (rested and self._is_quiet(files, span.end_ns, newest_ns)):
                with self._room_for(last_chance) as free:
                    if free:
                        rolled.roll_up(span, table, files, self._check)
                        self._done[table.folder.table.name]["periods_rolled_up"] += 1

    def _keep_states(self, cutoff_ns: int) -> int:
        """Returns the time up to which samples can expire without a port's state being lost."""
        states = PortStates(self._store)
        urgent = self._thorough or states.lacking_from_ns < cutoff_ns
        if urgent or states.is_due:
            with self._room_for(urgent) as free:
                if free:
                    states.take_in(self._check, everything=self._thorough)
        return min(cutoff_ns, states.lacking_from_ns)

    def _settle(self, table: TableFiles, periods: Periods, newest_ns: int, before_ns: float) -> None:
        """The newest first: if there is not time for all, they are the ones that stay longest."""
        until_ns = self._clock() + _SETTLING_A_ROUND_NS
        timed = [files for span, files in periods.group(table.files.values()).items() if span]
        for run in (run for files in reversed(timed) for run in settling.worth_settling(files, before_ns)):
            if self._thorough or (self._clock() < until_ns and self._is_quiet(run, run[0].first_ns or 0, newest_ns)):
                with self._attempt(), table.folder.explained(), self._room_for() as free:
                    if free:
                        settling.settle(table, run, newest_ns, self._check)
                        self._done[table.folder.table.name]["rows_settled"] += rows_in(run)

    def _is_quiet(self, files: list[File], end_ns: int, newest_ns: int) -> bool:
        quiet_ns = self._clock() - max(file.written_ns for file in files)
        if end_ns > newest_ns:
            return quiet_ns >= max(QUIET_NS, self._period_ns)
        return quiet_ns >= (_QUIET_IN_A_BACKLOG_NS if end_ns <= newest_ns - RECENT_NS else QUIET_NS)

    @contextmanager
    def _room_for(self, anyway: bool = False) -> Iterator[bool]:
        """Whether work that takes much memory may go ahead."""
        held = self._room.acquire(blocking=False)
        try:
            yield held or anyway
        finally:
            if held:
                self._room.release()

    def _expire(
        self, table: TableFiles, periods: Periods, rolled: Rolled | None, cutoff_ns: int, written_before_ns: int
    ) -> None:
        """Whole periods go, so nothing is rewritten. Rows without a time go by when they were written."""
        old: list[File] = []
        through_ns = 0
        for span, files in periods.group(table.files.values()).items():
            if span is None:
                old += [file for file in files if file.untimed == file.rows and file.written_ns < written_before_ns]
            elif span.end_ns <= cutoff_ns and (rolled is None or rolled.reflects(span, files)):
                old, through_ns = old + files, span.end_ns
        if old:
            table.swap(old, [], {EXPIRED: through_ns})
            self._done[table.folder.table.name]["rows_expired"] += rows_in(old)

    def _expire_rollups(self, rolled: Rolled, sampled: dict[Span | None, list[File]], cutoff_ns: int) -> None:
        spans = [span for span in rolled.files if span.end_ns <= cutoff_ns and span not in sampled]
        if old := [file for span in spans for file in rolled.files[span]]:
            rolled.table.swap(old, [], {EXPIRED: max(spans).end_ns})
            self._done[rolled.table.folder.table.name]["rows_expired"] += rows_in(old)

    def _merge(self, table: TableFiles, periods: Periods, newest_ns: int) -> None:
        allowance = math.inf if self._thorough else MERGED_ROWS_A_ROUND
        for files in compaction.worth_merging(table, periods, newest_ns):
            if (allowance := allowance - rows_in(files)) < 0:
                return
            self._check()
            with suppress(CommitFailedError):
                compaction.merge(table, files)
                self._done[table.folder.table.name]["files_merged"] += len(files)

    def _forget(self) -> None:
        settings, newest_ns = self._settings, max(self._newest.values(), default=0)
        if settings.rollup_retention:
            with self._attempt():
                expiry.forget_placements(self._store, newest_ns - settings.rollup_retention)
        if settings.incident_retention:
            with self._attempt():
                expiry.forget_incidents(self._store, newest_ns - settings.incident_retention)

    def _vacuum(self) -> None:
        if self._thorough or self._clock() - self._vacuumed_ns >= _VACUUM_EVERY_NS:
            self._vacuumed_ns = self._clock()
            for folder in self._store.tables.values():
                with self._attempt():
                    folder.maintain(partial(expiry.vacuum, folder, now_ns=time.time_ns()))
