"""`fabricscope tidy`: the maintenance that a service does every minute, for a store that has none."""

from pathlib import Path
from typing import Annotated

import typer

from fabricscope.cli.allocators import keep_freed_memory
from fabricscope.cli.output import Format, FormatOption, note, print_rows

_COUNTS = ("files_split", "files_merged", "periods_rolled_up", "rows_expired", "rows_settled")


def command(
    store: Annotated[str, typer.Option(metavar="DIR", help="The store. Others may be reading and writing it.")],
    config: Annotated[
        Path | None, typer.Option(help="Sets retention and the roll-up period. Without it no row expires.")
    ] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Compact a store, roll it up and apply its retention."""
    keep_freed_memory()
    from fabricscope.config import load_config
    from fabricscope.ingest.store import Store
    from fabricscope.ingest.store.maintenance.schedule import StoreMaintenance

    settings = load_config(config).pipeline
    done = StoreMaintenance(Store.open(store), settings, thorough=True).round()
    if done or output != Format.TABLE:
        print_rows(
            [{"table": name} | {what: counts[what] for what in _COUNTS} for name, counts in done.items()], output
        )
    else:
        note("There was nothing to do.")
