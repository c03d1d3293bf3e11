"""`hang`: ranks sit in a collective that does not end. The root is the rank that waits for nobody."""

from collections.abc import Iterator
from statistics import median

from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Snapshot
from fabricscope.analytics.detectors.jobs.hang_wording import Facts, collective, ranks_text, wording
from fabricscope.analytics.detectors.jobs.logged_hang import LoggedHangs
from fabricscope.analytics.detectors.jobs.parts import job_query, root_of_ranks
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.jobs.steps import PACE_STEPS
from fabricscope.analytics.state.jobs.waits import Wait
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.tables import NO_TRANSFERS
from fabricscope.model.text import plural
from fabricscope.model.units import MINUTE, SECOND, format_duration

# A transfer that ended by itself within this many times the limit was only slow.
_SLOW_TRANSFER = 2.5
# Less than this is only the time in which the ranks of a dump went on to enqueue more.
_LEAST_WAIT_NS = 3 * SECOND
_UNTIMED = "How long it hung, as the data ends where the wait begins. --time says when dumps were taken."


class Limits(Settings):
    after: Duration = 3 * SECOND
    """The least time without progress that is a hang."""
    after_steps: float = Field(5, gt=1)
    """A hang must also have lasted this many normal steps."""
    after_without_baseline: Duration = 2 * MINUTE
    """The least limit for a job that has too few steps for a baseline."""
    first_rank_factor: float = Field(2.5, ge=1)
    """Rank 0 saves checkpoints while the others wait, so a wait for it alone may take this many times as long."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    logged = snapshot.state(LoggedHangs).findings(snapshot)
    timed = {one.root.job: one for one in _in_timings(snapshot, limits)}
    # A log that only gives cause for doubt must not hide what timings show.
    yield from (
        timed | {job: one for job, one in logged.items() if one.severity == "page" or job not in timed}
    ).values()


def _in_timings(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    for job in snapshot.jobs.by_name.values():
        if job.ended_ns is not None and job.ended_ns <= snapshot.fabric.now_ns:
            continue
        # Ranks that have stopped saying that they wait were killed, perhaps in a wait that was no hang.
        silence_ns = min(snapshot.paced_ns, job.waited_ns or snapshot.paced_ns) - job.last_ns
        limit_ns = _limit_ns(job, limits)
        # A dump taken during a hang is all there is: no clock runs on after it to show the wait.
        dumped = job.dumped or (snapshot.last and not job.measured)
        if job.waiting and (dumped or silence_ns > limit_ns):
            stalls = [*job.stalls, (job.steps.count, silence_ns)]
            # It has come out of such a transfer before.
            slow = not job.wait.absent and job.transfer_stall_ns > limit_ns and silence_ns <= _SLOW_TRANSFER * limit_ns
            if dumped or not (slow or _may_be_a_checkpoint(job.wait, stalls, limit_ns, limits)):
                yield _finding(snapshot, job, job.wait)
        elif (wait := job.ended_wait) and job.stalls[-1][1] > limit_ns * (1 if wait.absent else _SLOW_TRANSFER):
            yield from (
                []
                if _may_be_a_checkpoint(wait, list(job.stalls), limit_ns, limits)
                else [_finding(snapshot, job, wait)]
            )


def _limit_ns(job: Job, limits: Limits) -> float:
    """By the longest step that may be usual. An attempt can begin with quick steps of evaluation."""
    latest_ns, baseline = median([step.ns for step in job.steps.latest(PACE_STEPS)] or [0]), job.steps.baseline
    if baseline is None:
        return max(limits.after_without_baseline, limits.after_steps * max(latest_ns, job.earlier_step_ns))
    usual_ns = max(baseline.ns, latest_ns, 0 if baseline.is_settled else job.earlier_step_ns)
    return max(limits.after, limits.after_steps * usual_ns)


def _may_be_a_checkpoint(wait: Wait, stalls: list[tuple[int, int]], limit_ns: float, limits: Limits) -> bool:
    """`stalls` has the step and length of each, and ends with this one. The third at a fixed period is routine."""
    steps, lengths = zip(*stalls[-3:], strict=True)
    if len(steps) == 3 and steps[2] - steps[1] == steps[1] - steps[0] and lengths[2] < 2 * max(lengths[:2]):
        return bool(wait.absent)
    return wait.absent == [0] and lengths[-1] <= limits.first_rank_factor * limit_ns


def _finding(snapshot: Snapshot, job: Job, wait: Wait) -> Finding:
    since_ns, waiting, blame, until_ns = wait
    root, waited = root_of_ranks(job, sorted(blame.ranks)), (until_ns or snapshot.paced_ns) - since_ns
    told = wording(blame, Facts(job.name, root.device, False, job.ranks, waiting, waited))
    is_timed = job.measured or waited >= _LEAST_WAIT_NS
    summary, action = told.summary, told.action
    if until_ns:
        late = f" for {ranks_text(blame.ranks)}" if blame.ranks else ""
        time = f"{format_duration(waited)} in {collective(blame.at)}{late}"
        summary = f"Job {job.name} hung: {plural(waiting, 'rank')} waited {time}."
        action = f"It has moved on. Read what {ranks_text(blame.ranks) if blame.ranks else 'its ranks'} logged then."
    return Finding(
        kind="hang",
        layer=told.layer,
        severity="page",
        root=root,
        key=("job", job.name),
        sample=Sample(until_ns or snapshot.fabric.now_ns, snapshot.beat_ns),
        summary=summary,
        action=action,
        evidence=(
            *[Evidence(what="time in the collective", value=waited, unit="ns", normal=job.baseline_ns)] * is_timed,
            Evidence(what="ranks waiting", value=waiting, unit="count", normal=0),
        ),
        query=job_query(
            job.name,
            "communicator, op, seq, max(n_ranks) AS members, list(rank ORDER BY rank) AS entered, "
            "max(duration_ns) AS ns",
            f"op NOT IN {NO_TRANSFERS}",
            "GROUP BY ALL ORDER BY ns DESC NULLS FIRST LIMIT 20",
        ),
        weight=0,
        samples_to_open=1,
        onset_ns=since_ns,
        missing=() if is_timed else (_UNTIMED,),
        lost_share=1 if is_timed else None,
        in_transfers=told.in_transfers,
    )


_KINDS = (FaultKind("hang", 170, ("job",)),)
DETECTOR = Detector("hang", Limits, ("collectives.start_ns|events.job",), detect, _KINDS)
