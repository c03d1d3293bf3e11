"""`straggler`: a rank that keeps its job waiting, step after step.

Compute time decides, against the rank's data-parallel peers, which have the same work: the last to arrive may only be
waiting for its pipeline. Without compute times, the rank with the shortest duration is the one that came last.
"""

from collections.abc import Iterator

import polars as pl
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment
from analytics.diagnosis.job_findings import job_query, job_sample, root_of_ranks
from analytics.diagnosis.jobs import GROUP, Jobs
from fabricmodel.incident import Evidence
from fabricmodel.settings import Settings
from fabricmodel.tables import COMPUTE, SYNCHRONISING_OPS
from fabricmodel.units import format_duration

# A short look is quick to see a large slowdown; a long one sees a small slowdown through the noise.
_LOOKS = (5, 20)
_MEDIAN_OF_DIFFERENCES_TO_ERROR = 1.05 * 1.25


class Limits(Settings):
    slower_by: float = Field(1.15, gt=1)
    """A rank is slow when it computes for this many times as long as its peers."""
    in_share_of_steps: float = Field(0.8, gt=0, le=1)
    """A rank has to be slow, or last, in this share of the recent steps."""
    beyond_noise: float = Field(5, gt=0)
    """It has to be slow by this many standard errors of the job's own jitter, which uneven batches can make large."""
    late_by: float = Field(0.5, gt=0)
    """Without compute times, a rank is late when the others wait for this share of the transfer time."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    jobs = moment.jobs
    if not jobs.changed:
        return
    compute = jobs.rows.filter(pl.col("op") == COMPUTE, pl.col("duration_ns") > 0)
    timed = compute["job"].unique().implode()
    for slow, measured in ((_slow_compute(jobs, compute, limits), True), (_late_arrivals(jobs, timed, limits), False)):
        places: dict[tuple[str, str], list[dict[str, float]]] = {}
        for row in slow.filter(pl.col("job").is_in(list(jobs.by_name))).sort("job", "rank").iter_rows(named=True):
            host = jobs.by_name[row["job"]].hosts.get(row["rank"])
            places.setdefault((row["job"], host or f"rank {row['rank']}"), []).append(row)
        for (job, place), rows in places.items():
            yield _finding(moment, job, place, rows, measured)


def _slow_compute(jobs: Jobs, compute: pl.DataFrame, limits: Limits) -> pl.DataFrame:
    excess, back = pl.col("excess"), pl.col("back")
    steps = (
        compute.lazy()
        .join(_peer_groups(jobs), on=["job", "rank"], how="left")
        .with_columns(
            normal_ns=pl.col("duration_ns").quantile(0.5, "lower").over("job", "peers", "seq"),
            others=pl.len().over("job", "peers", "seq") - 1,
        )
        .filter(pl.col("others") > 0)
        .with_columns(excess=(pl.col("duration_ns") / pl.col("normal_ns")).log())
        .sort("seq")
        .with_columns(
            back=pl.int_range(pl.len(), 0, -1).over("job", "rank"),
            jitter=pl.col("duration_ns").log().diff().abs().over("job", "rank"),
        )
        .with_columns(jitter=pl.median("jitter").over("job").fill_null(0))
        .collect()
    )
    least = pl.lit(limits.slower_by).log()
    if not steps.select((excess.filter(back == 1) > least / 2).any()).item():
        return steps.clear()
    looks = (
        steps.lazy()
        .filter(back <= look)
        .group_by("job", "rank")
        .agg(
            pl.median("duration_ns", "normal_ns"),
            pl.min("start_ns"),
            steps=pl.len(),
            slow=(
                (excess.median() > least)
                & (
                    excess.median()
                    > limits.beyond_noise * _MEDIAN_OF_DIFFERENCES_TO_ERROR * pl.first("jitter") / look**0.5
                )
                & ((excess > least / 2).mean() >= limits.in_share_of_steps)
                & (excess.last() > least / 2)
                & pl.any("new")
            ),
        )
        .filter("slow", steps=look)
        for look in _LOOKS
    )
    return pl.concat(looks).unique(["job", "rank"], keep="first").collect()


def _peer_groups(jobs: Jobs) -> pl.LazyFrame:
    """Each rank's data-parallel group: of its synchronising communicators, the one over the most hosts and ranks."""
    members = jobs.rows.lazy().filter(pl.col("op").is_in(SYNCHRONISING_OPS)).unique(["job", "communicator", "rank"])
    return (
        members.with_columns(
            hosts=pl.n_unique("host").over("job", "communicator"), size=pl.len().over("job", "communicator")
        )
        .filter(pl.col("size") > 1)
        .sort("hosts", "size", "communicator")
        .unique(["job", "rank"], keep="last")
        .select("job", "rank", peers="communicator")
    )


