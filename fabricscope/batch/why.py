"""Why a job was slow, hung or died. Files are diagnosed in a store of their own, so that asking changes nothing."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import polars as pl

from fabricscope.analytics.sql.window import LATEST_NS, Window
from fabricscope.analytics.views.incidents import in_window, jobs_of
from fabricscope.analytics.why.answer import Answer
from fabricscope.analytics.why.blows import SLACK_NS, is_of_a_job
from fabricscope.analytics.why.records import ALWAYS, Records
from fabricscope.analytics.why.run import Run
from fabricscope.analytics.why.verdict import explain
from fabricscope.batch import replay
from fabricscope.batch.analysis import analyze_batches, analyze_files
from fabricscope.batch.reconciling import is_same_fault
from fabricscope.batch.recordings import Recording
from fabricscope.config import Config, load_config
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.readers.formats.history import location_of
from fabricscope.ingest.readers.prometheus.servers import url_of
from fabricscope.ingest.readers.time_range import period_of
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import Analysed, Span, analyses, joined
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident
from fabricscope.model.tables import DEVICES, EVENTS, LINKS
from fabricscope.model.units import HOUR, MINUTE
from fabricscope.recorder import STATIC

Progress = Callable[[int, int | None], None]

# Detectors learn what is normal from the time before a fault.
_BEFORE_NS = 15 * MINUTE
_JOBS_SHOWN = 8
_OF_FILES = ("device", "interface", "time")


def why(
    paths: str | Path | Sequence[str | Path] = (),
    *,
    store: str | Path | None = None,
    job: str | None = None,
    topology: str | Path | None = None,
    config: str | Path | None = None,
) -> Answer:
    """Explains one job, as `fabricscope why` does, from files and Prometheus URLs, from a store, or from both."""
    listed = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    return why_from(listed, store, job, Path(topology) if topology else None, load_config(config))


def why_from(
    paths: list[Path],
    store: str | Path | None,
    job: str | None,
    topology: Path | None,
    config: Config,
    progress: Progress = lambda done, total: None,
) -> Answer:
    kept = [Store.open(one) for one in dict.fromkeys(filter(None, [store, *map(location_of, paths)]))]
    files, urls = [one for one in paths if not location_of(one) and not url_of(one)], list(filter(url_of, paths))
    if not (kept or paths):
        raise InputError("give a job's log, a folder of logs or dumps, a Prometheus URL, or --store DIR")
    low_ns, high_ns = period_of(config.readers)
    window = ALWAYS if low_ns is high_ns is None else Window(low_ns or 0, high_ns or LATEST_NS)
    # Without a range, a server is asked for the job's own time, which has to be found first.
    if urls and (window is not ALWAYS or not (files or kept)):
        files, urls = [one for one in paths if not location_of(one)], []
    with tempfile.TemporaryDirectory(prefix="fabricscope-why-") as folder:
        inquiry = _Inquiry(Path(folder), kept, window, config, progress)
        if files or topology:
            inquiry.read(files or [Path(str(topology))], topology, config)
        if files and job:
            inquiry.name_job(job, files)
        chosen, others = inquiry.choose(job, required=not urls)
        if urls:
            inquiry.ask(urls, chosen)
            chosen, others = (chosen, others) if chosen and not job else inquiry.choose(job)
        answer = explain(inquiry.diagnosed_together(chosen), chosen)
    return answer.model_copy(update={"other_jobs": others, "notes": inquiry.notes})


class _Inquiry:
    def __init__(self, folder: Path, kept: list[Store], window: Window, config: Config, progress: Progress) -> None:
        self._folders: Iterator[Path] = (folder / str(number) for number in count())
        self._kept, self._window, self._config, self._progress = kept, window, config, progress
        self._read: list[Store] = []
        self.notes: list[str] = []

    def read(self, paths: list[Path], topology: Path | None, config: Config) -> None:
        store = Store.create(next(self._folders))
        # With the cabling, the names in text are matched to those that the others use.
        for name in (LINKS.name, DEVICES.name) if (self._kept or self._read) and not topology else ():
            store.upsert(name, self._records().static(name))
        analysis = analyze_files(paths, topology, store.location, config, progress=self._progress)
        self.notes += analysis.notes
        if rejected := analysis.rows.get("rejects"):
            self.notes.append(f"Rows that could not be used: {rejected:,}. `fabricscope inspect` says why.")
        self._read.append(store)

    def name_job(self, job: str, paths: list[Path]) -> None:
        """A log that does not name its job has been given its folder's name, and `job` is the real one."""
        own = Records(self._read, [])
        if len(own.jobs) != 1 or own.job_called(job) or not _is_a_folder_name(own.jobs[0], paths):
            return
        inputs, store = open_inputs([self._read[0].location]), Store.create(next(self._folders))
        named = pl.col("job").replace(own.jobs[0], job)
        batches = (
            {name: rows.with_columns(named) if "job" in rows.columns else rows for name, rows in batch.items()}
            for part in ([inputs.static], inputs.batches())
            for batch in part
        )
        analyze_batches(batches, self._config, store)
        self._read = [store]

    def choose(self, job: str | None, required: bool = True) -> tuple[str | None, list[str]]:
        """The job, and the others that could have been meant. Files that tell of jobs are about those."""
        records = self._records()
        if job is None:
            own = self._read and Records(self._read, _incidents(self._read), self._window).jobs
            jobs = records.own_first(own or records.jobs)
            return next(iter(jobs), None), jobs[1:]
        if (found := records.job_called(job)) or not records.jobs or not required:
            return found or job, []
        more = len(records.jobs) - _JOBS_SHOWN
        known = ", ".join(records.jobs[:_JOBS_SHOWN]) + f" and {more:,} more" * (more > 0)
        raise InputError(f"the data has no job {job!r}. It has {known}")

    def ask(self, urls: list[Path], job: str | None) -> None:
        run, troubles = Run(self._records(), job), self._troubles(job)
        spans, readers = self._spans(run, troubles), self._config.readers
        # A scheduler's list ends with the start of a job that is still running.
        if run.starts["end_ns"].has_nulls() and not troubles:
            spans = [((now_ns := time.time_ns()) - HOUR - _BEFORE_NS, now_ns)]
        if spans:
            readers = readers.model_copy(update={"from_time": str(spans[-1][0]), "to_time": str(spans[-1][1])})
        # What was said of each file is not about a server.
        readers = readers.model_copy(update={name: getattr(type(readers)(), name) for name in _OF_FILES})
        try:
            self.read(urls, None, self._config.model_copy(update={"readers": readers}))
        except InputError as error:  # the job may be older than all that the server keeps
            self.notes.append(f"The answer is without Prometheus: {error}")

    def diagnosed_together(self, job: str | None) -> Records:
        """Only a diagnosis of all sources at once can lay a timeout in one to a fault in another."""
        records = self._records()
        if len(records.stores) < 2:
            return records
        spans = self._spans(Run(records, job), self._troubles(job))
        parts = [(one, Recording(analyses(one), set())) for one in self._read]
        for store in self._kept:
            clocks = [clock for one in analyses(store) for clock in one.clocks]
            parts.append((store, Recording([Analysed(spans=spans, clocks=clocks)], set())))
        # The lines that say which rank runs where may be days older.
        seats = records.query("FROM events WHERE job = $job AND kind IN ('joined', 'address')", job=job or "")
        given = {name: records.static(name) for name in STATIC} | {EVENTS.name: seats}
        found = replay.diagnose_together(parts, given, self._config).incidents
        found = _with_stored(found, _incidents(self._kept), job, spans)
        return Records(records.stores, in_window(found, self._window), self._window)

    def _records(self) -> Records:
        stores = [*self._kept, *self._read]
        return Records(stores, in_window(_incidents(stores), self._window), self._window)

    def _troubles(self, job: str | None) -> list[Incident]:
        """Those in the files that may be this job's."""
        return [one for one in _incidents(self._read) if one.root.job in (None, job)]

    def _spans(self, run: Run, troubles: list[Incident]) -> list[Span]:
        """The times to look at again: the job's last hour, and its troubles and the files'. A store may hold months."""
        # A timeout is logged long after its cause.
        spans = [(one.start_ns, one.start_ns + HOUR) for one in troubles]
        if span := run.span:
            spans = [(a, min(b, span.end_ns)) for a, b in spans if a <= span.end_ns and b >= span.start_ns]
            spans.append((max(span.start_ns, span.end_ns - HOUR), span.end_ns))
        elif not spans:
            ends = (one.spans[-1] for store in self._read for one in analyses(store) if one.spans)
            spans = [(max(first, last - HOUR), last) for first, last in ends]
        return joined((first - _BEFORE_NS, last + SLACK_NS) for first, last in spans if first > _BEFORE_NS)


