from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.input_options import InputOptions, with_input_options
from fabricscope.model.errors import InputError


@with_input_options
def command(
    paths: Annotated[list[Path], typer.Argument(help="Captures and files, recognised by content.", metavar="PATH...")],
    kafka: Annotated[
        str, typer.Option(help="HOST:PORT of a broker, or file:DIR for the embedded log.", metavar="ADDR")
    ],
    inputs: InputOptions,
    topology: Annotated[Path | None, typer.Option(help="Links, if the inputs have none.", metavar="FILE")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
    replace_links: Annotated[
        bool,
        typer.Option("--replace-links", help="These links are the whole fabric: others sent before end now."),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on sending lines as they arrive in these files, folders and pipes.")
    ] = False,
    positions: Annotated[
        Path | None,
        typer.Option(help="Where --follow notes how far it has come. By default under ~/.local/state.", metavar="DIR"),
    ] = None,
) -> None:
    """Publish telemetry and topology to Kafka, creating the topics."""
    from fabricscope.cli import sending

    settings = inputs.load(config)
    if follow:
        sending.follow(paths, kafka, settings, topology, replace_links, positions)
    elif positions:
        raise InputError("--positions is for --follow")
    else:
        sending.send(paths, kafka, settings, topology, replace_links)
