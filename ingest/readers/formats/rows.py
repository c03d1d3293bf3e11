"""Our own tables, whatever holds them: which table some columns are, and rows written as JSON objects."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import polars as pl

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.validation.cells import tidied
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table
from fabricscope.model.tables import LINKS, TABLES

_COLUMNS = {name.replace("_", ""): name for table in TABLES.values() for name in table.schema}
_COLUMNS |= dict.fromkeys(("ts", "time", "timestamp", "timestampns"), "ts_ns")


def squeezed(title: str) -> str:
    """Without case, blanks and punctuation: `A Device`, `a-device` and `aDevice` are one title."""
    return re.sub("[^a-z0-9]", "", title.lower())


@lru_cache(maxsize=4096)
def column_name(title: str) -> str:
    return _COLUMNS.get(squeezed(title), title)


def table_of(titles: Sequence[str], expected: Table | None = None) -> Table | None:
    """The table that has its keys among these, and the most of the others."""
    names = set(map(column_name, titles))
    fitting = [table for table in TABLES.values() if names >= set(table.names("key"))]
    if expected in fitting:
        return expected
    best = max(fitting, key=lambda table: len(names & set(table.schema)), default=None)
    if best is None or (expected is not None and expected.time):
        return None
    # Links under the wrong titles often have `device` and `port`, which alone do not make them settings.
    if expected is LINKS and names.isdisjoint(best.names("counter", "value")):
        return None
    known = len(names & set(best.schema))
    # A list of flows has src and dst too, so keys alone prove nothing; nor does a table that lacks one of its own.
    nearly = max(len(names & set(table.schema)) for table in TABLES.values())
    return best if known == nearly and (best is LINKS or known > len(best.names("key"))) else None


def wrong_columns(table: Table, titles: Sequence[str]) -> InputError:
    absent = [key for key in table.names("key") if key not in map(column_name, titles)]
    found = ", ".join(title[:40] for title in titles[:12]) or "nothing"
    return InputError(f"{table.name} needs a column {' and '.join(absent)}; found {found}")


def our_columns(table: Table, titles: Sequence[str], reading: InputReading) -> dict[str, int]:
    """Where each of the table's columns is. Others are reported."""
    found: dict[str, int] = {}
    for index, title in enumerate(titles):
        name = column_name(title)
        if name not in table.schema:
            if title and title != "table":
                reading.unmapped(title)
        elif name not in found or squeezed(titles[found[name]]) != squeezed(name):
            found[name] = index
        elif squeezed(title) == squeezed(name):
            raise InputError(f"two columns are called {name}; remove one")
    return found


def is_row(record: dict[str, Any]) -> bool:
    return _table_of_keys(tuple(record), None) is not None or str(record.get("table")) in TABLES


def read_row(record: dict[str, Any], reading: InputReading) -> None:
    named = TABLES.get(str(record.get("table"))) or reading.table
    name = _table_of_keys(tuple(record), named and named.name)
    table = TABLES[name] if name else named
    if table is None:
        raise ValueError("its keys are not those of any table")
    values = {column_name(key): value for key, value in record.items()}
    for key in values.keys() - table.schema.keys() - {"table"}:
        reading.unmapped(key)
        del values[key]
    values.pop("table", None)
    if any(isinstance(value, list | dict) for value in values.values()):
        raise ValueError("a column holds a list or an object")
    reading.row(table, True, **values)


def read_flat_lines(block: str, first_line: int, reading: InputReading) -> bool:
    """The fast way for a named table: a block with one flat object on each line. False if it is anything else."""
    lines = block.count("\n") + (not block.endswith("\n"))
    if reading.table is None or "[" in block or block.count("{") != lines:
        return False
    try:
        data = block.encode()
        titles = pl.scan_ndjson(data, infer_schema_length=None).collect_schema()
        # Fractions would pass through floats here.
        if any(
            titles[title].is_float() for title in titles if reading.table.schema.get(column_name(title)) == pl.Int64
        ):
            return False
        frame = pl.read_ndjson(data, schema=dict.fromkeys(titles, pl.String))
    except pl.exceptions.PolarsError:
        return False
    distinct = len(set(map(column_name, titles))) == len(titles)
    if frame.height != lines or not distinct or table_of(frame.columns, reading.table) is not reading.table:
        return False
    columns = our_columns(reading.table, frame.columns, reading)
    frame = tidied(frame.select(pl.nth(index).alias(name) for name, index in columns.items()), reading.table.schema)
    reading.add(reading.table, frame, first_line, reading.spelling(reading.table, frame))
    return True


@lru_cache(maxsize=1024)
def _table_of_keys(keys: tuple[str, ...], expected: str | None) -> str | None:
    table = table_of(keys, TABLES.get(expected or ""))
    return table.name if table else None
