"""`straggler`: a rank that keeps its job waiting, step after step.

Compute time decides, against the rank's data-parallel peers, which have the same work: the last to arrive may only be
waiting for its pipeline. Without compute times, the rank with the shortest duration is the one that came last.
"""

from collections.abc import Iterator
from functools import reduce
from math import exp, log
from statistics import median
from typing import NamedTuple

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, FaultKind, Finding, Snapshot
from fabricscope.analytics.detectors.jobs.hang_wording import ranks_text
from fabricscope.analytics.detectors.jobs.parts import job_query, job_sample, root_of_ranks
from fabricscope.analytics.state.arrays import middle_of
from fabricscope.analytics.state.jobs.compute_times import ComputeTimes
from fabricscope.analytics.state.jobs.instances import Instance
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.incident import Evidence
from fabricscope.model.settings import Settings
from fabricscope.model.tables import COMPUTE, NO_TRANSFERS
from fabricscope.model.topology import Floats, Ints
from fabricscope.model.units import format_duration

# A short window is quick to see a large slowdown; a long one sees a small slowdown through the noise.
_WINDOWS = (5, 20)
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


class _Slow(NamedTuple):
    rank: int
    duration_ns: float
    normal_ns: float
    start_ns: int


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    for job in snapshot.jobs.by_name.values():
        if not job.changed:
            continue
        measured = bool(job.compute.steps)
        places: dict[str, list[_Slow]] = {}
        for slow in sorted(_slow_compute(job.compute, limits) if measured else _late_arrivals(job, limits)):
            places.setdefault(job.hosts.get(slow.rank) or f"rank {slow.rank}", []).append(slow)
        for place, ranks in places.items():
            yield _finding(snapshot, job, place, ranks, measured)


def _slow_compute(compute: ComputeTimes, limits: Limits) -> Iterator[_Slow]:
    least = log(limits.slower_by)
    suspects = _slow_in_latest_step(compute, least / 2)
    if not len(suspects):
        return
    # By step, newest first, and suspect.
    steps = list(compute.steps.values())[::-1]
    took = np.array([step.duration_ns[suspects] for step in steps])
    normal = np.array([compute.normal_ns(step)[suspects] for step in steps])
    new = np.array([np.zeros(len(suspects), np.bool_) if step.new is None else step.new[suspects] for step in steps])
    known_first, counts = np.argsort(np.isnan(normal), axis=0, kind="stable"), (~np.isnan(normal)).sum(axis=0)
    named, jitter = np.zeros(len(suspects), np.bool_), None
    for window in _WINDOWS:
        among = np.flatnonzero((counts >= window) & ~named)
        if not len(among):
            continue
        recent = known_first[:window, among], among
        excess = np.log(took[recent] / normal[recent])
        steady = ((excess > least / 2).mean(axis=0) >= limits.in_share_of_steps) & new[recent].any(axis=0)
        for at in np.flatnonzero(steady):
            if (typical := median(excess[:, at].tolist())) <= least:
                continue
            jitter = _jitter(compute) if jitter is None else jitter
            if typical > limits.beyond_noise * _MEDIAN_OF_DIFFERENCES_TO_ERROR * jitter / window**0.5:
                own, column, named[among[at]] = (recent[0][:, at], among[at]), suspects[among[at]], True
                start_ns = min(int(steps[step].start_ns[column]) for step in own[0])
                yield _Slow(
                    int(compute.ranks[column]), median(took[own].tolist()), median(normal[own].tolist()), start_ns
                )


def _slow_in_latest_step(compute: ComputeTimes, least_excess: float) -> Ints:
    """Of the ranks that have just reported a step, as places in `compute.ranks`."""
    news = [step.new for step in compute.new_steps if step.new is not None]
    if not news:
        return np.empty(0, np.int64)
    pending, slow, least = reduce(np.logical_or, news), np.zeros(len(compute.ranks), np.bool_), exp(least_excess)
    for step in reversed(compute.steps.values()):
        ratio = step.duration_ns / compute.normal_ns(step)
        slow |= pending & (ratio > least)
        if not np.count_nonzero(pending := pending & np.isnan(ratio)):
            break
    return slow.nonzero()[0]


