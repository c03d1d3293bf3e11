"""A read-only SQL editor, with the schema beside it."""

import json
import time
from dataclasses import dataclass

import polars as pl
import streamlit as st

from analytics.sql.catalog import VIEWS, type_name
from analytics.sql.limited import Limits, Result, run_limited
from analytics.sql.named_queries import named_queries
from dashboards import markup, result_chart
from dashboards.markup import tag
from dashboards.spelling import count
from dashboards.visit import Visit, chart, pick, select, split, switch
from fabricmodel.errors import InputError
from fabricmodel.text import to_csv
from fabricmodel.units import format_bytes

LIMITS = Limits()
_EXACT_IN_A_BROWSER = 2**53


@dataclass(frozen=True)
class _Run:
    query: str
    result: Result | None = None
    seconds: float = 0
    error: str = ""


def show(visit: Visit) -> None:
    editor, schema = split("sql", 2.1, 1)
    with editor:
        query = _editor(visit)
        run = _run(visit, query)
        if run and run.result:
            _result(run.result, run.seconds)
        elif run:
            st.html(tag("div", tag("b", "The query did not run."), tag("pre", run.error, style="error"), style="empty"))
    with schema:
        table = VIEWS[pick("Tables", "table", {name: name for name in VIEWS}, default="queue_rates")].table
        rows = [
            (
                tag("div", tag("code", one.name), tag("div", type_name(one).lower(), style="detail")),
                f"{one.description}" + f" ({one.unit})" * bool(one.unit),
            )
            for one in table.columns
        ]
        st.html(markup.join([tag("p", table.description, style="detail"), markup.table(["Column", "Meaning"], rows)]))


def _editor(visit: Visit) -> str:
    def load_named() -> None:
        if name := st.session_state["named"]:
            submit(named_queries()[name].sql(visit.window))
        st.session_state["named"] = None

    def submit(text: str) -> None:
        select(q=text.strip() or None, x=None, y=None, series=None)
        st.session_state["run-now"] = True

    questions = {name: one.question for name, one in named_queries().items()}
    hint = "Choose a question, to be answered for the time range"
    st.selectbox(
        "Named queries",
        list(questions),
        None,
        lambda name: questions[name],
        "named",
        on_change=load_named,
        placeholder=hint,
    )
    query = st.query_params.get("q", "")
    if st.session_state.get("shown-query") != query or "query" not in st.session_state:
        st.session_state["shown-query"] = st.session_state["query"] = (
            query or f"SELECT *\nFROM queue_rates\nWHERE {visit.window.on('ts_ns')}\nLIMIT 100"
        )
    with st.form("editor", border=False):
        st.text_area("Query", key="query", height=230, label_visibility="collapsed")
        with st.container(horizontal=True, vertical_alignment="center"):
            st.form_submit_button(
                "Run", type="primary", icon=":material/play_arrow:", on_click=lambda: submit(st.session_state["query"])
            )
            limits = f"{LIMITS.seconds:g} s, {format_bytes(LIMITS.memory_bytes)} and {LIMITS.rows:,} rows"
            st.caption(f"Ctrl+Enter runs it. Read-only DuckDB SQL, limited to {limits}.")
    return query


def _run(visit: Visit, query: str) -> _Run | None:
    """Only a click runs a query. A link fills the editor, so that opening one costs nothing."""
    if st.session_state.pop("run-now", False) and query:
        began = time.monotonic()
        try:
            with st.spinner("Running"):
                result = run_limited(visit.site.store.location, query, LIMITS)
            st.session_state["run"] = _Run(query, result, time.monotonic() - began)
        except InputError as error:
            st.session_state["run"] = _Run(query, error=str(error))
    last: _Run | None = st.session_state.get("run")
    return last if last and last.query == query else None


def _result(result: Result, seconds: float) -> None:
    rows = result.rows
    with st.container(horizontal=True, vertical_alignment="center"):
        cut = "; there are more, which fabricscope sql can export" * result.cut_short
        st.html(markup.heading(count(rows.height, "row"), f"in {seconds:.1f} s{cut}"))
        view = switch("Show as", "as", {"table": "Table", "chart": "Chart"})
        st.download_button(
            "CSV",
            lambda: to_csv(rows.columns, rows.iter_rows()),
            "query.csv",
            "text/csv",
            on_click="ignore",
            icon=":material/download:",
        )
    if view == "table":
        st.dataframe(_for_a_browser(rows), hide_index=True, placeholder="")
        return
    xs, ys, labels = result_chart.candidates(rows)
    if not ys or rows.is_empty():
        st.html(markup.empty("A chart needs rows with a numeric column."))
        return
    with st.container(horizontal=True):
        x = pick("Across", "x", {name: name for name in xs})
        y = pick("Up", "y", {name: name for name in ys}, default=next((name for name in ys if name != x), None))
        series = pick("A line for each", "series", {"": "None"} | {name: name for name in labels})
    chart("result", result_chart.draw(rows, x, y, series or None))


def _for_a_browser(rows: pl.DataFrame) -> pl.DataFrame:
    """JavaScript would round times in nanoseconds, so those go as text; so does anything nested."""

    def shown(column: pl.Series) -> pl.Series:
        if column.dtype.is_nested() or column.dtype == pl.Binary:
            return pl.Series(
                column.name,
                [None if one is None else json.dumps(one, default=str) for one in column.to_list()],
                pl.String,
            )
        exact = column.dtype.is_integer() or column.dtype.is_decimal()
        too_long = exact and (column.cast(pl.Float64).abs() >= _EXACT_IN_A_BROWSER).any()
        return column.cast(pl.String) if too_long or column.dtype == pl.Datetime else column

    return pl.DataFrame([shown(column) for column in rows])
