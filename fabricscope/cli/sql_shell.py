"""Prints the results of SQL, and prompts for more."""

import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from fabricscope.analytics.sql import Connection
from fabricscope.analytics.sql.catalog import VIEWS, mentioned, type_name
from fabricscope.analytics.sql.named_queries import named_queries, named_query
from fabricscope.analytics.sql.results import column_names, csv_chunks, explain_error, json_chunks, run
from fabricscope.analytics.sql.window import choose, extent
from fabricscope.cli.output import Format, note, print_rows, say
from fabricscope.ingest.store import Store
from fabricscope.model.errors import FabricscopeError, InputError

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

TABLE_ROWS = 1_000
_POLL_S = 0.1
_HELP = {
    ".tables": "List the tables",
    ".schema TABLE": "Its columns, with units and descriptions",
    ".list": "List the named queries",
    ".run NAME [15m]": "Run one, over the whole store or its last stretch",
    ".show NAME [15m]": "Print its SQL",
    ".format table|json|csv": "Change how results are printed",
    ".help": "This list",
    ".quit": "Leave; Ctrl-D does too",
}
_KEYWORDS = (
    *("SELECT", "FROM", "WHERE", "GROUP BY", "ORDER BY", "HAVING", "LIMIT", "JOIN", "USING", "WITH", "DISTINCT"),
    *(
        "BETWEEN",
        "DESCRIBE",
        "SUMMARIZE",
        "EXPLAIN",
        "QUALIFY",
        "quantile_cont",
        "make_timestamp_ns",
        "arg_max",
        "ago_ns",
    ),
)


def print_result(connection: Connection, query: str, output: Format) -> None:
    """Runs the statements and prints what the last one gives. JSON and CSV are streamed, so any size will do."""
    # DuckDB's own handling of Ctrl-C can leave the query running, so it gets a thread and is stopped from this one.
    with ThreadPoolExecutor(1) as thread:
        printing = thread.submit(_print_result, connection, query, output)
        try:
            while not wait([printing], _POLL_S).done:
                pass
        finally:
            while not printing.done():
                connection.interrupt()
                wait([printing], _POLL_S)
    printing.result()


def _print_result(connection: Connection, query: str, output: Format) -> None:
    try:
        if not duckdb.extract_statements(query):
            raise InputError("the query is empty; try: SELECT * FROM incidents")
        result = run(connection, query, separator="T" if output is Format.JSON else " ")
        if output is not Format.TABLE:
            sys.stdout.writelines(json_chunks(result) if output is Format.JSON else csv_chunks(result))
            return
        rows, names = result.fetchmany(TABLE_ROWS + 1), column_names(result)
    except duckdb.Error as error:
        raise explain_error(error) from None
    print_rows([dict(zip(names, row, strict=True)) for row in rows[:TABLE_ROWS]], output, names)
    if len(rows) > TABLE_ROWS:
        note(f"Only the first {TABLE_ROWS:,} rows are shown; the csv and json formats give them all.")


def completions(before: str, text: str) -> dict[str, str]:
    """What may follow `before` in the statement `text`, each with a word of help."""
    if match := re.fullmatch(r"\s*(\.\w*)(\s+)?\w*", before):
        if not match[2]:
            return {usage.split()[0]: meaning for usage, meaning in _HELP.items()}
        if match[1] in (".run", ".show"):
            return {name: one.question for name, one in named_queries().items()}
        if match[1] == ".format":
            return dict.fromkeys(Format, "")
    tables = {name: view.table.description for name, view in VIEWS.items()}
    if re.search(r"(\b(from|join|describe|summarize)|\.schema)\s+\w*$", before, re.IGNORECASE):
        return tables
    in_use = [VIEWS[name].table for name in sorted(mentioned(text) or VIEWS)]
    columns = {column.name: column.description for table in in_use for column in table.columns}
    return columns | tables | dict.fromkeys(_KEYWORDS, "")


def is_complete(text: str) -> bool:
    """A dot command, or SQL that ends in a semicolon outside any string or comment."""
    if not text.strip() or text.lstrip().startswith("."):
        return True
    code = re.sub(r"""'[^']*'?|"[^"]*"?|--[^\n]*|/\*.*?(\*/|$)""", lambda m: "x" * (m[0][0] in "'\""), text, flags=re.S)
    return code.rstrip().endswith(";")


class Shell:
    def __init__(self, store: Store, connection: Connection, output: Format) -> None:
        self._store, self._connection, self._output = store, connection, output

    def run(self) -> None:
        session = _prompt()
        note("End SQL with a semicolon. Tab completes, .help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                self._obey(session.prompt().strip())
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except FabricscopeError as error:
                note(f"error: {error}")

    def _obey(self, line: str) -> None:
        if not line.startswith("."):
            if line:
                print_result(self._connection, line, self._output)
            return
        match line.rstrip(";").split():
            case [".quit" | ".exit"]:
                raise EOFError
            case [".tables"]:
                self._list(["table", "description"], [(name, view.table.description) for name, view in VIEWS.items()])
            case [".schema", name] if name in VIEWS:
                rows = [(one.name, type_name(one), one.unit, one.description) for one in VIEWS[name].table.columns]
                self._list(["column", "type", "unit", "description"], rows)
            case [".schema", *_]:
                raise InputError(f".schema takes one of {', '.join(VIEWS)}")
            case [".list"]:
                self._list(["name", "question"], [(name, one.question) for name, one in named_queries().items()])
            case [".run", name, *last] if len(last) <= 1:
                print_result(self._connection, self._named(name, last), self._output)
            case [".show", name, *last] if len(last) <= 1:
                say(self._named(name, last))
            case [".format", name] if name in list(Format):
                self._output = Format(name)
            case _:
                self._list(["command", "does"], list(_HELP.items()))

    def _named(self, name: str, last: list[str]) -> str:
        return named_query(name).sql(choose(extent(self._store), *last))

    def _list(self, names: list[str], rows: Sequence[tuple[str, ...]]) -> None:
        print_rows([dict(zip(names, row, strict=True)) for row in rows], self._output)


def _prompt() -> "PromptSession[str]":
    # Imported here, since a single query should not wait for them.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.application import get_app
    from prompt_toolkit.completion import DynamicCompleter, WordCompleter
    from prompt_toolkit.filters import Condition
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory

    def completer() -> WordCompleter:
        document = get_app().current_buffer.document
        words = completions(document.text_before_cursor, document.text)
        return WordCompleter(list(words), ignore_case=True, meta_dict=words, pattern=re.compile(r"^\w+(\.$)?|^\.$"))

    history: History = InMemoryHistory()
    with suppress(OSError, RuntimeError):  # without a writable home, history lasts for this shell only
        file = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fabricscope" / "sql_history"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
        history = FileHistory(file)
    return PromptSession(
        "sql> ",
        prompt_continuation="...> ",
        multiline=Condition(lambda: not is_complete(get_app().current_buffer.text)),
        completer=DynamicCompleter(completer),
        complete_while_typing=False,
        history=history,
    )
