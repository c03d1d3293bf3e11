"""`fabricscope dashboard`: the web pages over a store."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.output import note
from fabricscope.model.errors import InputError

_SHORTEST_PASSWORD = 12


def command(
    store: Annotated[str, typer.Option(help="The store to show. A service may be writing to it.", metavar="DIR")],
    port: Annotated[int | None, typer.Option(help="By default the first free one from 8501.")] = None,
    host: Annotated[
        str, typer.Option(help="Address to listen on. Beyond loopback it needs one of the next two.")
    ] = "127.0.0.1",
    password_file: Annotated[Path | None, typer.Option(help="Ask visitors for the password in this file.")] = None,
    behind_proxy: Annotated[bool, typer.Option("--behind-proxy", help="A proxy in front asks for a login.")] = False,
) -> None:
    """Serve the dashboard until Ctrl-C."""
    from fabricscope.dashboards.server import DashboardServer
    from fabricscope.ingest.store import Store

    password = _read_password(password_file) if password_file else None
    server = DashboardServer(Store.open(store).location, port, host=host, password=password, behind_proxy=behind_proxy)
    with suppress(KeyboardInterrupt), server:
        print(server.url, flush=True)
        note("The dashboard is up. Ctrl-C stops it.")
        server.wait()


def _read_password(file: Path) -> str:
    try:
        lines = file.read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{file}: a password file must be UTF-8 text") from None
    if len(lines) != 1 or len(lines[0]) < _SHORTEST_PASSWORD:
        raise InputError(f"{file}: expected one line with a password of at least {_SHORTEST_PASSWORD} characters")
    return lines[0]
