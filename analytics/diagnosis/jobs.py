"""The recent past of every training job: its pace, its collectives and its compute, against its own baseline."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import mean, median

import numpy as np
import polars as pl
from pydantic import BaseModel

from fabricmodel.tables import COLLECTIVES, COMPUTE, PLACEMENT, SYNCHRONISING_OPS
from fabricmodel.topology import Floats
from fabricmodel.units import HOUR

GROUP = ["job", "communicator", "op", "bytes"]
KEPT_INSTANCES = 48
RECENT = 5
# Of one op with sizes that never repeat, and of a job that has gone quiet.
_KEPT_SEQUENCES, _KEPT_NS = 4096, HOUR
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


@dataclass(frozen=True)
class Transfers:
    """The recent transfer times of one communicator, op and size, oldest first."""

    op: str
    transfer_ns: Floats
    new: int
    baseline_ns: float | None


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

    @property
    def step_ns(self) -> float | None:
        return mean(list(self.steps_ns)[-max(3, self.new_steps) :]) if self.steps_ns else None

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
    def __init__(self) -> None:
        self.by_name: dict[str, Job] = {}
        self.baselines = Baselines()
        self.rows = COLLECTIVES.empty().with_columns(event_ns=pl.lit(0, pl.Int64), new=False)
        """The last instances of each group. `new` marks what came since the previous moment."""
        self.changed = False
        self.placement = PLACEMENT.empty()
        self._arrived: list[pl.DataFrame] = []
        self._placed: set[str] = set()

    def place(self, placement: pl.DataFrame) -> None:
        self.placement, self._placed = placement, set()

    def add(self, rows: pl.DataFrame) -> None:
        """Rows of `collectives` with their `event_ns`."""
        self._arrived.append(rows.select(*COLLECTIVES.schema, "event_ns", new=True))

    def update(self, now_ns: int) -> None:
        self.changed = bool(self._arrived)
        for job in self.by_name.values():
            job.new_steps, job.transfers = 0, []
            if job.name not in self._placed:
                self._locate(job, now_ns)
        if self.changed:
            new, self._arrived = pl.concat(self._arrived), []
            self.rows = _trimmed(pl.concat([self.rows.with_columns(new=False), new]), now_ns)
            for name in ("instances", "unfinished"):
                self.__dict__.pop(name, None)
            self._follow_jobs(new, now_ns)
            self._follow_transfers()
        # A job that is killed while it hangs never says so.
        for name in [name for name, job in self.by_name.items() if now_ns - job.last_ns > _KEPT_NS]:
            del self.by_name[name]
            self.baselines.ns.pop(name, None)

    @cached_property
    def unfinished(self) -> pl.DataFrame:
        return self.rows.filter(pl.col("duration_ns").is_null(), pl.col("op") != COMPUTE)

    @cached_property
    def instances(self) -> pl.DataFrame:
        """One row a synchronising collective that every rank has left, oldest first."""
        duration = pl.col("duration_ns")
        return (
            self.rows.lazy()
            .filter(pl.col("op").is_in(SYNCHRONISING_OPS))
            .group_by(*GROUP, "seq")
            .agg(
                transfer_ns=duration.min(),
                longest_ns=duration.max(),
                last_rank=pl.col("rank").get(duration.arg_min().fill_null(0)),
                ranks=duration.count(),
                expected=pl.max("n_ranks").fill_null(pl.len()),
                event_ns=pl.max("event_ns"),
                new=pl.any("new"),
            )
            .filter(pl.col("ranks") >= pl.max_horizontal("expected", pl.max("ranks").over(GROUP)))
            .sort("seq", *GROUP)
            .collect()
        )

    def _follow_jobs(self, new: pl.DataFrame, now_ns: int) -> None:
        waiting = set(self.unfinished["job"])
        heard = new.group_by("job").agg(last=pl.max("event_ns"), ranks=pl.n_unique("rank"), most=pl.max("n_ranks"))
        for name, last_ns, ranks, most in heard.sort("job").iter_rows():
            job = self.by_name.setdefault(name, Job(name))
            job.usual_silence_ns = max(job.usual_silence_ns // 2, last_ns - job.last_ns if job.moments else 0)
            job.moments += 1
            job.last_ns, job.waiting = max(job.last_ns, last_ns), name in waiting
            if max(ranks, most or 0) > job.ranks or name not in self._placed:
                self._locate(job, now_ns)
                job.ranks = max(job.ranks, ranks, most or 0, len(job.hosts))
        step = pl.coalesce("step", pl.when(pl.col("op") == COMPUTE).then("seq")).alias("step")
        starts = new.group_by("job", step).agg(pl.min("start_ns")).drop_nulls().sort("start_ns")
        for (name,), steps in starts.group_by("job"):
            self._follow_steps(self.by_name[str(name)], dict(steps.select("step", "start_ns").iter_rows()))

    def _follow_transfers(self) -> None:
        groups = self.instances.group_by(GROUP, maintain_order=True).agg("transfer_ns", pl.sum("new"))
        for name, communicator, op, size, times, new in groups.filter(pl.col("new") > 0).iter_rows():
            enough = len(times) >= RECENT and name in self.by_name
            if enough:
                baseline = self.baselines.follow(name, f"{communicator}/{op}/{size}", median(times[-2 * RECENT :]))
                self.by_name[name].transfers.append(Transfers(op, np.array(times, float), new, baseline))
        for job in self.by_name.values():
            latest = [np.median(one.transfer_ns[-3:]) / one.baseline_ns for one in job.transfers if one.baseline_ns]
            job.transfer_slowdown = float(max(latest, default=job.transfer_slowdown))

    def _locate(self, job: Job, now_ns: int) -> None:
        placed = self.placement.filter(pl.col("job") == job.name, pl.col("start_ns").fill_null(0) <= now_ns)
        placed = placed.sort("start_ns").unique("rank", keep="last")
        seen = self.rows.filter(pl.col("job") == job.name)
        job.hosts = dict(pl.concat(one.select("rank", "host") for one in (seen, placed)).drop_nulls().iter_rows())
        job.ranks = max(job.ranks, placed.height, seen["rank"].n_unique())
        job.ended_ns = None if placed["end_ns"].has_nulls() else placed.select(pl.max("end_ns")).item()
        self._placed.add(job.name)

    def _follow_steps(self, job: Job, starts: dict[int, int]) -> None:
        known = list(job.step_starts.values())[-1:]
        begun = [start for step, start in starts.items() if step not in job.step_starts and [start] > known]
        job.step_starts = dict(list((job.step_starts | starts | job.step_starts).items())[-KEPT_INSTANCES:])
        lengths = [later - earlier for earlier, later in pairwise(known + begun)]
        job.steps_ns.extend(lengths)
        job.new_steps = len(lengths)
        if lengths and len(job.steps_ns) >= RECENT:
            job.baseline_ns = self.baselines.follow(job.name, "step", median(list(job.steps_ns)[-2 * RECENT :]))


def _trimmed(rows: pl.DataFrame, now_ns: int) -> pl.DataFrame:
    attempt, seq = pl.col("attempt").fill_null(-1), pl.col("seq")
    recent = (
        (seq.rank("dense", descending=True).over(GROUP) <= KEPT_INSTANCES)
        & (seq > seq.max().over(GROUP[:3]) - _KEPT_SEQUENCES)
        & (pl.col("event_ns") > now_ns - _KEPT_NS)
    )
    return (
        rows.lazy()
        .filter(attempt == attempt.max().over("job"))
        # A rank's "entered" row gives way to its "left" row, in whichever order they came.
        .sort(pl.col("duration_ns").is_not_null(), maintain_order=True)
        .unique(COLLECTIVES.keys, keep="last", maintain_order=True)
        .filter(recent | pl.col("new"))
        .collect()
    )