def _jitter(compute: ComputeTimes) -> float:
    """The median change in a rank's compute time from one step to its next, as a logarithm."""
    before, changes = np.full(len(compute.ranks), np.nan), list[Floats]()
    for step in compute.steps.values():
        unknown = np.isnan(compute.normal_ns(step))
        now = np.where(unknown, before, np.log(step.duration_ns))
        changes.append(np.abs(now - before)[~unknown & ~np.isnan(before)])
        before = now
    return middle_of(np.concatenate(changes))


def _late_arrivals(job: Job, limits: Limits) -> list[_Slow]:
    window, worst = 2 * _WINDOWS[0], dict[int, _Slow]()
    for group in job.transfers:
        late: dict[int, list[Instance]] = {}
        for one in group.instances[-window:]:
            if one.ranks > 1 and one.longest_ns - one.transfer_ns > limits.late_by * one.transfer_ns:
                late.setdefault(one.last_rank, []).append(one)
        for rank, own in late.items():
            if len(own) >= limits.in_share_of_steps * window and any(
                one.snapshot == job.instances.snapshot for one in own
            ):
                waited = median(one.longest_ns - one.transfer_ns for one in own)
                slow = _Slow(rank, waited, 0, min(one.event_ns for one in own))
                worst[rank] = max(worst.get(rank, slow), slow)
    return list(worst.values())


def _finding(snapshot: Snapshot, job: Job, place: str, ranks: list[_Slow], measured: bool) -> Finding:
    name, root = job.name, root_of_ranks(job, [slow.rank for slow in ranks])
    _, took, normal, start_ns = max(ranks, key=lambda slow: slow.duration_ns - slow.normal_ns)
    who = f"{ranks_text(set(root.ranks))}{f' on {root.device}' * bool(root.device)}"
    if measured:
        pace = f"{format_duration(took)} a step, {took / normal:.1f}x as long as its peers"
        summary = f"In job {name}, {who} computes for {pace}."
        evidence = Evidence(what="compute time in a step", value=took, unit="ns", normal=normal, device=root.device)
    else:
        summary = f"In job {name}, {who} arrives last, and the others wait {format_duration(took)} each time."
        evidence = Evidence(what="time that the others wait", value=took, unit="ns", normal=0, device=root.device)
    step_ns = job.step_ns
    gaps = {
        "Compute times, without which a rank that is last may only be waiting for its pipeline.": not measured,
        "Step times, without which its cost is unknown.": not step_ns,
    }
    return Finding(
        kind="straggler",
        layer="compute" if measured else "unknown",
        severity="warn",
        root=root,
        key=("rank", name, place),
        sample=job_sample(snapshot, job),
        summary=summary + (" The network is not at fault." if measured else ""),
        action=f"Check the GPU clocks, temperature, errors and data loading of {who}; replace the worker if it lasts.",
        evidence=(evidence,),
        query=job_query(
            name,
            "rank, op, count(*) AS n, median(duration_ns) AS median_ns",
            f"op = '{COMPUTE}'" if measured else f"op NOT IN {NO_TRANSFERS}",
            "GROUP BY ALL ORDER BY median_ns" + (" DESC" if measured else ""),
        ),
        missing=tuple(gap for gap, lacking in gaps.items() if lacking),
        weight=0,
        samples_to_open=1,
        onset_ns=None if start_ns == AFTER_ALL else start_ns,
        lost_share=min(1, (took - normal) / step_ns) if step_ns else None,
        in_transfers=False if measured else None,
    )


_KINDS = (FaultKind("straggler", 160, ("job",), remedy="drain_node"),)
DETECTOR = Detector("straggler", Limits, ("collectives.duration_ns",), detect, _KINDS)
