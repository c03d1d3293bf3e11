"""Text for people, and users' text kept as text where it could be taken for code."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_OF_ONE = {"have": "has", "do": "does", "lack": "lacks", "join": "joins", "are": "is", "were": "was"}


def plural(count: int, noun: str, verb: str = "") -> str:
    """`1 link has`, or `3 links have`."""
    if count == 1:
        return f"1 {noun} {_OF_ONE.get(verb, verb)}".rstrip()
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'} {verb}".rstrip()


def singular(table: str) -> str:
    """What one row of a table is called."""
    return table.replace("ies", "y").removesuffix("s")


def rows_by_table(counts: Mapping[str, int]) -> str:
    """`1 link, 24 queues`."""
    return ", ".join(f"{count:,} {singular(table) if count == 1 else table}" for table, count in counts.items())


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves names and acronyms as they are."""
    return text[:1].upper() + text[1:]


def place_name(device: str | None, port: str | None) -> str:
    """`leaf0:p1`, or as much of that as is known."""
    return ":".join(filter(None, (device, port)))


def listed(names: Iterable[object], most: int = 4) -> str:
    """`a, b and 3 more`."""
    every = list(names)
    return ", ".join(map(str, every[:most])) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def sql_literal(value: str | int) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(int(value))


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """CSV in which no text runs as a spreadsheet formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=str)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def printable(text: str) -> str:
    """Control characters spelled out, so that a device's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
