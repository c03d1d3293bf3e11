"""`tail_latency` of a job: its transfers or steps have a long tail, or have all slowed against its own baseline.

Transfer time leaves waiting out, so it is the measure that can implicate the network. P99/P50 alone misses a uniform
slowdown, and so does not decide alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median, quantiles

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Snapshot
from fabricscope.analytics.detectors.jobs.parts import job_query, job_sample
from fabricscope.analytics.state.jobs.instances import KEPT_INSTANCES
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.jobs.steps import CRAWLING, PACE_STEPS, RECENT
from fabricscope.analytics.tails import status_of
from fabricscope.model.incident import Evidence, Root
from fabricscope.model.settings import Settings
from fabricscope.model.tables import NO_TRANSFERS
from fabricscope.model.units import format_duration

_NEARLY_ALL = 0.9
NO_COUNTERS = "Switch or NIC counters for that time, without which the network can be neither blamed nor cleared."


class Limits(Settings):
    slower_by: float = Field(1.5, gt=1)
    """A job has slowed when its recent transfers or steps take this many times their baseline."""
    outliers: int = Field(3, ge=1)
    """A tail needs this many slow instances among the recent ones: one is a checkpoint or a restart."""


@dataclass(frozen=True)
class _Tail:
    in_transfers: bool | None
    slowdown: float
    long: bool
    """Only some instances are slow, so there are quiet spells between them."""
    status: str
    summary: str
    evidence: tuple[Evidence, ...]


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    for job in snapshot.jobs.by_name.values():
        # Slowest first. A large job has thousands of groups, and a fault may slow them all.
        suspects = sorted(
            (-max(median(one.transfer_ns[-RECENT:]) / one.baseline_ns, 1), one.name, one)
            for one in job.transfers
            if one.baseline_ns
            and max(one.transfer_ns[-one.new :]) >= limits.slower_by * max(one.baseline_ns, job.least_transfer_ns)
        )
        tails = (
            _judge(f"{one.op} transfer time", True, one.transfer_ns, one.new, one.baseline_ns, limits)
            for *_, one in suspects
        )
        of_transfers, of_steps = next(filter(None, tails), None), _slow_steps(job, limits)
        # Jitter must not hide steps that are slow for another reason.
        beside = of_steps and not of_steps.in_transfers and job.steps.transfers_only_jitter()
        if tail := of_steps if beside else of_transfers or of_steps:
            finding = _finding(snapshot, job, tail)
            yield replace(finding, effects=()) if tail is of_transfers and not _hold_up_steps(job) else finding


def _hold_up_steps(job: Job) -> bool:
    """Whether its transfers do: one of the new ones by itself, or all of a step's together."""
    alone_ns = max(max(one.transfer_ns[-one.new :]) - one.baseline_ns for one in job.transfers)
    together_ns = median([step.added_ns for step in job.steps.latest(PACE_STEPS)] or [0])
    return max(alone_ns, together_ns) >= (CRAWLING - 1) * (job.baseline_ns or 0)


def _slow_steps(job: Job, limits: Limits) -> _Tail | None:
    """Jobs change pace by design: they return from evaluation, and stop for a checkpoint every so many steps."""
    steps, baseline = job.steps, job.steps.baseline
    if (
        baseline is None
        or not steps.new
        or max(one.ns for one in steps.latest(steps.new)) < limits.slower_by * baseline.ns
    ):
        return None
    times, in_transfers = [step.ns for step in steps.done], job.slow_transfers_in(RECENT + 1)
    own_pace, slowest = steps.is_own_pace(RECENT), max(steps.latest(steps.new), key=lambda step: step.ns)
    if steps.expected_ns(slowest) > _NEARLY_ALL * slowest.ns or (in_transfers and steps.transfers_only_jitter()):
        in_transfers = False
    tail = _judge("step time", False if own_pace else in_transfers, times, steps.new, baseline.ns, limits)
    if tail is None or (tail.in_transfers and (baseline.is_settled or tail.slowdown >= limits.slower_by)):
        return tail
    if tail.slowdown >= limits.slower_by:
        return None if own_pace is not False and baseline.may_be_a_phase(tail.slowdown * baseline.ns) else tail
    slow = np.flatnonzero(np.array(times) > 2 * max(median(times), baseline.ns, baseline.former_ns or 0))
    slow = slow[slow + steps.count > len(times)]  # an attempt's first step warms up
    if len(slow) >= max(2, limits.outliers) and _waits_in_turn(job, times[slow[-1]] - baseline.ns, limits):
        status = "warning" if np.mean(times) >= limits.slower_by * baseline.ns else tail.status
        return replace(tail, status=status, summary=f"{tail.summary}, as it waits for a different rank each time")
    if not baseline.is_settled or len(slow) < max(2, limits.outliers):
        return None
    apart = np.diff(slow)
    return None if np.ptp(apart) <= 1 + apart.min() // 10 and apart.min() > 1 else tail


