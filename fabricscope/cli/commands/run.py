import gc
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.allocators import keep_freed_memory
from fabricscope.cli.output import note
from fabricscope.model.status import Role
from fabricscope.model.units import parse_duration


def command(
    kafka: Annotated[
        str, typer.Option(help="HOST:PORT of a broker, or file:DIR for the embedded log.", metavar="ADDR")
    ],
    store: Annotated[str, typer.Option(help="The store to write; made if it is not there.", metavar="DIR")],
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
        typer.Option(help="Where to serve /metrics, or off. By default 127.0.0.1:9464.", metavar="HOST:PORT"),
    ] = None,
    role: Annotated[
        Role, typer.Option(help="Only store some shards of the telemetry, or only diagnose and alert.")
    ] = Role.ALL,
) -> None:
    """Run the streaming service: store the telemetry in Kafka, diagnose it and alert."""
    keep_freed_memory()
    from fabricscope.cli.incident_report import Announcer
    from fabricscope.cli.serving import serve_metrics, stop_on_signal
    from fabricscope.config import load_config
    from fabricscope.ingest.kafka.connect import connect
    from fabricscope.ingest.store import Store
    from fabricscope.service import Service

    idle_ns = None if until_idle is None else parse_duration(until_idle)
    settings = load_config(config)
    with ExitStack() as stack:
        server = serve_metrics(metrics, stack)
        transport = stack.enter_context(closing(connect(kafka, settings.kafka)))
        service = Service(settings, Store.create(store), transport, worker_id, server, Announcer(), role)
        note(f"Reading {kafka} into {store} as {service.worker_id}.")
        # The modules never go, and collecting at the default pace costs a tenth of the relay's speed.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        # Every array operation gives up the interpreter lock, and would then wait 5 ms behind a busy thread.
        sys.setswitchinterval(0.0005)
        with stop_on_signal() as stop:
            service.run(stop, lambda: idle_ns)
    read = ", ".join(f"{count:,} {name}" for name, count in service.tally.rows.items() if count)
    note(f"Rows read: {read or 'none'}.")
    if late := service.tally.late_rows:
        note(f"Repeats, or older than their series' newest: {late:,}. They are stored once, but not diagnosed.")