def _late_arrivals(jobs: Jobs, timed: pl.Series, limits: Limits) -> pl.DataFrame:
    recent = jobs.instances.filter(~pl.col("job").is_in(timed), pl.col("ranks") > 1)
    if recent.is_empty():
        return recent.rename({"last_rank": "rank"})
    look = 2 * _LOOKS[0]
    waited = pl.col("longest_ns") - pl.col("transfer_ns")
    return (
        recent.group_by(GROUP)
        .tail(look)
        .filter(waited > limits.late_by * pl.col("transfer_ns"))
        .group_by(*GROUP, rank="last_rank")
        .agg(pl.any("new"), steps=pl.len(), duration_ns=waited.median(), normal_ns=0, start_ns=pl.min("event_ns"))
        .filter("new", pl.col("steps") >= limits.in_share_of_steps * look)
        .sort("duration_ns")
        .unique(["job", "rank"], keep="last")
    )


def _finding(moment: Moment, name: str, place: str, rows: list[dict[str, float]], measured: bool) -> Finding:
    job = moment.jobs.by_name[name]
    root = root_of_ranks(job, [int(row["rank"]) for row in rows])
    worst = max(rows, key=lambda row: row["duration_ns"] - row["normal_ns"])
    took, normal = worst["duration_ns"], worst["normal_ns"]
    if measured:
        summary = f"{root} computes for {format_duration(took)} a step, {took / normal:.1f}x as long as its peers."
        evidence = Evidence(what="compute time in a step", value=took, unit="ns", normal=normal, device=root.device)
    else:
        summary = f"{root} arrives last, and keeps the other ranks waiting for {format_duration(took)} each time."
        evidence = Evidence(what="time that the others wait", value=took, unit="ns", normal=0, device=root.device)
    step_ns = job.step_ns
    gaps = {
        "No compute times: a rank that is last may only be waiting for its pipeline.": not measured,
        "No step times, so its cost is unknown.": not step_ns,
    }
    return Finding(
        kind="straggler",
        layer="compute" if measured else "unknown",
        severity="warn",
        root=root,
        key=("rank", name, place),
        sample=job_sample(moment, job),
        summary=summary + (" The network is not at fault." if measured else ""),
        action=f"Check the GPU clocks, temperature, errors and data loading of {root}; replace the worker if it lasts.",
        evidence=(evidence,),
        query=job_query(
            name,
            "rank, op, count(*) AS n, median(duration_ns) AS median_ns",
            f"op {'=' if measured else '<>'} '{COMPUTE}'",
            "GROUP BY ALL ORDER BY median_ns" + (" DESC" if measured else ""),
        ),
        missing=tuple(gap for gap, lacking in gaps.items() if lacking),
        weight=0,
        samples_to_open=1,
        onset_ns=int(worst["start_ns"]) if worst["start_ns"] is not None else None,
        lost_share=min(1, (took - normal) / step_ns) if step_ns else None,
    )


DETECTOR = Detector("straggler", Limits, ("collectives.duration_ns",), detect)
