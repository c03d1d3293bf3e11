"""The `fabricscope` command: finds the subcommands, and turns errors into messages and exit statuses."""

import importlib
import logging
import pkgutil
import signal
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperOption

from fabricscope.cli import commands
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.text import printable

BAD_INPUT = 2


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fabricscope {version('fabricscope')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Names the port or rank behind pause storms and tail latency in GPU cluster fabrics."""


def build_app(only: str | None = None) -> typer.Typer:
    """Every module of `fabricscope.cli.commands` is a subcommand. Naming one spares importing the others."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [only] if only in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _show_flags_bare(command: Any) -> None:
    """Typer's help puts `<bool>` after a flag, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    for below in getattr(command, "commands", {}).values():
        _show_flags_bare(below)


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # A stop from a supervisor unwinds as Ctrl-C does, so that child processes and temporary files go too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command = typer.main.get_command(build_app(sys.argv[1] if len(sys.argv) > 1 else None))
        _show_flags_bare(command)
        command(prog_name="fabricscope")
    except (FabricscopeError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except SystemExit as stop:
        # Typer and Rich exit with 1 when a pipe is closed, and 1 means that a gate tripped.
        sys.exit(128 + signal.SIGPIPE if isinstance(stop.__context__, BrokenPipeError) else stop.code)
