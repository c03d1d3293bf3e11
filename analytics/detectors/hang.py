"""`hang`: ranks sit in a collective that does not end. The root has not entered it, and waits in no other."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic import Field

from analytics.diagnosis.fabric import Sample
from analytics.diagnosis.finding import Detector, Finding, Moment
from analytics.diagnosis.instances import Instances, ranks_in
from analytics.diagnosis.job_findings import job_query, root_of_ranks
from analytics.diagnosis.jobs import Job
from fabricmodel.incident import Evidence
from fabricmodel.settings import Duration, Settings
from fabricmodel.tables import COMPUTE, DUMP
from fabricmodel.text import plural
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
        dumped = (moment.last and job.baseline_ns is None) or _ends_in_a_dump(job)
        if now_ns - job.last_ns > limit or dumped:
            yield _finding(moment, job)


def _ends_in_a_dump(job: Job) -> bool:
    """The row that dates a dump is no progress."""
    return any(one.event_ns >= job.last_ns for one in job.instances.streams.get(None, {}).get(DUMP, ()))


class _Stuck(NamedTuple):
    since_ns: int
    what: str
    """The collective that was entered first."""
    waiting: int
    absent: list[int]
    """Members of a stuck collective that have not entered it and are not stuck elsewhere."""


# Nothing changes while a job hangs, and a large one has thousands of communicators to go through.
_STUCK: WeakKeyDictionary[Instances, tuple[object, _Stuck]] = WeakKeyDictionary()


def _stuck(job: Job) -> _Stuck:
    state = job.instances.moment, job.ranks, job.placed_ranks
    if job.instances not in _STUCK or _STUCK[job.instances][0] != state:
        _STUCK[job.instances] = state, _find_stuck(job)
    return _STUCK[job.instances][1]


def _find_stuck(job: Job) -> _Stuck:
    everyone = set(job.placed_ranks) or set(range(job.ranks))
    unheard, absent, waiting, entries = everyone.difference(job.compute.ranks.tolist()), set[int](), set[int](), []
    for stream in job.instances.waiting:
        members = ranks_in(one for other in job.instances.streams[stream.communicator].values() for one in other)
        for seq, instances in stream.unfinished.items():
            size = max(one.n_ranks for one in instances)
            unseen = set() if len(members) >= size else everyone if size == len(everyone) else unheard
            absent |= (members | unseen) - ranks_in(one for one in stream if one.seq >= seq)
            for inside in (one.inside or {} for one in instances):
                waiting.update(inside)
                entries.append((min(inside.values()), seq, stream.op, stream.communicator or ""))
    since_ns, seq, op, communicator = min(entries)
    what = f"{op} {seq}" + (f" of {communicator}" if communicator else "")
    return _Stuck(since_ns, what, len(waiting), sorted(absent - waiting))


def _finding(moment: Moment, job: Job) -> Finding:
    since_ns, what, waiting, absent = _stuck(job)
    root, waited = root_of_ranks(job, absent), moment.fabric.now_ns - since_ns
    who = f"{plural(waiting, 'rank')} {'is' if waiting == 1 else 'are'}"
    if absent:
        summary = f"{job.name} hangs: {who} waiting in {what} for {root}, which never entered it."
        action = f"Take a stack trace of {root}: look for a crash, a stuck GPU or a blocked data loader."
    else:
        summary = f"{job.name} hangs: {who} still in {what}{f' after {format_duration(waited)}' if waited else ''}."
        action = "No rank is missing, so look for lost packets or a dead path, then for collectives that do not match."
    return Finding(
        kind="hang",
        layer="compute" if absent else "unknown",
        severity="page",
        root=root,
        key=("job", job.name),
        sample=Sample(moment.fabric.now_ns, moment.beat_ns),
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
            f"op NOT IN ('{COMPUTE}', '{DUMP}')",
            "GROUP BY ALL ORDER BY ns DESC NULLS FIRST LIMIT 20",
        ),
        weight=0,
        samples_to_open=1,
        onset_ns=since_ns,
        lost_share=1,
    )


DETECTOR = Detector("hang", Limits, ("collectives.start_ns",), detect)
