"""Is a job slow, on which rank, and is it waiting or transferring?"""

from typing import Any

import polars as pl
import streamlit as st

from fabricscope.analytics.views import incidents, jobs
from fabricscope.analytics.views.health import Indicator, Status
from fabricscope.analytics.views.jobs import Collective
from fabricscope.analytics.why.records import Records
from fabricscope.analytics.why.verdict import explain
from fabricscope.dashboards import markup
from fabricscope.dashboards.charts import AMBER, BLUE, GREEN, GREY, PURPLE, Panel
from fabricscope.dashboards.pages import job_comparison
from fabricscope.dashboards.pages.job_comparison import MEASURES
from fabricscope.dashboards.parts import job_charts
from fabricscope.dashboards.parts.job_answer import answer_card
from fabricscope.dashboards.spelling import spell
from fabricscope.dashboards.visit import Visit, chart, pick, split, switch
from fabricscope.model.tables import COMPUTE, SYNCHRONISING_OPS
from fabricscope.model.text import plural
from fabricscope.model.topology import natural_key
from fabricscope.model.units import format_bytes

_VIEWS = {"time": "Over time", "ranks": "Ranks", "compare": "Compare periods", "all": "All collectives"}
_SOURCES = "They come from the collectives table: NCCL Inspector, PyTorch profiler traces, or rows of your own."
_MOST_ROWS = 200


def show(visit: Visit) -> None:
    names, records = jobs.names(visit.period), Records([visit.site.store], visit.incidents, visit.window)
    if not visit.window.everything and (left_out := jobs.untimed(visit.site.store)):
        st.html(markup.notes([f"Left out, as they have no start time: {plural(left_out, 'row')}."]))
        visit.link("jobs", "Show the whole store, with them", last="all")
    if not records.jobs and not st.query_params.get("job"):
        st.html(markup.empty("No job timings in this range.", _SOURCES))
        return
    hit = (job for one in visit.incidents for job in incidents.jobs_of(one))
    worst = next(hit, None) or next(iter(names or records.jobs), None)
    options = {name: name for name in sorted(records.jobs, key=natural_key)}
    job = pick("Job", "job", options, default=worst, clears=("collective",), any_value=True, pin=True, width=220)
    if job in records.jobs:
        st.html(answer_card(explain(records, job), is_stale=visit.current and bool(visit.fresh.why)))
    visit.list_incidents(incidents.of_job(visit.incidents, job))
    if job not in names:
        advice = "Choose another job, or widen the range." if names else _SOURCES
        st.html(markup.empty(f"No timings of the job {job} in this range.", advice))
        return
    tails = jobs.tails(visit.period, job)
    rows = {_key(row): row for row in tails.iter_rows(named=True)}
    if not rows:
        st.html(markup.empty("This job finished no collective in this range."))
        _ranks(visit, job, None)
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        labels = {key: _label(rows[key]) for key in sorted(rows)}
        chosen = pick("Collective", "collective", labels, default=next(iter(rows)), any_value=True, pin=True, width=300)
        st.space("stretch")
        view = switch("View", "view", _VIEWS)
    if chosen not in rows:
        st.html(markup.empty(f"This job finished no {chosen} in this range.", "Choose another collective."))
        return
    row = rows[chosen]
    collective = Collective(job, row["communicator"], row["op"], row["bytes"])
    st.html(_tiles(visit, row))
    if view == "time":
        _over_time(visit, collective, row)
    elif view == "ranks":
        _ranks(visit, job, collective)
    elif view == "compare":
        job_comparison.show(visit, collective, row["p50_ns"])
    else:
        _all(visit, tails)


def _key(row: dict[str, Any]) -> str:
    return f"{row['op']}/{row['communicator'] or ''}/{'' if row['bytes'] is None else row['bytes']}"


def _label(row: dict[str, Any]) -> str:
    size = None if row["bytes"] is None else format_bytes(row["bytes"])
    return " · ".join(part for part in (row["op"], row["communicator"], size) if part)


