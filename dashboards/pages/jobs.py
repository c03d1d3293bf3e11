"""Is a job slow, on which rank, and is it waiting or transferring?"""

from typing import Any

import polars as pl
import streamlit as st

from analytics.sql import jobs
from analytics.sql.health import Reading
from analytics.sql.jobs import Collective
from analytics.sql.period import Period
from analytics.sql.window import Window, choose
from dashboards import job_charts, markup
from dashboards.charts import AMBER, BLUE, GREEN, GREY, PURPLE, Panel
from dashboards.spelling import count, moment, span, spell
from dashboards.visit import Visit, chart, pick, split, switch, typed
from fabricmodel.errors import InputError
from fabricmodel.tables import COMPUTE, SYNCHRONISING_OPS
from fabricmodel.units import format_bytes, parse_duration

_VIEWS = {"time": "Over time", "ranks": "Ranks", "compare": "Compare periods", "all": "All collectives"}
_MEASURES = {
    "p50_ns": "P50",
    "p99_ns": "P99",
    "max_ns": "Longest",
    "transfer_p50_ns": "Transfer P50",
    "transfer_p99_ns": "Transfer P99",
}
_MOST_ROWS = 200


def show(visit: Visit) -> None:
    names = jobs.names(visit.period)
    if not visit.window.everything and (left_out := jobs.untimed(visit.site.store)):
        st.html(markup.notes([f"Left out, as they have no start time: {count(left_out, 'row')}."]))
        visit.link("jobs", "Show the whole store, with them", last="all")
    if not names:
        advice = "They come from the collectives table: NCCL Inspector, PyTorch profiler traces, or rows of your own."
        st.html(markup.empty("No job timings in this range.", advice))
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        job = pick("Job", "job", {name: name for name in names}, clears=("collective",), width=220, pin=True)
        tails = jobs.tails(visit.period, job)
        rows = {_key(row): row for row in tails.iter_rows(named=True)}
        labels = {key: _label(rows[key]) for key in sorted(rows)}
        row = (
            rows[pick("Collective", "collective", labels, default=next(iter(rows)), width=300, pin=True)]
            if rows
            else None
        )
        st.space("stretch")
        view = switch("View", "view", _VIEWS) if row else "ranks"
    if row is None:
        st.html(markup.empty("This job finished no collective in this range."))
        _ranks(visit, job, None)
        return
    collective = Collective(job, row["communicator"], row["op"], row["bytes"])
    st.html(_tiles(row))
    if view == "time":
        _over_time(visit, collective, row)
    elif view == "ranks":
        _ranks(visit, job, collective.op)
    elif view == "compare":
        _compare(visit, collective, row["p50_ns"])
    else:
        _all(tails)


def _key(row: dict[str, Any]) -> str:
    return f"{row['op']}/{row['communicator'] or ''}/{'' if row['bytes'] is None else row['bytes']}"


def _label(row: dict[str, Any]) -> str:
    size = None if row["bytes"] is None else format_bytes(row["bytes"])
    return " · ".join(part for part in (row["op"], row["communicator"], size) if part)


def _tiles(row: dict[str, Any]) -> markup.Html:
    def transfer(key: str) -> str:
        return "Waiting included" if row[key] is None else f"{spell(row[key], 'ns')} without waiting"

    return markup.tiles(
        [
            Reading(
                "Tail ratio, P99/P50", row["status"], spell(row["ratio"], "x"), f"From {count(row['n'], 'duration')}"
            ),
            ("P50", spell(row["p50_ns"], "ns"), transfer("transfer_p50_ns")),
            ("P99", spell(row["p99_ns"], "ns"), transfer("transfer_p99_ns")),
            ("Longest", spell(row["max_ns"], "ns"), "Shows one slow rank, which P99 can miss"),
        ]
    )


def _lines(rows: pl.DataFrame, names: dict[str, str]) -> pl.DataFrame:
    return rows.select("ts_ns", **names).unpivot(index="ts_ns", variable_name="line").drop_nulls()


def _over_time(visit: Visit, collective: Collective, row: dict[str, Any]) -> None:
    windows = jobs.tails_over_time(visit.period, collective)
    durations = _lines(windows.cast({"max_ns": pl.Float64}), {"Longest": "max_ns", "P99": "p99_ns", "P50": "p50_ns"})
    ratios = jobs.worst_ratios(windows).with_columns(line=pl.lit("P99/P50"))
    parts = _lines(
        jobs.waiting_and_transfer(visit.period, collective), {"Transfer": "transfer_ns", "Waiting": "waiting_ns"}
    )
    left, right = split("jobs", 1, 1)
    with left:
        st.html(markup.heading("Duration and tail ratio", "over all ranks"))
        panels = [
            Panel(
                "Duration",
                "ns",
                durations,
                {"Longest": GREY, "P99": AMBER, "P50": BLUE},
                "These rows have no start times",
            ),
            Panel("P99/P50", "x", ratios, {"P99/P50": PURPLE}, "Too few durations"),
        ]
        visit.time_chart("durations", panels, 255)
    with right:
        st.html(markup.heading("Waiting against transfer", "transfer points to the network, waiting to a late rank"))
        panel = Panel(
            "Mean rank", "ns", parts, {"Transfer": BLUE, "Waiting": GREEN}, "Cannot be told apart for this collective"
        )
        visit.time_chart("waiting", [panel], 215, titled=False)
        st.html(markup.heading("Distribution", "share of the durations"))
        (bins,) = jobs.distributions([visit.period], collective)
        chart("distribution", job_charts.distribution({"": bins}, {"P50": row["p50_ns"], "P99": row["p99_ns"]}))


