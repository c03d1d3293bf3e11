"""`fabricscope sql`: one query over a store, or a shell."""

import sys
from typing import Annotated

import typer

from fabricscope.cli.output import Format, FormatOption, print_rows
from fabricscope.model.errors import InputError

_RANGE = "Time range of a named query (default: the whole store)"


def command(
    query: Annotated[
        str | None, typer.Argument(help="DuckDB SQL. Without it: a shell, or the statements on standard input.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="The store to read. A service may be writing to it.", metavar="DIR")
    ] = None,
    named: Annotated[str | None, typer.Option(metavar="NAME", help="Run a named query instead.")] = None,
    list_named: Annotated[bool, typer.Option("--list", help="List the named queries.")] = False,
    last: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Up to the newest sample, such as 15m.", rich_help_panel=_RANGE),
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="ISO 8601.", rich_help_panel=_RANGE)
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="ISO 8601.", rich_help_panel=_RANGE)] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Query a store with SQL."""
    from fabricscope.analytics.sql import connect
    from fabricscope.analytics.sql.named_queries import named_queries, named_query
    from fabricscope.analytics.sql.window import choose, extent
    from fabricscope.cli.sql_shell import Shell, print_result
    from fabricscope.ingest.store import Store

    if list_named:
        print_rows([{"name": one.name, "question": one.question} for one in named_queries().values()], output)
        return
    if store is None:
        raise InputError("say which store to read with --store DIR")
    if named and query is not None:
        raise InputError("give a query or --named, not both")
    if (last or start or end) and not named:
        raise InputError("--last, --from and --to go with --named; in a query of your own, write ts_ns > ago_ns('5m')")
    opened = Store.open(store)
    if named:
        query = named_query(named).sql(choose(extent(opened), last, start, end))
    with connect(opened) as connection:
        if query is None and sys.stdin.isatty():
            Shell(opened, connection, output).run()
        else:
            print_result(connection, sys.stdin.read() if query is None else query, output)
