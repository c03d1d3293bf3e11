"""Query results as text, without losing a digit."""

import json
import math
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

import duckdb

from analytics.sql.catalog import VIEWS
from analytics.sql.connection import Connection
from fabricmodel.errors import InputError
from fabricmodel.text import to_csv
from ingest.store.s3_access import find_access

_CHUNK_ROWS = 10_000


def column_names(result: Connection) -> list[str]:
    """A join can give two columns one name, and a JSON object would keep only the second."""
    columns = [column[0] for column in result.description]
    names: list[str] = []
    for column in columns:
        name, copy = column, 0
        while name in names or (copy and name in columns):
            copy += 1
            name = f"{column}_{copy}"
        names.append(name)
    return names


def json_chunks(result: Connection) -> Iterator[str]:
    """A list of objects, one a line. Nothing is given until the query has produced its first rows."""
    names, separator = column_names(result), "[\n"
    while rows := result.fetchmany(_CHUNK_ROWS):
        yield separator + ",\n".join("  " + _json(dict(zip(names, row, strict=True))) for row in rows)
        separator = ",\n"
    yield "\n]\n" if separator == ",\n" else "[]\n"


def csv_chunks(result: Connection) -> Iterator[str]:
    yield to_csv(column_names(result), result.fetchmany(_CHUNK_ROWS))
    while rows := result.fetchmany(_CHUNK_ROWS):
        yield to_csv(rows[0], rows[1:])  # a header is escaped like any other row


def _json(value: Any) -> str:
    match value:
        case None:
            return "null"
        case float() if not math.isfinite(value):
            return "null"
        case Decimal():
            return format(value, "f")
        case dict():
            return "{" + ", ".join(f"{json.dumps(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_json, value)) + "]"
        case bool() | int() | float() | str():
            return json.dumps(value)
        case date() | time():
            return json.dumps(value.isoformat())
        case bytes():
            return json.dumps(value.decode(errors="backslashreplace"))
        case _:
            return json.dumps(str(value))


def explain_error(error: duckdb.Error) -> InputError:
    """DuckDB's own message, and the way out where it is particular to a store."""
    message = str(error).strip()
    if "AWS Error" in message:  # a server's answer can quote the request
        return InputError(find_access().hide_in(message))
    if isinstance(error, duckdb.PermissionException):
        return InputError(f"{message}\nSQL reads the store's tables and opens no file. To export, use the csv format.")
    if isinstance(error, duckdb.CatalogException) and "Table with name" in message:
        # Its suggestion comes from the few tables that happen to be open.
        return InputError(f"{message.splitlines()[0]} The tables are {', '.join(VIEWS)}.")
    return InputError(message)
