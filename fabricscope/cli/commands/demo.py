import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.output import note, say
from fabricscope.model.errors import InputError
from fabricscope.model.units import format_duration, parse_duration


def command(
    kafka: Annotated[
        str | None,
        typer.Option(help="HOST:PORT of a broker, or local to start one. By default an embedded log.", metavar="ADDR"),
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="Keep the store here; by default it is temporary.", metavar="DIR")
    ] = None,
    headless: Annotated[
        bool, typer.Option("--headless", help="No dashboard. With --duration, run as fast as possible.")
    ] = False,
    duration: Annotated[str | None, typer.Option(help="Stop after this much fabric time.", metavar="TIME")] = None,
    history: Annotated[
        str | None,
        typer.Option(help="Of past days in a new store; by default 2d, or 0 if run flat out.", metavar="TIME"),
    ] = None,
    port: Annotated[int | None, typer.Option(help="The dashboard's port; by default the first free from 8501.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the culprits.")] = 0,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
) -> None:
    """Run a simulated cluster through the whole service: healthy, then a pause storm, then recovery."""
    from fabricscope.cli.demo import Player, write_history
    from fabricscope.cli.incident_report import Announcer
    from fabricscope.cli.serving import serve_metrics, stop_on_signal
    from fabricscope.config import load_config
    from fabricscope.dashboards.demo_control import DemoControl
    from fabricscope.dashboards.server import DashboardServer
    from fabricscope.ingest.kafka.broker import LocalBroker
    from fabricscope.ingest.kafka.connect import connect
    from fabricscope.ingest.store import Store
    from fabricscope.model.tables import LINKS, QUEUES
    from fabricscope.service import Service

    duration_ns = None if duration is None else parse_duration(duration)
    if duration_ns == 0:
        raise InputError("--duration must be more than 0")
    settings, paced = load_config(config), not (headless and duration_ns)
    history_ns = parse_duration(history or ("2d" if paced else "0"))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabricscope-demo-")))
        opened, control = Store.create(store or scratch / "store"), None
        if not headless:
            control = DemoControl(scratch / "control")
            url = stack.enter_context(DashboardServer(opened.location, port, control)).url
            say(f"Dashboard: {url}", "bold")
            linked = settings.alerts.model_copy(update={"dashboard_url": url.rstrip("/")})
            settings = settings.model_copy(update={"alerts": linked})
        if history_ns and opened.read(LINKS.name).is_empty() and opened.time_range(QUEUES.name) is None:
            note(f"Simulating and diagnosing the past {format_duration(history_ns)}.")
            write_history(opened, settings, seed, history_ns)
        if kafka == "local":
            kafka = stack.enter_context(LocalBroker(0, scratch / "kafka", progress=note)).address
            note(f"Kafka: {kafka}")
        elif kafka:
            # Simulated rows must never mix with a real fabric's, nor with an earlier demo's.
            prefix = f"{settings.kafka.topic_prefix}-demo-{time.time_ns() // 10**6}"
            apart = settings.kafka.model_copy(update={"topic_prefix": prefix})
            settings = settings.model_copy(update={"kafka": apart})
            note(f"The demo's topics begin with {prefix}.")
        transport = stack.enter_context(closing(connect(kafka or f"file:{scratch / 'log'}", settings.kafka)))
        service = Service(
            settings, opened, transport, "demo", serve_metrics(None, stack) if paced else None, Announcer()
        )
        note(f"Store: {opened.location}")
        note("Simulating a healthy cluster; a NIC will storm after 12 s. Ctrl-C stops the demo.")
        with stop_on_signal() as stop:
            player = Player(
                transport,
                settings.kafka,
                opened,
                seed=seed,
                duration_ns=duration_ns,
                paced=paced,
                control=control,
                stop=stop,
            )
            player.start()
            stack.callback(player.join)
            stack.callback(stop.set)
            service.run(stop, lambda: settings.pipeline.lateness if player.finished else None)
        # What was simulated flat out to its end is a recording. Any other demo was a live feed, which has stopped.
        if not paced and not stop.is_set():
            opened.forget_status(service.worker_id)
        if player.error:
            raise player.error
