import gc
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.allocators import keep_freed_memory
from fabricscope.cli.output import note
from fabricscope.model.errors import InputError
from fabricscope.model.status import Role
from fabricscope.model.text import rows_by_table
from fabricscope.model.units import parse_duration

if TYPE_CHECKING:
    from fabricscope.config import Config
    from fabricscope.ingest.kafka.base import Transport
    from fabricscope.model.schema import Batch


def command(
    store: Annotated[str, typer.Option(help="The store to write; made if it is not there.", metavar="DIR")],
    kafka: Annotated[
        str | None,
        typer.Option(
            help="HOST:PORT of a broker, or file:DIR. By default an embedded log in the store.", metavar="ADDR"
        ),
    ] = None,
    prometheus: Annotated[
        list[str] | None, typer.Option(help="A server to follow. Once for each replica or shard.", metavar="URL")
    ] = None,
    slurm: Annotated[
        Literal["sacct", "scontrol"] | None, typer.Option(help="Follow Slurm's jobs with this command.")
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(help="The whole fabric's links. They replace those sent before.", metavar="FILE")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
    worker_id: Annotated[
        str | None,
        typer.Option(help="A name that survives restarts. Workers of one store each need their own.", metavar="ID"),
    ] = None,
    until_idle: Annotated[
        str | None,
        typer.Option(help="Finish and exit after this long with nothing to read, such as 5s.", metavar="TIME"),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            help="Where to serve /metrics and the API, or off. By default 127.0.0.1:9464.", metavar="HOST:PORT"
        ),
    ] = None,
    role: Annotated[
        Role, typer.Option(help="Only store some shards of the telemetry, or only diagnose and alert.")
    ] = Role.ALL,
) -> None:
    """Run the streaming service: store the telemetry from Kafka or Prometheus, diagnose it and alert."""
    keep_freed_memory()
    from fabricscope.cli.incident_report import Announcer
    from fabricscope.cli.serving import serve_metrics, stop_on_signal
    from fabricscope.config import load_config
    from fabricscope.ingest.kafka.connect import connect
    from fabricscope.ingest.store import Store
    from fabricscope.service import Service

    idle_ns = None if until_idle is None else parse_duration(until_idle)
    settings = _following(load_config(config), prometheus, slurm)
    described = _described(topology, settings) if topology else {}
    if kafka is None and "://" in store:
        raise InputError("a store on S3 cannot hold the embedded log: give --kafka HOST:PORT, or --kafka file:DIR")
    with ExitStack() as stack:
        server = serve_metrics(metrics, stack)
        if kafka is None:
            kafka = f"file:{Store.create(store).path / 'log'}"
        transport = stack.enter_context(closing(connect(kafka, settings.kafka)))
        service = Service(settings, Store.create(store), transport, worker_id, server, Announcer(), role)
        if described:
            _publish(described, transport, settings)
        note(f"Reading {kafka} into {store} as {service.worker_id}.")
        # The modules never go, and collecting at the default pace costs a tenth of the relay's speed.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        with stop_on_signal() as stop:
            service.run(stop, lambda: idle_ns)
    read = rows_by_table({name: count for name, count in service.tally.rows.items() if count})
    if role is not Role.CORRELATOR:
        note(f"Rows read: {read or 'none'}.")
    if late := service.tally.late_rows:
        note(f"Repeats, or older than their series' newest: {late:,}. They are stored once, but not diagnosed.")


def _following(settings: "Config", urls: list[str] | None, slurm: str | None) -> "Config":
    readers = settings.readers
    sources = {
        "prometheus": readers.prometheus.model_copy(update={"urls": tuple(urls or readers.prometheus.urls)}),
        "slurm": readers.slurm.model_copy(update={"source": slurm or readers.slurm.source}),
    }
    return settings.model_copy(update={"readers": readers.model_copy(update=sources)})


def _described(topology: Path, settings: "Config") -> "Batch":
    """A link that could not be read would count as removed, so none may be bad."""
    from fabricscope.ingest.readers import open_inputs
    from fabricscope.ingest.readers.report import notes_on

    inputs = open_inputs([], topology, settings.readers)
    if damaged := [report for report in inputs.reports if report.formats and (report.rejected or report.broken_off)]:
        raise InputError(f"--topology needs every file read whole. {' '.join(notes_on(damaged))}")
    return inputs.static


def _publish(described: "Batch", transport: "Transport", settings: "Config") -> None:
    from fabricscope.ingest.validation.recabling import Recabling, published_links
    from fabricscope.ingest.wire import Publisher, Topics
    from fabricscope.model.tables import LINKS

    with closing(Publisher(transport, settings.kafka)) as publisher:
        if LINKS.name in described:
            published = published_links(transport, Topics(settings.kafka))
            change = Recabling.between(published, described[LINKS.name], time.time_ns())
            note(f"Links added: {change.added:,}. Removed: {change.removed:,}.")
            described = described | {LINKS.name: change.rows}
        publisher.publish(described)
        publisher.flush()