def _waits_in_turn(job: Job, lost_ns: float, limits: Limits) -> bool:
    """Whether the others wait out each stall for another rank. A checkpoint holds up the same rank, or all of them."""
    instances = (one for group in job.transfers for one in group.instances)
    late = {one.last_rank for one in instances if one.longest_ns - one.transfer_ns > _NEARLY_ALL * lost_ns}
    return len(late) >= max(2, limits.outliers)


def _judge(
    what: str, in_transfers: bool | None, times: Sequence[int], new: int, baseline: float, limits: Limits
) -> _Tail | None:
    recent, p50 = float(median(times[-RECENT:])), float(median(times))
    usual = max(p50, baseline)
    outliers = max(times[-new:]) > 2 * usual and sum(one > 2 * usual for one in times) >= max(2, limits.outliers)
    if recent < limits.slower_by * baseline and not outliers:
        return None
    p99 = quantiles(times, n=100, method="inclusive")[-1] if len(times) > 1 else p50
    status = status_of(p99 / usual, len(times))
    long_tail = outliers and status in ("degraded", "warning")
    if recent >= limits.slower_by * baseline:
        summary = f"{what} is {format_duration(recent)}, {recent / baseline:.1f}x its baseline"
    elif long_tail:
        summary = f"{what} now and then reaches {format_duration(p99)}, {p99 / p50:.1f}x its median"
    else:
        return None
    evidence = (
        Evidence(what=f"recent median {what}", value=recent, unit="ns", normal=baseline),
        Evidence(what=f"P99/P50 of {what}, n = {len(times)}", value=p99 / max(p50, 1), unit="x", normal=1),
        Evidence(what=f"longest {what}", value=max(times), unit="ns", normal=baseline),
    )
    return _Tail(in_transfers, max(recent / baseline, 1), long_tail, status, summary, evidence)


def _finding(snapshot: Snapshot, job: Job, tail: _Tail) -> Finding:
    seen = snapshot.fabric.has("gbps") or snapshot.fabric.has("tx_gbps")
    if tail.in_transfers is False:
        action = (
            "The time goes to compute, input or waiting, and not to the network. "
            "Unless the job meant to change its pace, compare ranks and look at its data loading."
        )
    elif seen:
        action = (
            "No port explains it. Look at retransmissions, NIC and PCIe health, and recent changes to NCCL or routes."
        )
    else:
        action = "Supply switch counters, to see whether the fabric is the cause."
    uniform = tail.slowdown > CRAWLING
    return Finding(
        kind="tail_latency",
        layer="compute" if tail.in_transfers is False else "unknown",
        severity="warn" if uniform or tail.status == "warning" else "info",
        root=Root(job=job.name),
        key=("job", job.name),
        sample=job_sample(snapshot, job),
        summary=f"Job {job.name} is slow: its {tail.summary}.",
        action=action,
        evidence=tail.evidence,
        query=job_query(
            job.name,
            "communicator, op, seq, min(duration_ns) AS transfer_ns, max(duration_ns) AS longest_ns",
            f"op NOT IN {NO_TRANSFERS}",
            "GROUP BY ALL ORDER BY transfer_ns DESC LIMIT 50",
        ),
        missing=() if seen or tail.in_transfers is False else (NO_COUNTERS,),
        weight=0,
        in_transfers=tail.in_transfers,
        samples_to_open=None if uniform else 1,
        # A straggler takes a few steps more to name.
        grace_ns=0 if tail.in_transfers else int(PACE_STEPS * (job.step_ns or 0)),
        least_clear_ns=int(KEPT_INSTANCES * (job.baseline_ns or 0)) if tail.long else 0,
    )


_KINDS = (FaultKind("tail_latency", 180, ("job",)),)
DETECTOR = Detector("job_tails", Limits, ("collectives.duration_ns",), detect, _KINDS)
