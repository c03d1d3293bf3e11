"""Diagnoses files, or any other telemetry that has an end."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from fabricscope.analytics.bandwidth_tests import BandwidthReport, review_bandwidth_tests
from fabricscope.analytics.lossless import record_lossless_queues
from fabricscope.batch.agreement import check_against_store
from fabricscope.batch.engines.base import Engine, Verdict
from fabricscope.batch.engines.local import LocalEngine
from fabricscope.batch.extent import Coverage, extend
from fabricscope.batch.notes import notes_on_analysis
from fabricscope.batch.reconciling import Rediagnosis, reconcile
from fabricscope.batch.replay import diagnose_batches
from fabricscope.config import Config, load_config
from fabricscope.ingest.event_time.clock_log import ClockLog
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.readers.formats.history import location_of
from fabricscope.ingest.readers.recorded_clocks import RecordedClocks
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import Analysed, analyses, record_earlier_rows
from fabricscope.ingest.store.maintenance.port_states import copy_states
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident, by_harm
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import BANDWIDTH_TESTS, LINKS, REJECTS, TABLES
from fabricscope.model.units import format_time
from fabricscope.recorder import Recorder

Start = Callable[[Config, Recorder, Coverage], Engine]


@dataclass(frozen=True)
class Analysis:
    incidents: list[Incident]
    """Most harmful first."""
    tails: pl.DataFrame
    """One row a job, communicator, op and size, with the columns of the `tails` table."""
    rows: dict[str, int]
    """Rows read, by table; `rejects` counts those that could not be used."""
    rejects: pl.DataFrame
    """The first few rejects. A store keeps them all."""
    detectors: dict[str, str]
    """Each detector's outcome: healthy, finding, not_enough_data or error."""
    bandwidth_tests: BandwidthReport | None
    """Slow and failed runs, if the input held nccl-tests logs."""
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "incidents": [incident.model_dump(mode="json") for incident in self.incidents],
            "tails": self.tails.to_dicts(),
            "rows": self.rows,
            "rejects": self.rejects.to_dicts(),
            "detectors": self.detectors,
            "bandwidth_tests": self.bandwidth_tests.model_dump(mode="json") if self.bandwidth_tests else None,
            "notes": self.notes,
        }


def analyze(
    paths: str | Path | Sequence[str | Path],
    *,
    topology: str | Path | None = None,
    store: str | Path | None = None,
    config: str | Path | None = None,
    engine: str = "local",
    workers: int | None = None,
) -> Analysis:
    """Diagnoses captures, foreign files and stores, as `fabricscope analyze` does. `engine` is local or ray."""
    listed = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    return analyze_files(listed, Path(topology) if topology else None, store, load_config(config), engine, workers)


