from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.output import note


def command(
    data: Annotated[Path, typer.Option(help="Folder for the topics. It is set up on first use.", metavar="DIR")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port on 127.0.0.1.")] = 9092,
) -> None:
    """Run a local Apache Kafka on loopback until Ctrl-C. Needs Java 17, and Maven the first time."""
    from fabricscope.ingest.kafka.broker import LocalBroker

    with suppress(KeyboardInterrupt), LocalBroker(port, data, progress=note) as broker:
        note(f"Kafka is ready at {broker.address}. Ctrl-C stops it.")
        broker.wait()
