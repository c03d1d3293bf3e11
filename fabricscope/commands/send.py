from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.input_options import InputOptions, with_input_options
from fabricscope.output import note, say


@with_input_options
def command(
    paths: Annotated[list[Path], typer.Argument(help="Captures and files, recognised by content.", metavar="PATH...")],
    kafka: Annotated[
        str, typer.Option(help="HOST:PORT of a broker, or file:DIR for the embedded log.", metavar="ADDR")
    ],
    inputs: InputOptions,
    topology: Annotated[Path | None, typer.Option(help="Links, if the inputs have none.", metavar="FILE")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
) -> None:
    """Publish telemetry and topology to Kafka, creating the topics."""
    from fabricmodel.tables import REJECTS
    from fabricscope.config import load_config
    from ingest.readers import open_inputs
    from ingest.transport.connect import connect
    from ingest.wire import Publisher

    settings = load_config(config)
    opened = open_inputs(paths, topology, inputs.apply(settings.readers))
    with (
        closing(connect(kafka, settings.kafka)) as transport,
        closing(Publisher(transport, settings.kafka)) as publisher,
    ):
        for batch in chain([opened.static], opened.batches()):
            publisher.publish(batch)
        publisher.flush()
    for line in opened.notes:
        note(line)
    sent = dict(publisher.rows)
    if rejected := sent.pop(REJECTS.name, 0):
        note(f"Sent as rejects, each with its reason: {rejected:,}. The store's rejects table will have them.")
    tables = ", ".join(f"{count:,} {name}" for name, count in sent.items())
    say(f"Sent {sum(sent.values()):,} rows to {kafka}{': ' if sent else ''}{tables}.")
