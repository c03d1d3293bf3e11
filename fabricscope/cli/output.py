"""Reports as a table, JSON or CSV. Results go to standard output and everything else to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from fabricscope.model.text import printable, to_csv

Row = Mapping[str, Any]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")]


def say(text: str = "", style: str = "") -> None:
    """A line of a report for people."""
    Console(soft_wrap=True).print(Text(printable(text), style))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(what: str) -> Iterator[Callable[..., None]]:
    """Yields a function of the work done, the total and any new label. Shown only on a terminal, and then gone."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total, label=what: bar.update(task, completed=done, total=total, description=label)


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, default=str))


def print_rows(
    rows: Sequence[Row],
    output: Format,
    columns: Sequence[str] | None = None,
    spell: Mapping[str, Callable[[Any], str]] | None = None,
) -> None:
    """`spell` gives columns their human form in a table; JSON and CSV keep exact values."""
    columns = list(columns or (rows[0] if rows else ()))
    if output is Format.JSON:
        print_json([{name: row[name] for name in columns} for row in rows])
    elif output is Format.CSV:
        sys.stdout.write(to_csv(columns, ([row[name] for name in columns] for row in rows)))
    else:
        _print_table(rows, columns, spell or {})


def _print_table(rows: Sequence[Row], columns: list[str], spell: Mapping[str, Callable[[Any], str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        numeric = any(isinstance(row[name], int | float) for row in rows)
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        cells = ("" if row[name] is None else spell.get(name, _plain)(row[name]) for name in columns)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    # A pipe has no width to respect, and folded cells would defeat grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _plain(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.5g}"
    return str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
