"""The flags that `whatif`, `audit` and `tune` share."""

from typing import Annotated, Literal

import typer

_PERIOD = "Time range of --store (default: its last 5 minutes)"

Last = Annotated[
    str | None, typer.Option("--last", metavar="DURATION", help="Up to the newest sample.", rich_help_panel=_PERIOD)
]
From = Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601.", rich_help_panel=_PERIOD)]
To = Annotated[str | None, typer.Option("--to", metavar="TIME", help="ISO 8601.", rich_help_panel=_PERIOD)]

Failover = Annotated[Literal["host", "fabric"], typer.Option(help="Who steers round a failure: senders or switches.")]
Down = Annotated[
    list[str] | None, typer.Option("--down", metavar="DEVICE[:PORT]", help="Take this as already down. Repeatable.")
]
