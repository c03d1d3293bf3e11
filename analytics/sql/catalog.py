"""The tables that SQL sees, and which stored table each is a view of."""

import re
from dataclasses import dataclass

import polars as pl
from duckdb import DuckDBPyRelation

from fabricscope.model.derived_tables import (
    INCIDENT_JOBS,
    INCIDENT_LOG,
    INCIDENT_NOTES,
    INCIDENTS,
    RATES_OF,
    ROLLUPS,
    SILENCES,
    TAILS,
)
from fabricscope.model.schema import BOOLEAN, FLOAT, INTEGER, TEXT, Column, Table
from fabricscope.model.tables import REJECTS, TABLES


@dataclass(frozen=True)
class View:
    table: Table
    stored: str
    needs: str | None = None
    """Only the stored rows with a value in this column belong to it."""
    newest_by: str | None = None
    """Of the rows that share this column, only the highest revision stands."""
    unpacked: tuple[str, ...] = ()
    """Projections that lead from the stored columns to its own."""

    def over(self, rows: DuckDBPyRelation) -> DuckDBPyRelation:
        if self.needs:
            rows = rows.filter(f"{self.needs} IS NOT NULL")
        if self.newest_by:
            rows = rows.project(f"*, revision = max(revision) OVER (PARTITION BY {self.newest_by}) AS newest")
            rows = rows.filter("newest")
        for projection in self.unpacked:
            rows = rows.project(projection)
        return rows.project(", ".join(f'"{name}"' for name in self.table.schema))


_JOBS_HIT = (
    """id, document ->> '$.root.job' AS own, from_json(document -> 'jobs',
       '[{"job": "VARCHAR", "gpus": "BIGINT", "slowdown": "DOUBLE", "gpu_hours_lost": "DOUBLE"}]') AS hit""",
    """id AS incident, unnest(CASE WHEN own IS NULL OR own IN [one.job FOR one IN hit] THEN hit
       ELSE hit || [{job: own, gpus: NULL, slowdown: NULL, gpu_hours_lost: NULL}] END, recursive := true)""",
)

VIEWS = {
    view.table.name: view
    for view in (
        View(INCIDENTS, INCIDENT_LOG.name, newest_by="id"),
        View(INCIDENT_JOBS, INCIDENT_LOG.name, newest_by="id", unpacked=_JOBS_HIT),
        View(INCIDENT_NOTES, INCIDENT_NOTES.name),
        *(View(rates, stored, needs="interval_ns") for stored, rates in RATES_OF.items()),
        *(View(rollup.table, rollup.name) for rollup in ROLLUPS.values()),
        *(View(table, table.name) for table in (TAILS, *TABLES.values(), INCIDENT_LOG, SILENCES, REJECTS)),
    )
}

_TYPE_NAMES = {TEXT: "VARCHAR", INTEGER: "BIGINT", FLOAT: "DOUBLE", BOOLEAN: "BOOLEAN", pl.List(INTEGER): "BIGINT[]"}

# These list the catalog, or work a table's name out as they run, so any table may be wanted.
_ANY_TABLE = re.compile(
    r"\b(show|pragma\w*|information_schema|(duckdb|pg|sqlite)_\w+|query(_table)?\W*\(|json_execute\w+|describe\W*$)"
)


def mentioned(query: str) -> set[str]:
    """The tables that a query may read. It errs towards too many, which costs only the time to open them."""
    text = query.lower()
    return set(VIEWS) if _ANY_TABLE.search(text) else set(re.findall(r"\w+", text)) & set(VIEWS)


def type_name(column: Column) -> str:
    return _TYPE_NAMES[column.dtype]
