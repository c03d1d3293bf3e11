"""A read-only SQL editor, with the schema beside it."""

import json
import time
from dataclasses import dataclass, replace

import polars as pl
import streamlit as st

from fabricscope.analytics.sql.catalog import VIEWS, type_name
from fabricscope.analytics.sql.limited import Limits, Result, run_limited
from fabricscope.analytics.sql.named_queries import for_range, named_queries, uses_range
from fabricscope.analytics.sql.window import Window
from fabricscope.dashboards import markup
from fabricscope.dashboards.markup import tag
from fabricscope.dashboards.parts import result_chart
from fabricscope.dashboards.spelling import span
from fabricscope.dashboards.visit import Visit, chart, pick, range_in_url, select, split, switch
from fabricscope.model.errors import InputError
from fabricscope.model.text import plural, to_csv
from fabricscope.model.units import format_bytes

LIMITS = Limits()
_FIRST_QUERY = "SELECT *\nFROM queue_rates\nWHERE $in_range(ts_ns)\nLIMIT 100"
_EXACT_IN_A_BROWSER = 2**53


@dataclass(frozen=True)
class _Run:
    query: str
    """As it stood in the editor."""
    asked: dict[str, str]
    """The range in the URL then."""
    window: Window
    result: Result | None = None
    seconds: float = 0
    error: str = ""


def show(visit: Visit) -> None:
    editor, schema = split("sql", 2.1, 1)
    with editor:
        query = _editor()
        if st.session_state.pop("run-now", False):
            _run(visit, query)
        if run := st.session_state.get("run"):
            _answer(run, query)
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


def _load(text: str) -> None:
    """A new key makes a new editor, so that no edit which the browser still holds can outlive it."""
    st.session_state["draft"] = text
    st.session_state["editors"] = st.session_state.get("editors", 0) + 1


def _editor() -> str:
    """Its text. The session keeps that while other pages are shown, and the URL has the query that last ran."""

    def load_named() -> None:
        if name := st.session_state["named"]:
            _load(named_queries()[name].template)
            st.session_state["run-now"] = True
        st.session_state["named"] = None

    def edited(key: str) -> None:
        if key == f"query-{st.session_state['editors']}":
            st.session_state["draft"] = st.session_state[key]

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
    linked, seen = st.query_params.get("q"), st.session_state.get("linked")
    if linked and linked != seen and not st.session_state.get("run-now"):
        st.session_state["linked"] = linked
        _load(linked)
    elif "draft" not in st.session_state:
        _load(_FIRST_QUERY)
    elif seen and not linked:
        select(q=seen)
    key = f"query-{st.session_state['editors']}"
    if key not in st.session_state:
        st.session_state[key] = st.session_state["draft"]
    st.text_area("Query", key=key, height=230, on_change=edited, args=(key,), label_visibility="collapsed")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.button(
            "Run",
            type="primary",
            icon=":material/play_arrow:",
            shortcut="Ctrl+Enter",
            on_click=lambda: st.session_state.update({"run-now": True}),
        )
        limits = f"{LIMITS.seconds:g} s, {format_bytes(LIMITS.memory_bytes)} and {LIMITS.rows:,} rows"
        st.caption(f"Read-only DuckDB SQL, limited to {limits}. `$in_range(ts_ns)` stands for the time range.")
    return str(st.session_state[key]).strip()


def _run(visit: Visit, query: str) -> None:
    """Only a click runs a query. A link fills the editor, so that opening one costs nothing."""
    if query != st.session_state.get("linked"):
        select(x=None, y=None, series=None)
    select(q=query or None)
    st.session_state["linked"] = query
    run, began = _Run(query, range_in_url(), visit.window), time.monotonic()
    st.session_state["run"] = replace(run, error="It was interrupted. Run it again.")
    try:
        with st.spinner("Running"):
            result = run_limited(visit.site.store.location, for_range(query, visit.window), LIMITS)
            st.session_state["run"] = replace(run, result=result, seconds=time.monotonic() - began)
    except InputError as error:
        st.session_state["run"] = replace(run, error=str(error))


def _answer(run: _Run, query: str) -> None:
    """An answer is shown only beside the text and the range that it is for."""
    if run.query != query:
        st.html(markup.empty("The query has changed.", "Press Run for its answer."))
    elif uses_range(query) and run.asked != range_in_url():
        st.html(markup.empty("The time range has changed.", "Press Run for the answer in this range."))
    elif run.result:
        _result(run, run.result)
        if uses_range(query):
            with st.expander("The SQL that ran, with the range filled in"):
                st.code(for_range(query, run.window), "sql", wrap_lines=True)
    else:
        st.html(tag("div", tag("b", "The query did not run."), tag("pre", run.error, style="error"), style="empty"))


def _result(run: _Run, result: Result) -> None:
    rows = result.rows
    with st.container(horizontal=True, vertical_alignment="center"):
        cut = "; there are more, which fabricscope sql can export" * result.cut_short
        when = f"for {span(run.window)}" if uses_range(run.query) else "without regard to the time range"
        st.html(markup.heading(plural(rows.height, "row"), f"in {run.seconds:.1f} s, {when}{cut}"))
        view = switch("Show as", "as", {"table": "Table", "chart": "Chart"})
        st.download_button(
            "CSV",
            lambda: to_csv(rows.columns, _with_exact_times(rows).iter_rows()),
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


def _with_exact_times(rows: pl.DataFrame) -> pl.DataFrame:
    """As text, since the times of Python and of JavaScript cannot hold nanoseconds."""
    return pl.DataFrame([column.cast(pl.String) if column.dtype == pl.Datetime else column for column in rows])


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
        return column.cast(pl.String) if too_long else column

    return pl.DataFrame([shown(column) for column in _with_exact_times(rows)])
