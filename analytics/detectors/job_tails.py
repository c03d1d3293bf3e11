"""`tail_latency` of a job: its transfers or steps have a long tail, or have all slowed against its own baseline.

Transfer time leaves waiting out, so it is the measure that can implicate the network. P99/P50 alone misses a uniform
slowdown, and so does not decide alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment
from analytics.diagnosis.instances import KEPT_INSTANCES
from analytics.diagnosis.job_findings import job_query, job_sample
from analytics.diagnosis.jobs import RECENT, Job
from analytics.tails import status_of
from fabricmodel.incident import Evidence, Root
from fabricmodel.settings import Settings
from fabricmodel.tables import COMPUTE
from fabricmodel.units import format_duration


class Limits(Settings):
    slower_by: float = Field(1.5, gt=1)
    """A job has slowed when its recent transfers or steps take this many times their baseline."""
    outliers: int = Field(3, ge=1)
    """A tail needs this many slow instances among the recent ones: one is a checkpoint or a restart."""


@dataclass(frozen=True)
class _Tail:
    what: str
    transfer: bool
    slowdown: float
    long: bool
    """Only some instances are slow, so there are quiet spells between them."""
    status: str
    summary: str
    evidence: tuple[Evidence, ...]


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    for job in moment.jobs.by_name.values():
        # Slowest first. A large job has thousands of groups, and a fault may slow them all.
        suspects = sorted(
            (-max(median(one.transfer_ns[-RECENT:]) / one.baseline_ns, 1), one.name, one)
            for one in job.transfers
            if one.baseline_ns and max(one.transfer_ns[-one.new :]) >= limits.slower_by * one.baseline_ns
        )
        tails = (
            _judge(f"{one.op} transfer time", True, one.transfer_ns, one.new, one.baseline_ns, limits)
            for *_, one in suspects
        )
        tail = next(filter(None, tails), None)
        if tail is None and job.new_steps:
            tail = _judge("step time", False, list(job.steps_ns), job.new_steps, job.baseline_ns, limits)
        if tail:
            yield _finding(moment, job, tail)


def _judge(
    what: str, transfer: bool, times: Sequence[int], new: int, baseline: float | None, limits: Limits
) -> _Tail | None:
    if not baseline or (worst_new := max(times[-new:])) < limits.slower_by * baseline:
        return None
    recent, p50 = float(median(times[-RECENT:])), float(median(times))
    outliers = worst_new > 2 * p50 and sum(one > 2 * p50 for one in times) >= limits.outliers
    if recent < limits.slower_by * baseline and not outliers:
        return None
    p99 = quantiles(times, n=100, method="inclusive")[-1] if len(times) > 1 else p50
    status = status_of(p99 / p50 if p50 else None, len(times))
    long_tail = outliers and status in ("degraded", "warning")
    if recent >= limits.slower_by * baseline:
        summary = f"{what} is {format_duration(recent)}, {recent / baseline:.1f}x its baseline"
    elif long_tail:
        summary = f"{what} has a P99 of {format_duration(p99)}, {p99 / p50:.1f}x its median"
    else:
        return None
    evidence = (
        Evidence(what=f"recent median {what}", value=recent, unit="ns", normal=baseline),
        Evidence(what=f"P99/P50 of {what}, n = {len(times)}", value=p99 / max(p50, 1), unit="x", normal=1),
        Evidence(what=f"longest {what}", value=max(times), unit="ns", normal=baseline),
    )
    return _Tail(what, transfer, max(recent / baseline, 1), long_tail, status, summary, evidence)


def _finding(moment: Moment, job: Job, tail: _Tail) -> Finding:
    seen = moment.fabric.has("gbps") or moment.fabric.has("tx_gbps")
    if tail.transfer:
        action = (
            "No port explains it. Look at retransmissions, NIC and PCIe health, and recent changes to NCCL or routes."
        )
    else:
        action = "Transfers are as quick as ever, so the time goes to compute, input or waiting. Compare ranks."
    uniform = tail.slowdown > 1.25
    return Finding(
        kind="tail_latency",
        layer="unknown" if tail.transfer or not job.transfers else "compute",
        severity="warn" if uniform or tail.status == "warning" else "info",
        root=Root(job=job.name),
        key=("job", job.name),
        sample=job_sample(moment, job),
        summary=f"{job.name}: {tail.summary}.",
        action=action
        if seen or not tail.transfer
        else "Supply switch counters, to see whether the fabric is the cause.",
        evidence=tail.evidence,
        query=job_query(
            job.name,
            "communicator, op, seq, min(duration_ns) AS transfer_ns, max(duration_ns) AS longest_ns",
            f"op <> '{COMPUTE}'",
            "GROUP BY ALL ORDER BY transfer_ns DESC LIMIT 50",
        ),
        missing=() if seen else ("No switch counters, so the fabric could be neither blamed nor cleared.",),
        weight=0,
        samples_to_open=None if uniform else 1,
        least_clear_ns=int(KEPT_INSTANCES * (job.baseline_ns or 0)) if tail.long else 0,
    )


DETECTOR = Detector("job_tails", Limits, ("collectives.duration_ns",), detect)
