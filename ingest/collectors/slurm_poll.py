"""Follows Slurm's jobs by running its commands. It changes nothing there."""

import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace

from pydantic import BaseModel

from fabricscope.ingest.collectors.polled import Polled
from fabricscope.ingest.readers.formats.slurm_jobs import Lines, scontrol_runs, table_runs
from fabricscope.ingest.readers.schedulers.runs import Run, add_rows, numbered
from fabricscope.ingest.readers.schedulers.slurm_fields import SACCT_FIELDS
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.model.errors import FabricscopeError, UnavailableError
from fabricscope.model.schema import Batch
from fabricscope.model.units import MINUTE, SECOND

_CURSOR = "slurm"
_SACCT = ("sacct", "-a", "-X", "-D", "-P", "-o", SACCT_FIELDS)
# The accounts lag behind the controller.
_OVERLAP_NS = 10 * MINUTE
_JOBS_A_COMMAND = 1000


class Cursor(BaseModel):
    polled_ns: int
    running: list[Run] = []
    counts_gpus: bool = False


class SlurmPoll:
    def __init__(self, settings: ReaderSettings, store: Store) -> None:
        self._settings, self._store = settings.slurm, store
        self.interval_ns = self._settings.poll_interval
        self._cursor = store.load(_CURSOR, Cursor) or Cursor(polled_ns=time.time_ns())
        self._polled = Polled(settings, str(self._settings.source))
        self._listed: set[Run] = set()
        """As the last poll had them."""

    def new_rows(self) -> Iterator[Batch]:
        now_ns = time.time_ns()
        try:
            listed, runs = self._from_sacct(now_ns) if self._settings.source == "sacct" else self._from_scontrol(now_ns)
        except FabricscopeError as error:
            self._polled.failed("Slurm", error)
            return
        self._polled.answered("Slurm")
        counts_gpus = self._cursor.counts_gpus or any(run.gpus for run in runs)
        add_rows(self._polled.reading, runs, counts_gpus)
        yield self._polled.take()
        changed = {run.job for run in runs}
        running = [run for run in self._cursor.running if run.job not in changed]
        running += [run for run in runs if run.end_ns is None]
        self._listed, self._cursor = listed, Cursor(polled_ns=now_ns, running=running, counts_gpus=counts_gpus)
        self._store.save(_CURSOR, self._cursor)

    def _from_sacct(self, now_ns: int) -> tuple[set[Run], list[Run]]:
        """A job that has changed is asked for by itself, as only all its starts tell the number of the latest."""
        back_s = (max(0, now_ns - self._cursor.polled_ns) + _OVERLAP_NS) // SECOND
        listed = set(table_runs(self._lines(*_SACCT, "-S", f"now-{back_s}", "-E", "now"), self._polled.reading))
        jobs, runs = sorted(self._changed(listed)), list[Run]()
        for start in range(0, len(jobs), _JOBS_A_COMMAND):
            some = ",".join(jobs[start : start + _JOBS_A_COMMAND])
            runs += table_runs(self._lines(*_SACCT, "-j", some), self._polled.reading)
        return listed, self._with_the_vanished(set(jobs), runs, now_ns)

    def _from_scontrol(self, now_ns: int) -> tuple[set[Run], list[Run]]:
        """A job that is completing has ended, and lists only the nodes on which it is still being stopped."""
        runs = scontrol_runs(self._lines("scontrol", "-a", "show", "job"), self._polled.reading)
        listed = {run for run in runs if run.state != "COMPLETING"}
        jobs = self._changed(listed)
        return listed, self._with_the_vanished(jobs, [run for run in listed if run.job in jobs], now_ns)

    def _changed(self, listed: set[Run]) -> set[str]:
        unlisted = {run.job for run in self._cursor.running} - {run.job for run in listed}
        return unlisted | {run.job for run in listed - self._listed}

    def _with_the_vanished(self, jobs: set[str], runs: list[Run], now_ns: int) -> list[Run]:
        """The controller forgets a start once the job is requeued, and a job some minutes after its end."""
        still_there = {run.job for run in runs}
        before = [
            run if run.job in still_there else replace(run, end_ns=now_ns, state="ENDED")
            for run in self._cursor.running
            if run.job in jobs
        ]
        return numbered([*before, *runs])

    def _lines(self, *command: str) -> Lines:
        whole = [*self._settings.prefix, "env", "SLURM_TIME_FORMAT=%s", *command]
        try:
            done = subprocess.run(
                whole, stdin=subprocess.DEVNULL, capture_output=True, timeout=self._settings.timeout / SECOND
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError(f"{command[0]} did not finish within readers.slurm.timeout") from None
        except OSError as error:
            raise UnavailableError(f"cannot run {whole[0]}: {error.strerror}") from None
        said = done.stderr.decode(errors="replace").strip()
        if done.returncode or "error:" in said:
            hint = "; set readers.slurm.source to scontrol" if "storage is disabled" in said else ""
            raise UnavailableError(f"{command[0]} failed: {said[-300:] or f'exit status {done.returncode}'}{hint}")
        return enumerate(done.stdout.decode(errors="replace").split("\n"), 1)
