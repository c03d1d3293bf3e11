from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.input_options import InputOptions, with_input_options
from fabricscope.cli.output import Format, FormatOption
from fabricscope.model.errors import InputError


@with_input_options
def command(
    paths: Annotated[list[Path], typer.Argument(help="Captures, files and Prometheus URLs.", metavar="PATH...")],
    inputs: InputOptions,
    topology: Annotated[Path | None, typer.Option(help="Links, if the inputs have none.", metavar="FILE")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Show what files hold, what is missing from them, and which detectors can run on them."""
    from fabricscope.cli.inspect_report import inspect_inputs, show
    from fabricscope.ingest.readers import open_inputs

    report = inspect_inputs(open_inputs(paths, topology, inputs.load(config).readers, assume=True))
    show(report, output)
    if not any(file["rows"] for file in report["files"]):
        raise InputError("no rows were read")
