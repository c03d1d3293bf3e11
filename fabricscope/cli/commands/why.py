from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.input_options import InputOptions, with_input_options
from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, progress_bar

_OF_SUSPECTS = ("device", "port", "gpu", "ranks", "reason")


@with_input_options
def command(
    inputs: InputOptions,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Logs, dumps, traces, sacct's output and Prometheus URLs.", metavar="[PATH...]"),
    ] = None,
    store: Annotated[str | None, typer.Option(help="Look in this store. It is only read.", metavar="DIR")] = None,
    job: Annotated[
        str | None,
        typer.Option("--job", help="Its id or name. By default the one in the worst trouble.", metavar="JOB"),
    ] = None,
    topology: Annotated[Path | None, typer.Option(help="Links, if the inputs have none.", metavar="FILE")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings, in YAML.", metavar="FILE")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Say why a job was slow, hung or died, from its logs, a store or both."""
    from fabricscope.batch.why import why_from
    from fabricscope.cli.why_report import print_answer

    settings = inputs.load(config)
    with progress_bar("Reading") as progress:
        answer = why_from(paths or [], store, job, topology, settings, progress)
    for line in answer.notes:
        note(line)
    if output is Format.JSON:
        print_json(answer.to_json())
    elif output is Format.CSV:
        whole = answer.model_dump(include={"job", "verdict", "summary", "gpu_hours_lost"})
        suspects = [one.model_dump() for one in answer.suspects] or [dict.fromkeys(_OF_SUSPECTS)]
        print_rows([whole | one for one in suspects], output, (*whole, *_OF_SUSPECTS))
    else:
        print_answer(answer)
