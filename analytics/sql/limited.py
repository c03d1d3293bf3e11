"""Runs a visitor's SQL within limits on time, memory and rows.

DuckDB's own limits do not cover a single large value: one long list can pass both many times over.
So the query gets a process of its own, which is watched and killed.
"""

import json
import mmap
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import duckdb
import polars as pl
from duckdb.sqltypes import DuckDBPyType

from fabricscope.analytics.sql.connection import connect
from fabricscope.analytics.sql.results import converted, explain_error
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.units import format_bytes

_INTEGERS = ("tinyint", "smallint", "integer", "bigint")
_PLAIN = {
    *_INTEGERS,
    *(f"u{name}" for name in _INTEGERS),
    "hugeint",
    "float",
    "double",
    "decimal",
    "boolean",
    "varchar",
}
_TIMES = {"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns", "timestamp with time zone"}


@dataclass(frozen=True)
class Limits:
    seconds: float = 30
    memory_bytes: int = 2_000_000_000
    rows: int = 10_000
    result_bytes: int = 50_000_000


@dataclass(frozen=True)
class Result:
    rows: pl.DataFrame
    cut_short: bool


def run_limited(store: str | Path, query: str, limits: Limits) -> Result:
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as complaint:
        request.write(json.dumps({"store": str(store), "query": query, "limits": asdict(limits)}).encode())
        request.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        with subprocess.Popen(command, stdin=request, stdout=answer, stderr=complaint) as worker:
            try:
                _watch(worker, limits)
            finally:
                worker.kill()
        if worker.returncode:
            complaint.seek(0)
            raise InputError(complaint.read(4000).decode(errors="replace").strip() or _too_large(limits))
        answer.seek(0)
        rows = pl.read_ipc_stream(answer.read())
    return Result(rows.head(limits.rows), rows.height > limits.rows)


def _watch(worker: subprocess.Popen[bytes], limits: Limits) -> None:
    deadline = time.monotonic() + limits.seconds
    while worker.poll() is None:
        if time.monotonic() > deadline:
            raise InputError(f"The query was stopped after {limits.seconds:g} s. Filter on ts_ns to read less.")
        if _resident_bytes(worker.pid) > limits.memory_bytes:
            raise InputError(_too_large(limits))
        time.sleep(0.02)


def _too_large(limits: Limits) -> str:
    return f"The query needs more than {format_bytes(limits.memory_bytes)} of memory. Filter on ts_ns to read less."


def _resident_bytes(pid: int) -> int:
    """Only Linux tells. Elsewhere DuckDB's own limit has to do."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def _answer(store: str, query: str, limits: Limits, output: IO[bytes]) -> None:
    statements = duckdb.extract_statements(query)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise InputError("This page only reads: give it one SELECT, DESCRIBE, SUMMARIZE or SHOW.")
    with connect(store) as connection:
        connection.execute(f"SET memory_limit = '{limits.memory_bytes // 2}B'; SET max_temp_directory_size = '0B'")
        rows = connection.sql(converted(connection, query, _for_polars)).limit(limits.rows + 1).pl()
    if rows.estimated_size() > limits.result_bytes:
        raise InputError(
            f"The result is larger than {format_bytes(limits.result_bytes)}. Select fewer or shorter values."
        )
    rows.write_ipc_stream(output)


def _for_polars(column: str, kind: DuckDBPyType) -> str:
    """What Polars cannot hold, such as the interval between two times, is shown as DuckDB writes it."""
    return column if kind.id in _TIMES or _is_plain(kind) else f"{column}::VARCHAR"


def _is_plain(kind: DuckDBPyType) -> bool:
    if kind.id in ("list", "struct"):
        return all(isinstance(child, DuckDBPyType) and _is_plain(child) for _, child in kind.children)
    return kind.id in _PLAIN


def _main() -> None:
    request = json.load(sys.stdin)
    limits = Limits(**request["limits"])
    if hasattr(signal, "alarm"):  # in case the dashboard is killed while it watches
        signal.alarm(int(limits.seconds) + 2)
    try:
        _answer(request["store"], request["query"], limits, sys.stdout.buffer)
    except duckdb.OutOfMemoryException:
        sys.exit(_too_large(limits))
    except duckdb.Error as error:
        sys.exit(str(explain_error(error)))
    except FabricscopeError as error:
        sys.exit(str(error))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        sys.exit("A column of the result cannot be shown; cast it to VARCHAR.")


if __name__ == "__main__":
    _main()