def _with_stored(found: list[Incident], stored: list[Incident], job: str | None, spans: list[Span]) -> list[Incident]:
    """A store has seen more of a long fault than `spans` hold, and the new diagnosis more of its causes and effects."""
    is_hit, kept, replaced = any(job in jobs_of(one) for one in found), list[Incident](), set[str]()
    for old in stored:
        end_ns = old.start_ns if old.kind == "hang" else old.last_seen_ns
        in_view = any(first_ns <= old.start_ns and end_ns <= last_ns for first_ns, last_ns in spans)
        twins = [one for one in found if is_same_fault(one, old)]
        says_more = any(job in jobs_of(one) for one in twins) and (in_view or job not in jobs_of(old))
        if not says_more and not (is_hit and in_view and is_of_a_job(old) and old.root.job == job):
            kept.append(old)
            replaced.update(one.id for one in twins)
    return [*(one for one in found if one.id not in replaced), *kept]


def _incidents(stores: list[Store]) -> list[Incident]:
    return [one for store in stores for one in store.incidents()]


def _is_a_folder_name(name: str, paths: list[Path]) -> bool:
    """Or whatever else a pipe was called."""
    if not all(path.is_file() or path.is_dir() for path in paths):
        return True
    return any(name in path.resolve().parts or any(one.name == name for one in path.glob("**/")) for path in paths)
