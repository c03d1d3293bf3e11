"""The reference page of the SQL tables. `python -m fabricscope.analytics.sql.reference > docs/tables.md` renews it."""

from fabricscope.analytics.sql.catalog import VIEWS, type_name
from fabricscope.model.schema import Table

_INTRODUCTION = """\
# Tables

Every table that [SQL](sql.md) sees. Key columns are bold: a table has one row a key, and empty keys compare equal.
An empty value means unknown, never zero. A table that nothing has been written to is empty.

This page is generated from the tables' declarations, by
`python -m fabricscope.analytics.sql.reference > docs/tables.md`.
"""


def reference_page() -> str:
    tables = [view.table for view in VIEWS.values()]
    index = [
        "| Table | Holds |",
        "|---|---|",
        *(f"| [`{one.name}`](#{one.name}) | {one.description} |" for one in tables),
    ]
    return "\n".join([_INTRODUCTION, *index, *map(_section, tables)]) + "\n"


def _section(table: Table) -> str:
    pruned = f" A filter on `{table.time}` reads only the files in range." if table.time else ""
    lines = [
        "",
        f"## {table.name}",
        "",
        table.description + pruned,
        "",
        "| Column | Type | Unit | Meaning |",
        "|---|---|---|---|",
    ]
    for column in table.columns:
        name = f"**`{column.name}`**" if column.name in table.keys else f"`{column.name}`"
        lines.append(f"| {name} | {type_name(column)} | {column.unit} | {column.description} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