def analyze_files(
    paths: list[Path],
    topology: Path | None,
    store: str | Path | None,
    config: Config,
    engine: str = "local",
    workers: int | None = None,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> Analysis:
    if engine not in ("local", "ray"):
        raise InputError(f"the engine is local or ray, not {engine!r}")
    if workers is not None and (engine != "ray" or workers < 1):
        raise InputError("--workers takes a number from 1, and needs --engine ray")
    clocks = RecordedClocks()
    inputs = open_inputs(paths, topology, config.readers, progress=progress, clocks=clocks)
    opened = Store.create(store) if store else None
    sources = [Store.open(read) for path in paths if opened and (read := location_of(path))]
    if opened and any(one.location == opened.location for one in sources):
        raise InputError(f"{store}: is also an input. Leave out --store, or name another")
    if opened:
        inputs.match_names(opened.read(LINKS.name))
    doubts = check_against_store(inputs, opened) if opened else []

    def batches() -> Iterable[Batch]:
        done = 0
        yield inputs.static
        for batch in inputs.batches():
            yield batch
            done += sum(map(len, batch.values()))
            progress(done, inputs.total_rows)

    def again() -> Iterable[Batch] | None:
        return clocks.through(batches(), correct=False) if inputs.settle_clocks() else None

    if engine == "ray":
        from fabricscope.batch.engines.on_ray import RayEngine

        # Its workers read the timed rows.
        given: Iterable[Batch] = [inputs.static, *inputs.begin()]
        start: Start = partial(RayEngine, inputs, clocks, opened, workers, progress)
    else:
        given, start = clocks.through(batches(), correct=False), _local
    analysis = _analyze(given, config, opened, start, inputs.has_text, again)
    if opened:
        copy_states(sources, opened)
    analysis.notes[:0] = inputs.notes + doubts + clocks.notes
    return analysis


def analyze_batches(batches: Iterable[Batch], config: Config, store: Store | None = None) -> Analysis:
    """`batches` come in rising event time, but for wrong clocks, and the tables without a time first."""
    clocks = RecordedClocks()
    analysis = _analyze(clocks.through(batches, correct=True), config, store, _local)
    analysis.notes.extend(clocks.notes)
    return analysis


def _analyze(
    batches: Iterable[Batch],
    config: Config,
    store: Store | None,
    start: Start,
    from_text: bool = False,
    corrected: Callable[[], Iterable[Batch] | None] = lambda: None,
) -> Analysis:
    """`corrected` gives the batches once more, if their end has shown a clock to be wrong."""
    own, described = Analysed(from_text=from_text), list[Batch]()
    if store:
        record_earlier_rows(store)
    with ExitStack() as stack:
        recorder, seen = stack.enter_context(closing(Recorder(config, store))), stack.enter_context(Coverage(own))
        running = stack.enter_context(closing(start(config, recorder, seen)))
        before = recorder.static
        for batch in batches:
            seen.note(batch)
            described.append({name: rows for name, rows in batch.items() if name in before})
            running.push(batch)
        verdict, tails = running.finish(), seen.tails()
    if second_reading := corrected():
        noted = map(partial(extend, own, ClockLog()), second_reading)
        verdict = diagnose_batches(chain([recorder.static], noted), config)
    own.devices, own.interval_ns = recorder.tally.devices, recorder.tally.interval_ns
    again, reported = list[Rediagnosis](), own.devices
    if store:
        record_lossless_queues(store, config.diagnosis.lossless_queues)
        news = _new_rows(before, recorder.static) if own.senders else concat(described)
        again = reconcile(store, config, own, verdict, news, second_reading is not None)
        verdict = _as_part_of(again, own, verdict)
        reported = reported and reported.union(*(one.devices for one in analyses(store)))
    rows, tests = recorder.tally.rows, recorder.static[BANDWIDTH_TESTS.name]
    return Analysis(
        incidents=verdict.incidents,
        tails=tails,
        rows={name: rows[name] for name in (*TABLES, REJECTS.name) if rows[name]},
        rejects=seen.rejects,
        detectors=verdict.detectors,
        bandwidth_tests=review_bandwidth_tests(tests) if rows[BANDWIDTH_TESTS.name] else None,
        notes=notes_on_analysis(recorder.topology, recorder.tally, verdict, reported, own.jobs)
        + [_told(one) for one in again],
    )


def _new_rows(before: Batch, after: Batch) -> Batch:
    return {
        name: rows.join(before[name], on=rows.columns, how="anti", nulls_equal=True)
        for name, rows in after.items()
        if rows is not before[name]
    }


def _as_part_of(again: list[Rediagnosis], own: Analysed, alone: Verdict) -> Verdict:
    """The incidents of the input's time, as the store now has them. Without samples, all that it bears on."""
    verdicts = [one.verdict for one in again if own.id in one.recording.ids or not own.senders]
    if not verdicts:
        return alone
    found = [one for verdict in verdicts for one in verdict.incidents]
    if own.spans and not own.untimed:
        first_ns, last_ns = own.spans[0][0], own.spans[-1][1]
        seen = {one.id for one in alone.incidents}
        found = [
            one for one in found if one.id in seen or (one.start_ns <= last_ns and (one.end_ns or last_ns) >= first_ns)
        ]
    return replace(verdicts[0], incidents=by_harm(found))


def _told(one: Rediagnosis) -> str:
    spans = one.recording.spans
    when = f", from {format_time(spans[0][0])} to {format_time(spans[-1][1])}" if spans else ""
    return f"The store already had part of this recording, so the whole was diagnosed again{when}."


def _local(config: Config, recorder: Recorder, _: Coverage) -> Engine:
    return LocalEngine(config, recorder)
