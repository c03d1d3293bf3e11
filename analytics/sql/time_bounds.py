"""Lets a query prune files when it counts back from the newest row, or compares times with a fraction.

DuckDB hands a scan only comparisons with integer constants. So where a condition implies one, it is added beside it.
The result is the same, and a query in any other form is left as it is.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import duckdb

from fabricscope.analytics.sql.catalog import VIEWS, View

Node = dict[str, Any]

_WORTH_PARSING = re.compile(r"\b(ts|start)_ns\b", re.IGNORECASE)
_STEADY_FUNCTIONS = re.compile(r"[-+*/]|//|epoch(_[nmu]s)?|now|ago_ns|trunc|to_\w+s")
_STEADY_CLASSES = ("CONSTANT", "CAST", "FUNCTION", "PARAMETER", "SUBQUERY", "TYPE")
_CLAUSES = ("where_clause", "group_expressions", "group_sets", "having", "qualify", "sample", "modifiers")
_AT_LEAST = {
    "COMPARE_GREATERTHAN": [("left", "right")],
    "COMPARE_GREATERTHANOREQUALTO": [("left", "right")],
    "COMPARE_LESSTHAN": [("right", "left")],
    "COMPARE_LESSTHANOREQUALTO": [("right", "left")],
    "COMPARE_EQUAL": [("left", "right"), ("right", "left")],
    "COMPARE_BETWEEN": [("input", "lower")],
}
# A time compared with a DOUBLE is rounded to one first.
_ROUNDING_NS = 2048


class TimeBounds:
    def __init__(self, db: duckdb.DuckDBPyConnection, newest: Callable[[View], int | None], values: Any) -> None:
        """`newest` gives a table's last time; `values` are those of the query's parameters."""
        self._db, self._newest = db, newest
        self._values = values if hasattr(values, "keys") else {str(n + 1): v for n, v in enumerate(values or ())}
        self._shadowed: set[str] = set()

    def added_to(self, query: str) -> str:
        if not _WORTH_PARSING.search(query):
            return query
        tree = self._parse(query)
        if tree["error"] or len(tree["statements"]) != 1:
            return query
        self._shadowed = {cte["key"].lower() for node in _nodes(tree) for cte in node.get("cte_map", {}).get("map", ())}
        # A column without an alias is named after its expression, so the select list stays as it was written.
        selects = [node for node in _nodes(tree, skip="select_list") if node.get("type") == "SELECT_NODE"]
        found = [(select, bound) for select in selects for bound in self._bounds(select)]
        for select, (column, low_ns) in found:
            implied = self._select(f"SELECT 1 WHERE x >= {low_ns}")["where_clause"] | {"left": column}
            both = self._select("SELECT 1 WHERE a AND b")["where_clause"]
            given = select.get("where_clause")
            select["where_clause"] = both | {"children": [given, implied]} if given else implied
        return self._text(tree) if found else query

    def _bounds(self, select: Node) -> Iterator[tuple[Node, int]]:
        if newest := self._newest_only(select):
            yield newest
        for condition in _conjuncts(select.get("where_clause")):
            for column, limit in _AT_LEAST.get(condition["type"], ()):
                if self._timed(select, condition[column]) and (low_ns := self._value(condition[limit])) is not None:
                    yield condition[column], low_ns

    def _timed(self, select: Node, column: Node) -> View | None:
        """The table of this SELECT's own FROM whose time column this is."""
        names = [name.lower() for name in column.get("column_names", ())]
        for table in _tables(select["from_table"]):
            name = table["table_name"].lower()
            view, alias = VIEWS.get(name), (table["alias"] or name).lower()
            plain = len(table["qualified_name"]["path"]) == 1 and not table["column_name_alias"] and not table["sample"]
            if view and plain and name not in self._shadowed and names in ([view.table.time], [alias, view.table.time]):
                return view
        return None

    def _newest_only(self, select: Node) -> tuple[Node, int] | None:
        """For `SELECT max(ts_ns) FROM table`, perhaps less a constant: the column and its highest value."""
        clauses = any(map(select.get, _CLAUSES))
        if clauses or select["from_table"]["type"] != "BASE_TABLE" or len(select["select_list"]) != 1:
            return None
        maxima = [node for node in _nodes(select["select_list"]) if node.get("function_name", "").lower() == "max"]
        if len(maxima) != 1 or maxima[0]["class"] != "FUNCTION" or maxima[0].get("filter"):
            return None
        column, *more = [argument["expression"] for argument in maxima[0].get("arguments", ())] or [{}]
        rest = [node for node in _nodes(select["select_list"]) if node is not maxima[0] and node is not column]
        if more or not all(_steady(node) and node.get("class") != "SUBQUERY" for node in rest):
            return None
        newest_ns = self._newest(view) if (view := self._timed(select, column)) else None
        return None if newest_ns is None else (column, newest_ns)

    def _value(self, expression: Node) -> int | None:
        """A time no later than the expression's value, if DuckDB could not prune by the expression itself."""
        if expression.get("literal", {}).get("kind") == "INTEGER":
            return None
        expression, counts_back = json.loads(json.dumps(expression)), False
        for node in list(_nodes(expression)):
            if node.get("class") == "SUBQUERY":
                select = node["subquery"]["node"]
                scalar = node["subquery_type"] == "SCALAR" and select["type"] == "SELECT_NODE"
                if not scalar or not (newest := self._newest_only(select)):
                    return None
                known = self._select(f"SELECT {newest[1]}::BIGINT")
                select["from_table"], counts_back = known["from_table"], True
                newest[0].clear()
                newest[0].update(known["select_list"][0])
        nodes = list(_nodes(expression))
        if not all(_steady(node) or node.get("function_name", "").lower() == "max" for node in nodes):
            return None
        tree = self._parse("SELECT x, typeof(x) FROM (SELECT 1 AS x)")
        inner = tree["statements"][0]["node"]["from_table"]["subquery"]["node"]
        inner["select_list"] = [expression | {"alias": "x"}]
        try:
            values = {node["identifier"]: self._values[node["identifier"]] for node in nodes if "identifier" in node}
            ((value, kind),) = self._db.execute(self._text(tree), values or None).fetchall()
        except (duckdb.Error, KeyError):  # the query itself will say what is wrong
            return None
        if not isinstance(value, int | float | Decimal) or kind == "FLOAT" or not 0 < value < 2**63:
            return None
        return math.floor(value) - _ROUNDING_NS if counts_back or not isinstance(value, int) else None

    def _parse(self, query: str) -> Node:
        parse = "SELECT json_serialize_sql(?::VARCHAR)"
        return dict(json.loads(self._db.execute(parse, [query]).fetchall()[0][0]))

    def _select(self, query: str) -> Node:
        return dict(self._parse(query)["statements"][0]["node"])

    def _text(self, tree: Node) -> str:
        return str(self._db.execute("SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)]).fetchall()[0][0])


def _nodes(tree: Any, skip: str = "") -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
        tree = [value for key, value in tree.items() if key != skip]
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child, skip)


def _conjuncts(condition: Node | None) -> Iterator[Node]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        for child in condition["children"]:
            yield from _conjuncts(child)
    elif condition:
        yield condition


def _tables(source: Node) -> Iterator[Node]:
    if source["type"] == "JOIN":
        yield from (*_tables(source["left"]), *_tables(source["right"]))
    elif source["type"] == "BASE_TABLE":
        yield source


def _steady(node: Node) -> bool:
    """Whether it is the same for every row."""
    if node.get("class") == "FUNCTION":
        return bool(_STEADY_FUNCTIONS.fullmatch(node["function_name"].lower()))
    return node.get("class", "CONSTANT") in _STEADY_CLASSES
