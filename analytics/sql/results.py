"""Query results as text, without losing a digit."""

import json
import math
import re
from collections.abc import Callable, Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

import duckdb
from duckdb.sqltypes import DuckDBPyType

from fabricscope.analytics.sql.catalog import VIEWS
from fabricscope.analytics.sql.connection import Connection
from fabricscope.ingest.store.backends.s3_access import find_access
from fabricscope.model.errors import InputError
from fabricscope.model.text import to_csv

_CHUNK_ROWS = 10_000


def run(connection: Connection, query: str, separator: str) -> Connection:
    """The result of the last statement, in which times keep their nanoseconds. `separator` parts date from time."""
    *earlier, last = duckdb.extract_statements(query)
    if last.type != duckdb.StatementType.SELECT:
        return connection.execute(query)
    for statement in earlier:
        connection.execute(statement.query)

    def exact(column: str, kind: DuckDBPyType) -> str:
        if kind.id == "timestamp_ns":  # as Python writes a time, with three more digits where they are not zero
            written = f"strftime({column}, '%Y-%m-%d{separator}%H:%M:%S.%n')"
            return f"regexp_replace({written}, '\\.0{{9}}$|000$', '')"
        as_text = re.sub(r"\bTIME(STAMP)?_NS\b", "VARCHAR", str(kind))
        return column if as_text == str(kind) else f"{column}::{as_text}"

    return connection.execute(converted(connection, last.query, exact))


def converted(connection: Connection, select: str, convert: Callable[[str, DuckDBPyType], str]) -> str:
    """The query with other types. `convert` gives the SQL for each column, from a reference to it and its type."""
    select = _without_semicolon(select)
    rows = connection.sql(select)
    columns = [f"#{number}" for number in range(1, len(rows.types) + 1)]
    values = [convert(column, kind) for column, kind in zip(columns, rows.types, strict=True)]
    if values == columns:
        return select
    names = (name.replace('"', '""') for name in column_names(rows))
    listed = ", ".join(f'{value} AS "{name}"' for value, name in zip(values, names, strict=True))
    return f"SELECT {listed} FROM ({select}\n)"


def _without_semicolon(statement: str) -> str:
    """A semicolon, perhaps with a comment after it, would break a query that is wrapped around this one."""
    text = statement.encode()
    starts = [start for start, _ in duckdb.tokenize(statement)]
    first = next((start for start in starts if text[start : start + 1] != b";"), 0)
    end = next((start for start in starts if start > first and text[start : start + 1] == b";"), len(text))
    return text[first:end].decode()


def column_names(result: Connection | duckdb.DuckDBPyRelation) -> list[str]:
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
