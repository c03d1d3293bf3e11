"""The flags that tell the readers what files do not say. Every command that reads telemetry shares them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fabricscope.config import Config


def _flag(help_text: str, metavar: str) -> Any:
    return typer.Option(
        help=help_text, metavar=metavar, rich_help_panel="What the files do not say", show_default=False
    )


def _bound(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text, metavar="TIME", rich_help_panel="Time range", show_default=False)


@dataclass(frozen=True)
class InputOptions:
    device: Annotated[list[str] | None, _flag("The switch or host. Once, or once for each path.", "NAME")] = None
    interface: Annotated[list[str] | None, _flag("The port, as for ethtool. Once, or once for each path.", "NAME")] = (
        None
    )
    time: Annotated[
        list[str] | None,
        _flag("When a snapshot was taken: ISO 8601, an epoch, or 'modified'. Once, or once for each path.", "TIME"),
    ] = None
    path_pattern: Annotated[
        str | None, _flag("Takes those from each file's path, as in '{device}/{interface}_{time}.txt'.", "PATTERN")
    ] = None
    job: Annotated[str | None, _flag("The job that traces belong to. By default their folder's name.", "NAME")] = None
    timestamp_unit: Annotated[
        str | None, _flag("s, 100ms, 10ms, ms, 100us, 10us, us or ns. By default the one that gives a date.", "UNIT")
    ] = None
    timezone: Annotated[str | None, _flag("Of local times, such as Europe/Berlin. By default UTC.", "ZONE")] = None
    decimal_mark: Annotated[str | None, _flag("'.' or ',', where a CSV file leaves it open.", "MARK")] = None
    from_time: Annotated[str | None, _bound("--from", "Leave out earlier samples. ISO 8601, or an epoch.")] = None
    to_time: Annotated[str | None, _bound("--to", "Leave out later samples.")] = None

    def load(self, config: Path | None) -> "Config":
        """The config file's settings, with the flags that were given in place of its own."""
        from fabricscope.config import load_config
        from fabricscope.model.settings import validate

        settings, given = load_config(config), {name: value for name, value in asdict(self).items() if value}
        if not given:
            return settings
        readers = validate(type(settings.readers), settings.readers.model_dump() | given, "the command line")
        return settings.model_copy(update={"readers": readers})


def with_input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows a command's parameter `inputs: InputOptions` to Typer as a flag for each field."""
    parameters = inspect.signature(command).parameters
    own = [each for each in parameters.values() if each.name != "inputs"]
    # A command may give a flag a meaning of its own.
    flags = [flag for flag in inspect.signature(InputOptions).parameters.values() if flag.name not in parameters]

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        inputs = InputOptions(**{flag.name: arguments.pop(flag.name, None) for flag in flags})
        command(**arguments, inputs=inputs)

    shown = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags)]
    with_flags.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in shown}
    return with_flags