def _ranks(visit: Visit, job: str, op: str | None) -> None:
    measures = {COMPUTE: "Compute time"} if not op or jobs.has_compute(visit.period, job) else {}
    measures |= ({"late": "Lateness"} if op in SYNCHRONISING_OPS else {}) | ({"duration": "Duration"} if op else {})
    with st.container(horizontal=True, vertical_alignment="center"):
        title = st.container()
        measure = switch("Measure", "measure", measures)
    heat = jobs.rank_heat(visit.period, job, COMPUTE if measure == COMPUTE or not op else op, measure == "late")
    notes = {
        "late": f"how long after the first rank each entered {op}; a late rank may have waited for an earlier stage",
        COMPUTE: "a row that stands out is a slow GPU",
        "duration": f"time in {op}; a column that stands out is a slow step for everyone",
    }
    folded = ". A cell shows the worst of its ranks and steps" * heat.folded
    title.html(markup.heading("Ranks by steps", notes[measure] + folded))
    if heat.cells.is_empty():
        st.html(markup.empty("This job reports no such timings in this range."))
    else:
        chart("ranks", job_charts.ranks_by_steps(heat, measure == "late"))


def _two_windows(visit: Visit, usual_ns: float) -> tuple[Window, Window]:
    window = visit.window
    with st.container(horizontal=True, vertical_alignment="bottom"):
        how = pick(
            "Compare", "compare", {"split": "Before and after a moment", "earlier": "With an earlier period"}, width=260
        )
        if how == "earlier":
            shift = parse_duration(typed("How much earlier", "shift", "1h", width=220))
            return Window(window.start_ns - shift, window.end_ns - shift), Window(window.start_ns, window.end_ns)
        # The first collective that a fault slows began before it, and belongs to the later period.
        before = (one.start_ns - visit.period.sample_ns - int(2 * usual_ns) for one in visit.incidents)
        onsets = [ns for ns in before if window.start_ns + window.length_ns // 20 < ns < window.end_ns]
        usual = moment(onsets[0] if onsets else window.start_ns + window.length_ns // 2, window.length_ns)
        later = choose(window, start=typed("The moment", "split", usual, width=260))
    return Window(window.start_ns, max(window.start_ns, later.start_ns - 1)), Window(later.start_ns, later.end_ns)


def _compare(visit: Visit, collective: Collective, usual_ns: float) -> None:
    try:
        windows = _two_windows(visit, usual_ns)
    except InputError as error:
        st.html(markup.empty("Those periods cannot be compared.", str(error)))
        return
    periods = [Period(visit.site.store, window) for window in windows]
    before, after = jobs.compare(periods, collective)
    if not (before and after):
        st.html(
            markup.empty(
                "This collective did not run in both periods.", f"There is nothing from {span(windows[bool(before)])}."
            )
        )
        return
    rows = [("Durations", f"{before['n']:,}", f"{after['n']:,}", "")]
    for key, name in (*_MEASURES.items(), ("ratio", "P99/P50")):
        old, new, unit = before[key], after[key], "x" if key == "ratio" else "ns"
        rows.append((name, spell(old, unit), spell(new, unit), _change(old, new)))
    left, right = split("compare", 1, 1)
    left.html(markup.table(["", "Earlier", "Later", "Change"], rows, (1, 2, 3)))
    left.html(markup.notes([f"Earlier: {span(windows[0])}", f"Later: {span(windows[1])}"]))
    with right:
        st.html(markup.heading("Distribution", "share of the durations"))
        chart(
            "compared",
            job_charts.distribution(
                dict(zip(("Earlier", "Later"), jobs.distributions(periods, collective), strict=True)), {}
            ),
        )


def _change(old: float | None, new: float | None) -> str:
    if not old or new is None:
        return ""
    return spell(new / old, "x") if new >= 2 * old else f"{round(100 * (new / old - 1)):+d}%"


def _all(tails: pl.DataFrame) -> None:
    rows = [
        (
            _label(row),
            markup.status(row["status"]),
            spell(row["ratio"], "x"),
            f"{row['n']:,}",
            *(spell(row[key], "ns") for key in _MEASURES),
        )
        for row in tails.head(_MOST_ROWS).iter_rows(named=True)
    ]
    st.html(
        markup.heading(
            "All collectives",
            f"the worst {len(rows)} of {tails.height:,}" if tails.height > len(rows) else "worst first",
        )
    )
    st.html(markup.table(["Collective", "Status", "P99/P50", "Durations", *_MEASURES.values()], rows, range(2, 9)))
