"""The recent past of every training job: its pace, its collectives and its compute, against its own baseline."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

import polars as pl
from pydantic import BaseModel

from analytics.diagnosis.arrivals import Arrivals, Part
from analytics.diagnosis.compute_times import ComputeTimes
from analytics.diagnosis.instances import KEPT_INSTANCES, KEPT_NS, Instance, Instances, Progress
from fabricmodel.tables import COLLECTIVES, COMPUTE, PLACEMENT

RECENT = 5
_PACE_STEPS = 3
_STALLED_AFTER_STEPS = 3


class Baselines(BaseModel):
    """What each job's steps and transfers take when all is well. Kept across restarts, so a fault is not relearnt."""

    ns: dict[str, dict[str, float]] = {}

    def follow(self, job: str, measure: str, recent_ns: float) -> float:
        """Drifts with small changes, drops at once to a faster pace, and holds during a slowdown."""
        known = self.ns.setdefault(job, {})
        base = known.get(measure, recent_ns)
        if recent_ns < base / 1.5:
            base = recent_ns
        elif recent_ns < base * 1.08:
            base += 0.1 * (recent_ns - base)
        known[measure] = base
        return base


class Transfers(NamedTuple):
    """The recent complete instances of one communicator, op and size, oldest first."""

    name: str
    op: str
    transfer_ns: Sequence[int]
    instances: list[Instance]
    """The latest of them."""
    new: int
    baseline_ns: float


@dataclass
class Job:
    name: str
    ranks: int = 0
    hosts: dict[int, str] = field(default_factory=dict)
    last_ns: int = 0
    """When it last entered or finished anything."""
    ended_ns: int | None = None
    """When its placement ends, if it does."""
    waiting: bool = False
    """Some rank is inside a collective."""
    step_starts: dict[int, int] = field(default_factory=dict)
    steps_ns: deque[int] = field(default_factory=lambda: deque(maxlen=KEPT_INSTANCES))
    new_steps: int = 0
    baseline_ns: float | None = None
    transfers: list[Transfers] = field(default_factory=list)
    """Of the groups that completed an instance since the previous moment."""
    transfer_slowdown: float = 1.0
    """Its latest transfers over their baselines, in the group where that is worst."""
    moments: int = 0
    """At how many moments it has shown progress."""
    usual_silence_ns: int = 0
    attempt: int = -1
    instances: Instances = field(default_factory=Instances)
    compute: ComputeTimes = field(init=False)
    """Of its latest attempt, as are `instances`."""
    changed: bool = False
    """It has had rows since the previous moment."""
    placed_ranks: list[int] = field(default_factory=list)
    step_ns: float | None = None
    """The mean of its latest steps."""

    def __post_init__(self) -> None:
        self.compute = ComputeTimes(self.instances)

    def stalled(self, now_ns: int) -> bool:
        running = self.ended_ns is None or self.ended_ns > now_ns
        return (
            running and self.baseline_ns is not None and now_ns - self.last_ns > _STALLED_AFTER_STEPS * self.baseline_ns
        )

    def ran_at(self, time_ns: int) -> bool:
        return self.waiting or time_ns - self.last_ns <= _STALLED_AFTER_STEPS * (self.step_ns or self.usual_silence_ns)

    def slowdown(self) -> float | None:
        return self.step_ns / self.baseline_ns if self.step_ns and self.baseline_ns else None


