"""`hang`: ranks sit in a collective that does not end. The root has not entered it, and waits in no other."""

from collections.abc import Iterator

import polars as pl
from pydantic import Field

from analytics.diagnosis.fabric import Sample
from analytics.diagnosis.finding import Detector, Finding, Moment
from analytics.diagnosis.job_findings import job_query, root_of_ranks
from analytics.diagnosis.jobs import Job, Jobs
from analytics.diagnosis.wording import plural
from fabricmodel.incident import Evidence
from fabricmodel.settings import Duration, Settings
from fabricmodel.tables import COMPUTE
from fabricmodel.units import MINUTE, SECOND, format_duration


class Limits(Settings):
    after: Duration = 3 * SECOND
    """The least time without progress that is a hang."""
    after_steps: float = Field(5, gt=1)
    """A hang must also have lasted this many normal steps."""
    after_without_baseline: Duration = 2 * MINUTE
    """The limit for a job whose step time is not known yet."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    now_ns = moment.fabric.now_ns
    for job in moment.jobs.by_name.values():
        if not job.waiting or (job.ended_ns is not None and job.ended_ns <= now_ns):
            continue
        limit = (
            max(limits.after, limits.after_steps * job.baseline_ns)
            if job.baseline_ns
            else limits.after_without_baseline
        )
        # A dump taken during a hang is all there is: no clock runs on after it to show the wait.
        dumped = moment.last and job.baseline_ns is None
        if now_ns - job.last_ns > limit or dumped:
            yield _finding(moment, job)


def _absent(jobs: Jobs, job: Job, stuck: pl.DataFrame) -> list[int]:
    """Members of a stuck collective that have not entered it and are not stuck elsewhere."""
    rows, absent = jobs.rows.filter(pl.col("job") == job.name), set[int]()
    for (communicator, op, seq), entered in stuck.group_by("communicator", "op", "seq"):
        group = rows.filter(pl.col("communicator").eq_missing(communicator), pl.col("op") != COMPUTE)
        members, size = set(group["rank"]), entered.select(pl.max("n_ranks")).item() or 0
        if len(members) < size:
            everyone = set(jobs.placement.filter(pl.col("job") == job.name)["rank"]) or set(range(job.ranks))
            members |= everyone if size == len(everyone) else everyone - set(rows["rank"])
        absent |= members - set(group.filter(pl.col("op") == op, pl.col("seq") >= seq)["rank"])
    return sorted(absent - set(stuck["rank"]))


def _finding(moment: Moment, job: Job) -> Finding:
    stuck = moment.jobs.unfinished.filter(pl.col("job") == job.name)
    absent, waiting = _absent(moment.jobs, job, stuck), stuck["rank"].n_unique()
    first = stuck.sort("event_ns", "seq").row(0, named=True)
    root, waited = root_of_ranks(job, absent), moment.fabric.now_ns - first["event_ns"]
    what = f"{first['op']} {first['seq']}" + (f" of {first['communicator']}" if first["communicator"] else "")
    if absent:
        summary = f"{job.name} hangs: {plural(waiting, 'rank')} wait in {what} for {root}, which never entered it."
        action = f"Take a stack trace of {root}: look for a crash, a stuck GPU or a blocked data loader."
    else:
        summary = f"{job.name} hangs: {plural(waiting, 'rank')} have sat in {what} for {format_duration(waited)}."
        action = "No rank is missing, so look for lost packets or a dead path, then for collectives that do not match."
    return Finding(
        kind="hang",
        layer="compute" if absent else "unknown",
        severity="page",
        root=root,
        key=("job", job.name),
        sample=Sample(moment.fabric.now_ns, moment.tick_ns),
        summary=summary,
        action=action,
        evidence=(
            Evidence(what="time in the collective", value=waited, unit="ns", normal=job.baseline_ns),
            Evidence(what="ranks waiting", value=waiting, unit="count", normal=0),
        ),
        query=job_query(
            job.name,
            "communicator, op, seq, max(n_ranks) AS members, list(rank ORDER BY rank) AS entered, "
            "max(duration_ns) AS ns",
            f"op <> '{COMPUTE}'",
            "GROUP BY ALL ORDER BY ns DESC NULLS FIRST LIMIT 20",
        ),
        weight=0,
        samples_to_open=1,
        onset_ns=first["event_ns"],
        lost_share=1,
    )


DETECTOR = Detector("hang", Limits, ("collectives.start_ns",), detect)