def _status(visit: Visit, row: dict[str, Any]) -> tuple[Status, str | None]:
    """A job that has stalled, or is slow in every step, has a fine ratio. So does one that is no longer heard."""
    hit = any(one.state == "open" and one.severity != "info" for one in incidents.of_job(visit.incidents, row["job"]))
    if row["status"] == "healthy" and (hit or (visit.current and visit.fresh.why)):
        return "unknown", "incident open" if hit else "not live"
    return row["status"], None


def _tiles(visit: Visit, row: dict[str, Any]) -> markup.Html:
    status, word = _status(visit, row)

    def transfer(key: str) -> str:
        return "Waiting included" if row[key] is None else f"{spell(row[key], 'ns')} without waiting"

    return markup.tiles(
        [
            Indicator(
                "Tail ratio, P99/P50", status, spell(row["ratio"], "x"), f"From {plural(row['n'], 'duration')}", word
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
    shaded = incidents.of_job(visit.incidents, collective.job)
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
        visit.time_chart("durations", panels, shaded, 255)
    with right:
        st.html(markup.heading("Waiting against transfer", "transfer points to the network, waiting to a late rank"))
        panel = Panel(
            "Mean rank", "ns", parts, {"Transfer": BLUE, "Waiting": GREEN}, "Cannot be told apart for this collective"
        )
        visit.time_chart("waiting", [panel], shaded, 215, titled=False)
        st.html(markup.heading("Distribution", "share of the durations"))
        (bins,) = jobs.distributions([visit.period], collective)
        chart("distribution", job_charts.distribution({"": bins}, {"P50": row["p50_ns"], "P99": row["p99_ns"]}))


def _ranks(visit: Visit, job: str, collective: Collective | None) -> None:
    period, op = visit.period, collective and collective.op
    every, own = jobs.ranks_of(period, job), jobs.ranks_of(period, job, collective)
    measures = {}
    if not collective or jobs.has_compute(period, job):
        measures = {COMPUTE: "Compute time"} | ({"all": "Compute time, whole job"} if own != every else {})
    measures |= ({"late": "Lateness"} if op in SYNCHRONISING_OPS else {}) | ({"duration": "Duration"} if op else {})
    with st.container(horizontal=True, vertical_alignment="center"):
        title = st.container()
        measure = switch("Measure", "measure", measures)
    if collective and measure in ("late", "duration"):
        heat = jobs.collective_heat(period, collective, lateness=measure == "late")
    else:
        heat = jobs.compute_heat(period, job, every if measure == "all" else own)
    notes = {
        "late": f"how long after the first rank each entered {op}; a late rank may have waited for an earlier stage",
        "duration": f"time in {op}; a column that stands out is a slow step for everyone",
    } | dict.fromkeys((COMPUTE, "all"), "a row that stands out is a slow GPU")
    group = f" of {collective.communicator}" if collective and collective.communicator and measure != "all" else ""
    folded = ". A cell shows the worst of its ranks and steps" * heat.folded
    title.html(markup.heading(f"Ranks{group} by steps", notes[measure] + folded))
    if heat.cells.is_empty():
        st.html(markup.empty("This job reports no such timings in this range."))
    else:
        chart("ranks", job_charts.ranks_by_steps(heat, measure == "late"))


def _all(visit: Visit, tails: pl.DataFrame) -> None:
    rows = [
        (
            _label(row),
            markup.status(*_status(visit, row)),
            spell(row["ratio"], "x"),
            f"{row['n']:,}",
            *(spell(row[key], "ns") for key in MEASURES),
        )
        for row in tails.head(_MOST_ROWS).iter_rows(named=True)
    ]
    st.html(
        markup.heading(
            "All collectives",
            f"the worst {len(rows)} of {tails.height:,}" if tails.height > len(rows) else "worst first",
        )
    )
    st.html(markup.table(["Collective", "Status", "P99/P50", "Durations", *MEASURES.values()], rows, range(2, 9)))
