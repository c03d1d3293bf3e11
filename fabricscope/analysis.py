"""Diagnoses files, or any other telemetry that has an end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.dataset as ds

from analytics.bandwidth_tests import BandwidthReport, review_bandwidth_tests
from analytics.lossless import record_lossless_queues
from analytics.tails import tails_of
from fabricmodel.incident import Incident, by_harm
from fabricmodel.schema import Batch, concat
from fabricmodel.tables import BANDWIDTH_TESTS, COLLECTIVES, REJECTS, TABLES
from fabricscope.config import Config, load_config
from fabricscope.pipeline import Pipeline
from ingest.event_time import BEFORE_ALL, StrayFilter, stray_rejects
from ingest.readers import open_inputs
from ingest.store import Store
from ingest.store.incident_log import diagnosed_through, record_incidents

_ROWS_A_COMMIT = 1_000_000
_REJECTS_SHOWN = 5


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
) -> Analysis:
    """Diagnoses captures and foreign files, as `fabricscope analyze` does."""
    listed = [paths] if isinstance(paths, str | Path) else paths
    return analyze_files(
        [Path(path) for path in listed], Path(topology) if topology else None, store, load_config(config)
    )


def analyze_files(
    paths: list[Path],
    topology: Path | None,
    store: str | Path | None,
    config: Config,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> Analysis:
    inputs = open_inputs(paths, topology, config.readers)

    def batches() -> Iterable[Batch]:
        done = 0
        yield inputs.static
        for batch in inputs.batches():
            yield batch
            done += sum(map(len, batch.values()))
            progress(done, inputs.total_rows)

    analysis = analyze_batches(batches(), config, Store.create(store) if store else None)
    analysis.notes[:0] = inputs.notes
    return analysis


def analyze_batches(batches: Iterable[Batch], config: Config, store: Store | None = None) -> Analysis:
    """`batches` come in rising event time, the tables without a time first."""
    pipeline, incidents = Pipeline(config, store), dict[str, Incident]()
    collectives, rejects = [COLLECTIVES.empty()], REJECTS.empty()
    for batch in _without_strays(batches):
        collectives += [batch[COLLECTIVES.name]] if COLLECTIVES.name in batch else []
        rejects = pl.concat([rejects, batch.get(REJECTS.name, REJECTS.empty())]).head(_REJECTS_SHOWN)
        incidents |= {incident.id: incident for incident in pipeline.push(batch, BEFORE_ALL)}
        if pipeline.unwritten_rows >= _ROWS_A_COMMIT:
            pipeline.write()
    pipeline.describe()
    incidents |= {incident.id: incident for incident in pipeline.correlator.settle(last=True)}
    pipeline.write()
    found, tests = by_harm(list(incidents.values())), pipeline.static[BANDWIDTH_TESTS.name]
    if store:
        record_lossless_queues(store, config.diagnosis.lossless_queues)
        known = {incident.id: incident for incident in store.incidents()}
        diagnosed_ns = max(pipeline.correlator.diagnosed_ns, diagnosed_through(store) or 0)
        record_incidents(store, [incident for incident in found if known.get(incident.id) != incident], diagnosed_ns)
    return Analysis(
        incidents=found,
        tails=tails_of(ds.dataset(COLLECTIVES.merge_duplicates(pl.concat(collectives)).to_arrow())),
        rows={name: count for name, count in pipeline.rows.items() if count},
        rejects=rejects,
        detectors=pipeline.correlator.summary,
        bandwidth_tests=review_bandwidth_tests(tests) if pipeline.rows[BANDWIDTH_TESTS.name] else None,
        notes=_notes(pipeline),
    )


def _without_strays(batches: Iterable[Batch]) -> Iterable[Batch]:
    filters = {name: StrayFilter(table) for name, table in TABLES.items() if table.time}
    for batch in batches:
        parts = [{name: rows for name, rows in batch.items() if name not in filters}]
        for name in filters.keys() & batch.keys():
            rows, strays = filters[name].split(batch[name])
            parts += [{name: rows}, stray_rejects(strays, name)]
        yield concat(parts)
    yield concat([stray_rejects(one.give_up(), name) for name, one in filters.items()])


def _notes(pipeline: Pipeline) -> list[str]:
    notes = list(pipeline.topology.notes)
    counters = pipeline.rows["queues"] + pipeline.rows["ports"]
    if counters and not pipeline.topology.n_ports:
        notes.append(
            "No topology was given, so pauses cannot be traced over links, nor load judged. Pass --topology FILE."
        )
    elif counters and (loose := pipeline.correlator.ports.uncabled()):
        notes.append(f"{len(loose):,} ports that report are not in the topology, such as {':'.join(loose[0])}.")
    jobs = pipeline.streams[COLLECTIVES.name].index.keys.select(pl.col("job").unique().sort())
    likeness = pl.col("job").str.normalize("NFKC").str.to_lowercase().str.strip_chars(" .")
    for names in jobs.group_by(alike=likeness, maintain_order=True).agg("job")["job"].to_list():
        if len(names) > 1:
            notes.append(
                f"The job names {', '.join(map(repr, names))} are nearly the same, but count as separate jobs."
            )
    if resets := sum(stream.resets for stream in pipeline.streams.values()):
        notes.append(f"In {resets:,} samples a counter fell or leapt beyond line rate; they give no rate.")
    return notes
