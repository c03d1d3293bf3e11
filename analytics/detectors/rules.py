"""Users' own checks: SQL over the last stretch of telemetry, in which every row returned is a finding."""

from collections.abc import Iterator
from typing import Any

import duckdb
import polars as pl
from pydantic import Field, field_validator

from fabricscope.analytics.detectors.finding import Finding, Query
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.ingest.event_time.times import AFTER_ALL, event_time
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Evidence, Root, Severity
from fabricscope.model.schema import Batch
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.tables import TABLES
from fabricscope.model.units import SECOND

_VISIBLE = {**TABLES, **{table.name: table for table in RATES_OF.values()}}
_LOCKED: dict[str, Any] = {
    "enable_external_access": False,
    "memory_limit": "1GB",
    "max_execution_time": 5000,
    "threads": 1,
}
MOST_ROWS = 1000


def _run(sql: str, tables: Batch) -> pl.DataFrame:
    with duckdb.connect(config=_LOCKED) as connection:
        statements = connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise duckdb.InvalidInputException("a rule is one SELECT")
        for name, table in _VISIBLE.items():
            if name in sql.lower():
                connection.register(name, tables.get(name, table.empty()).to_arrow())
        return connection.sql(sql).limit(MOST_ROWS).pl()


class Rule(Settings):
    name: str = Field(min_length=1)
    sql: str
    """One SELECT. Its `device`, `port` and `job` columns, if any, name the root; other numbers become evidence."""
    window: Duration = Field(10 * SECOND, gt=0)
    """The query runs once a window, and sees only that window's telemetry."""
    windows_to_open: int = Field(1, ge=1)
    severity: Severity = "warn"
    summary: str = ""
    action: str = "See the rule's query."

    @field_validator("sql")
    @classmethod
    def _runs(cls, sql: str) -> str:
        try:
            _run(sql, {})
        except duckdb.Error as error:
            raise ValueError(str(error).splitlines()[0]) from None
        return sql.strip().rstrip(";")

    def reads(self, table: str) -> bool:
        return table in self.sql.lower() or (table in RATES_OF and RATES_OF[table].name in self.sql.lower())


class RuleWindow:
    """Gathers one rule's window."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._rows: dict[str, list[pl.DataFrame]] = {}
        self._first_ns = self._end_ns = AFTER_ALL

    def add(self, table: str, rows: pl.DataFrame) -> None:
        if self.rule.reads(table):
            self._rows.setdefault(table, []).append(rows)

    def is_due(self, now_ns: int) -> bool:
        if self._first_ns == AFTER_ALL:
            self._first_ns, self._end_ns = now_ns, -(-now_ns // self.rule.window) * self.rule.window
        return now_ns >= self._end_ns

    def findings(self, now_ns: int, static: Batch, last: bool) -> Iterator[Finding]:
        window, end_ns, tables = self.rule.window, self._end_ns, dict(static)
        self._end_ns = (now_ns // window + 1) * window
        for name, frames in self._rows.items():
            rows, due = pl.concat(frames), (event_time(TABLES[name]) <= end_ns).fill_null(True) | last
            rows, self._rows[name] = rows.filter(due), [rows.filter(~due)]
            tables[name] = rows.select(TABLES[name].schema.names())
            if name in RATES_OF:
                tables[RATES_OF[name].name] = rows.select(RATES_OF[name].schema.names()).drop_nulls("interval_ns")
        try:
            returned = _run(self.rule.sql, tables)
        except duckdb.Error as error:
            raise InputError(str(error).splitlines()[0]) from None
        for row in returned.iter_rows(named=True):
            yield self._finding(row, min(end_ns, now_ns))

    def _finding(self, row: dict[str, Any], at_ns: int) -> Finding:
        rule = self.rule
        device, port, job = (None if row.get(name) is None else str(row[name]) for name in ("device", "port", "job"))
        root = Root(device=device, port=port, job=job)
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and value == value}
        return Finding(
            kind="rule",
            layer="unknown",
            severity=rule.severity,
            root=root,
            key=("rule", rule.name, device or "", port or "", job or ""),
            sample=Sample(at_ns, rule.window),
            summary=f"{rule.summary or rule.name}{f': {root}' if device or job else ''}",
            action=rule.action,
            evidence=tuple(Evidence(what=name, value=value, unit="count") for name, value in numbers.items()),
            query=Query(rule.sql),
            samples_to_open=rule.windows_to_open,
            onset_ns=max(self._first_ns, at_ns - rule.window),
        )