class Jobs:
    """A moment costs in proportion to the rows that are new."""

    def __init__(self) -> None:
        self.by_name: dict[str, Job] = {}
        self.baselines = Baselines()
        self._placement = PLACEMENT.empty()
        self._arrived: list[pl.DataFrame] = []
        self._unplaced: set[str] = set()

    def place(self, placement: pl.DataFrame) -> None:
        if placement is not self._placement:
            self._placement, self._unplaced = placement, set(self.by_name)

    def add(self, rows: pl.DataFrame) -> None:
        """Rows of `collectives` with their `event_ns`."""
        if rows.height:
            self._arrived.append(pl.DataFrame([rows[name] for name in (*COLLECTIVES.schema, "event_ns")]))

    def update(self, now_ns: int) -> None:
        for job in self.by_name.values():
            many, job.new_steps, job.transfers, job.changed = job.new_steps > _PACE_STEPS, 0, [], False
            job.step_ns = _pace(job) if many else job.step_ns
        if self._arrived:
            rows, self._arrived = Arrivals(pl.concat(self._arrived)), []
            for name, parts, steps in sorted(rows.by_job(), key=lambda arrived: arrived[0]):
                job = self.by_name.get(name) or self.by_name.setdefault(name, Job(name))
                self._follow(job, parts, rows, now_ns)
                self._follow_steps(job, steps)
        # A job that is killed while it hangs never says so.
        for name in [name for name, job in self.by_name.items() if now_ns - job.last_ns > KEPT_NS]:
            del self.by_name[name]
            self.baselines.ns.pop(name, None)
        if self._unplaced:
            self._locate([self.by_name[name] for name in self._unplaced & self.by_name.keys()], now_ns)
            self._unplaced = set()

    def _follow(self, job: Job, parts: list[Part], rows: Arrivals, now_ns: int) -> None:
        last_ns, attempt = max([part.event_ns for part in parts]), max([part.attempt for part in parts])
        job.usual_silence_ns = max(job.usual_silence_ns // 2, last_ns - job.last_ns if job.moments else 0)
        job.moments, job.last_ns, job.changed = job.moments + 1, max(job.last_ns, last_ns), True
        job.ranks = max(job.ranks, *[part.n_ranks for part in parts])
        if attempt > job.attempt:
            job.attempt, job.instances = attempt, Instances()
            job.compute = ComputeTimes(job.instances)
        parts = [part for part in parts if part.attempt == job.attempt]
        if job.compute.meet(parts, rows):
            self._unplaced.add(job.name)
        job.compute.add([part for part in parts if part.op == COMPUTE], rows, now_ns)
        self._follow_transfers(job, job.instances.add([part for part in parts if part.op != COMPUTE], rows, now_ns))
        job.waiting = bool(job.instances.waiting)

    def _follow_transfers(self, job: Job, progress: list[Progress]) -> None:
        slowdowns = []
        for group, times, new in progress:
            if len(times) >= RECENT:
                name = f"{group.stream.communicator}/{group.stream.op}/{group.size}"
                baseline = self.baselines.follow(job.name, name, median(times[-2 * RECENT :]))
                job.transfers.append(Transfers(name, group.stream.op, times, group.complete, new, baseline))
                slowdowns += [sorted(times[-3:])[1] / baseline] if baseline else []
        job.transfer_slowdown = max(slowdowns, default=job.transfer_slowdown)

    def _locate(self, jobs: list[Job], now_ns: int) -> None:
        for job in jobs:
            job.placed_ranks, job.ended_ns = [], None
        hosts: dict[str, dict[int, str | None]] = {}
        if not self._placement.is_empty():
            listed = self._placement.filter(pl.col("job").is_in([job.name for job in jobs]))
            for name, ranks in listed.group_by("job").agg("rank").iter_rows():
                self.by_name[name].placed_ranks = ranks
            begun = listed.filter(pl.col("start_ns").fill_null(0) <= now_ns).sort("start_ns", maintain_order=True)
            ended = pl.when(pl.col("end_ns").null_count() == 0).then(pl.max("end_ns"))
            current = begun.unique(["job", "rank"], keep="last").group_by("job").agg("rank", "host", ended)
            for name, ranks, names, ended_ns in current.iter_rows():
                hosts[name], self.by_name[name].ended_ns = dict(zip(ranks, names, strict=True)), ended_ns
        for job in jobs:
            placed = hosts.get(job.name, {})
            now = job.compute.hosts | {rank: host for rank, host in placed.items() if host is not None}
            job.hosts = job.hosts if now == job.hosts else now
            job.ranks = max(job.ranks, len(placed), len(job.compute.ranks), len(now))

    def _follow_steps(self, job: Job, starts: dict[int, int]) -> None:
        known = list(islice(reversed(job.step_starts.values()), 1))
        new = {step: start for step, start in starts.items() if step not in job.step_starts}
        begun = [start for start in new.values() if [start] > known]
        job.step_starts |= new
        for step in list(islice(job.step_starts, max(0, len(job.step_starts) - KEPT_INSTANCES))):
            del job.step_starts[step]
        lengths = [later - earlier for earlier, later in pairwise(known + begun)]
        job.steps_ns.extend(lengths)
        job.new_steps = len(lengths)
        job.step_ns = _pace(job)
        if lengths and len(job.steps_ns) >= RECENT:
            job.baseline_ns = self.baselines.follow(job.name, "step", median(list(job.steps_ns)[-2 * RECENT :]))


def _pace(job: Job) -> float | None:
    latest = list(islice(reversed(job.steps_ns), max(_PACE_STEPS, job.new_steps)))
    return sum(latest) / len(latest) if latest else None
