"""The recent past of every training job: its pace, its collectives and its compute, against its own baseline."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import polars as pl

from fabricscope.analytics.state.jobs.arrivals import Arrivals, Part, Starts, Timings
from fabricscope.analytics.state.jobs.baselines import Baseline, Baselines
from fabricscope.analytics.state.jobs.compute_times import ComputeTimes
from fabricscope.analytics.state.jobs.instances import KEPT_NS, Instance, Instances, Progress
from fabricscope.analytics.state.jobs.steps import PACE_STEPS, RECENT, Steps
from fabricscope.analytics.state.jobs.waits import Wait, ended_wait, present_wait
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.model.tables import COMPUTE, DUMP, NO_TRANSFERS, PLACEMENT, WAITING
from fabricscope.model.topology import without_domain
from fabricscope.model.units import MINUTE

_STALLED_AFTER_STEPS = 3
_SLOW_TRANSFERS = 1.1
_TELLING_SHARE = 0.01  # of a step
# From its last collective to the end of its placement.
_WINDS_UP_NS = MINUTE
_ASSUMED = pl.col("assumed").fill_null(False)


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
    """By rank. Negative numbers stand for those of `nodes` whose ranks are not known."""
    last_ns: int = 0
    """When it last entered or finished anything."""
    ended_ns: int | None = None
    """When its placement ends, if it does."""
    end_is_news: bool = False
    """Its placement was open before, so that end has come and is no plan."""
    is_over: bool = False
    """It has ended, and the clock has stopped with its last rows."""
    waiting: bool = False
    """Some rank is inside a collective."""
    waited_ns: int | None = None
    """When a rank last said that it was still inside one, if its ranks say so."""
    dumped: bool = False
    """Its newest rows say that its ranks wrote their dumps."""
    ended_wait: Wait | None = None
    """One that stalled it, and ended since the previous snapshot."""
    stall_ended_ns: int = BEFORE_ALL
    stalls: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=3))
    """Of the last such waits: how many steps had ended before it, and its length."""
    transfer_stall_ns: int = 0
    """The length of the last of them for which no rank was late."""
    transfers: list[Transfers] = field(default_factory=list)
    """Of the groups that completed an instance since the previous snapshot."""
    transfer_slowdown: float | None = None
    """Its latest transfers over their baselines, in the group where that is worst."""
    slow_transfer_ns: int = BEFORE_ALL
    """When a transfer that was slower than its baseline last ended."""
    measured: bool = False
    """It has had a baseline, in this attempt or an earlier one."""
    earlier_step_ns: float = 0
    """The baseline of the attempt before."""
    snapshots: int = 0
    """At how many snapshots it has shown progress."""
    usual_silence_ns: int = 0
    attempt: int | None = None
    instances: Instances = field(default_factory=Instances)
    compute: ComputeTimes = field(init=False)
    steps: Steps = field(default_factory=lambda: Steps({}))
    """Of its latest attempt, as are `instances` and `compute`."""
    changed: bool = False
    """It has had rows since the previous snapshot."""
    nodes: list[str] = field(default_factory=list)
    """All that its scheduler gave it."""
    placed_ranks: list[int] = field(default_factory=list)
    step_ns: float | None = None
    """The mean of its latest steps."""
    slowdown: float = 1.0
    """Those steps over what was expected of them."""
    _wait: Wait | None = None
    _bare_hosts: tuple[object, frozenset[str]] = None, frozenset()

    def __post_init__(self) -> None:
        self.compute = ComputeTimes(self.instances)

    def is_on(self, hosts: set[str]) -> bool:
        """Whether it has a rank on one of these, which are named without their domains."""
        if self._bare_hosts[0] is not self.hosts:
            self._bare_hosts = self.hosts, frozenset(map(without_domain, self.hosts.values()))
        return not self._bare_hosts[1].isdisjoint(hosts)

    @property
    def baseline_ns(self) -> float | None:
        return self.steps.baseline.ns if self.steps.baseline else None

    @property
    def least_transfer_ns(self) -> float:
        """A shorter one is all latency, and its jitter costs nothing."""
        return _TELLING_SHARE * (self.baseline_ns or 0)

    @property
    def steps_to_blame(self) -> int:
        """After so many slow steps, a straggler that causes them has been named, or a new phase recognised."""
        return 2 * PACE_STEPS if self.compute.steps else 2 * RECENT + 1

    @property
    def wait(self) -> Wait:
        """Of a job that is `waiting`. Nothing changes while it hangs, and it may have thousands of communicators."""
        if self._wait is None:
            everyone = set(self.placed_ranks) or set(range(self.ranks))
            self._wait = present_wait(self.instances, everyone, self.compute.ranks.tolist())
        return self._wait

    def revise(self) -> None:
        """After its rows or its placement have changed."""
        self._wait, self.step_ns, self.slowdown = None, self.steps.pace_ns, self.steps.slowdown()

    def stalled(self, now_ns: int) -> bool:
        running, usual_ns = self.ended_ns is None or self.ended_ns > now_ns, self.baseline_ns
        return running and usual_ns is not None and now_ns - self.last_ns > _STALLED_AFTER_STEPS * usual_ns

    def ran_at(self, time_ns: int) -> bool:
        return self.waiting or time_ns - self.last_ns <= _STALLED_AFTER_STEPS * (self.step_ns or self.usual_silence_ns)

    def slow_transfers_in(self, steps: int) -> bool | None:
        """Whether one was slow in so many of its latest steps, or since. None if transfers are not measured."""
        latest = self.steps.latest(steps)
        return None if self.transfer_slowdown is None or not latest else self.slow_transfer_ns >= latest[0].start_ns


class Jobs:
    """A snapshot costs in proportion to the rows that are new."""

    def __init__(self) -> None:
        self.by_name: dict[str, Job] = {}
        self.untimed: dict[str, Job] = {}
        """Those that are running by their placement, and report no timings."""
        self.baselines = Baselines()
        self.placement = PLACEMENT.empty()
        self._arrived: list[Timings] = []
        self._unplaced: set[str] = set()
        self._moves_ns = AFTER_ALL
        """When a placement next begins or ends."""

    def place(self, placement: pl.DataFrame) -> None:
        if placement is not self.placement:
            self.placement, self._moves_ns = placement, BEFORE_ALL

    def add(self, timings: Timings) -> None:
        if timings.rows.height:
            self._arrived.append(timings)

    def update(self, now_ns: int, paced_ns: int = AFTER_ALL) -> None:
        """`paced_ns` is how far timings and samples have come, which logs may have gone beyond."""
        for job in [job for job in self.by_name.values() if job.changed]:
            many, job.steps.new, job.transfers = job.steps.new > PACE_STEPS, 0, []
            job.changed, job.ended_wait = False, None
            if many:
                job.revise()
        if self._arrived:
            rows, self._arrived = Arrivals(self._arrived), []
            for name, parts, starts in sorted(rows.by_job(), key=lambda arrived: arrived[0]):
                job = self.by_name.get(name) or self.by_name.setdefault(name, Job(name))
                self.untimed.pop(name, None)
                self._follow(job, parts, starts, rows, now_ns)
        # A job that is killed while it hangs never says so.
        for name in [name for name, job in self.by_name.items() if min(now_ns, paced_ns) - job.last_ns > KEPT_NS]:
            del self.by_name[name]
            self.baselines.forget(name)
        self._follow_placement(now_ns)

    def end(self, now_ns: int, last: bool) -> set[str]:
        """The jobs that have just proved over, when no row is waiting; `last` if none will come."""
        if now_ns >= self._moves_ns:
            self._follow_placement(now_ns)
        until_ns, before = now_ns + last * _WINDS_UP_NS, {name for name, job in self.by_name.items() if job.is_over}
        for job in self.by_name.values():
            # One that goes on well after its end has been started again under the same name.
            has_stopped = job.ended_ns is not None and job.last_ns <= job.ended_ns + _WINDS_UP_NS
            job.is_over = has_stopped and (job.end_is_news or (job.ended_ns or 0) <= until_ns)
        return {name for name, job in self.by_name.items() if job.is_over} - before

    def _follow_placement(self, now_ns: int) -> None:
        # Late or repeated rows can bring back a job that has been dropped, and it is then unplaced.
        moved = now_ns >= self._moves_ns
        if self._drop_requeued(self.by_name.keys() if moved else self._unplaced & self.by_name.keys(), now_ns) or moved:
            self._list_untimed(now_ns)
            self._unplaced = set(self.by_name)
        if self._unplaced:
            self._locate([self.by_name[name] for name in self._unplaced & self.by_name.keys()], now_ns)
            self._unplaced = set()

    def _follow(self, job: Job, parts: list[Part], begun: Starts, rows: Arrivals, now_ns: int) -> None:
        attempt = max([part.attempt for part in parts])
        if job.attempt is None or attempt > job.attempt:
            self._restart(job, attempt)
        parts = [part for part in parts if part.attempt == job.attempt]
        if not parts:
            return
        if job.compute.meet(parts, rows):
            self._unplaced.add(job.name)
        job.ranks, job.dumped = max(job.ranks, *[part.n_ranks for part in parts]), any(one.op == DUMP for one in parts)
        collectives = [part for part in parts if part.op not in NO_TRANSFERS]
        if still_ns := [part.event_ns for part in parts if part.op == WAITING]:
            job.waited_ns = max(job.waited_ns or 0, *still_ns)
        self._follow_progress(job, [part for part in parts if part.op not in (DUMP, WAITING)], collectives, rows)
        job.compute.add([part for part in parts if part.op == COMPUTE], rows, now_ns)
        self._follow_transfers(job, job.instances.add(collectives, rows, now_ns), now_ns)
        starts = {step: start_ns for (attempt, step), start_ns in begun.items() if attempt == job.attempt}
        job.steps.add(starts, job.compute, bool(job.slow_transfers_in(RECENT)), now_ns)
        job.changed, job.waiting = True, bool(job.instances.waiting)
        job.measured |= job.steps.baseline is not None
        job.revise()

    def _restart(self, job: Job, attempt: int) -> None:
        job.earlier_step_ns = job.baseline_ns or job.earlier_step_ns
        job.attempt, job.instances, job.steps = attempt, Instances(), Steps(self.baselines.of(job.name, attempt))
        job.compute, job.ranks, job.transfer_slowdown = ComputeTimes(job.instances), 0, None
        job.waited_ns, job.transfer_stall_ns, job.end_is_news, job.is_over = None, 0, False, False
        job.stalls.clear()

    def _follow_progress(self, job: Job, parts: list[Part], collectives: list[Part], rows: Arrivals) -> None:
        last_ns = max([part.event_ns for part in parts], default=job.last_ns)
        silence_ns = last_ns - job.last_ns if job.snapshots else 0
        if job.baseline_ns and (long := [part for part in collectives if part.longest_ns > 2 * job.baseline_ns]):
            # The late rank's own compute may have been reported a moment before.
            silence_ns = max(silence_ns, job.usual_silence_ns)
            wait = ended_wait(long, rows, silence_ns) if silence_ns > 2 * job.baseline_ns else None
            # Other groups waited for this one's ranks in turn, and leave later. That is the same stall.
            if wait and wait.since_ns >= job.stall_ended_ns:
                job.ended_wait, job.stall_ended_ns = wait, wait.until_ns or last_ns
                job.stalls.append((job.steps.count, min(silence_ns, last_ns - wait.since_ns)))
                job.transfer_stall_ns = job.transfer_stall_ns if wait.absent else job.stalls[-1][1]
        job.usual_silence_ns = max(job.usual_silence_ns // 2, last_ns - job.last_ns if job.snapshots else 0)
        job.snapshots, job.last_ns = job.snapshots + 1, max(job.last_ns, last_ns)

    def _follow_transfers(self, job: Job, progress: list[Progress], now_ns: int) -> None:
        slowdowns, known = [], job.steps.baselines
        for group, times, new in progress:
            if len(times) < RECENT:
                continue
            name, recent_ns = (
                f"{group.stream.communicator}/{group.stream.op}/{group.size}",
                median(times[-2 * RECENT :]),
            )
            if name not in known:
                known[name] = Baseline(ns=recent_ns, settled_ns=recent_ns, since_ns=now_ns)
            known[name].follow(recent_ns, None, new, now_ns)
            baseline_ns = known[name].ns
            job.steps.added_ns += max(0, sum(times[-new:]) - len(times[-new:]) * baseline_ns)
            job.transfers.append(Transfers(name, group.stream.op, times, group.complete, new, baseline_ns))
            if baseline_ns := max(baseline_ns, job.least_transfer_ns):
                slowdowns.append(sorted(times[-3:])[1] / baseline_ns)
                if max(times[-new:]) > _SLOW_TRANSFERS * baseline_ns:
                    job.slow_transfer_ns = job.last_ns
        job.transfer_slowdown = max(slowdowns, default=job.transfer_slowdown)

    def _drop_requeued(self, names: Collection[str], now_ns: int) -> bool:
        """A job that has been placed anew no longer waits where it was killed, and its timings are of other hosts."""
        if not names or self.placement.is_empty():
            return False
        start, end, before = pl.col("start_ns"), pl.col("end_ns"), len(self.by_name)
        begun = self.placement.filter(pl.col("job").is_in(list(names)), start.fill_null(0) <= now_ns)
        for name, placed_ns, left_ns in _by_job(begun, start.max(), end.min()):
            job = self.by_name[name]
            if placed_ns and left_ns and left_ns <= placed_ns > max(job.last_ns, job.waited_ns or 0):
                del self.by_name[name]
        return len(self.by_name) < before

    def _list_untimed(self, now_ns: int) -> None:
        placement, before = self.placement, self.untimed
        moves = pl.concat([placement["start_ns"], placement["end_ns"]])
        self._moves_ns = min(moves.filter(moves > now_ns).unique(), default=AFTER_ALL)
        running = (pl.col("start_ns").fill_null(0) <= now_ns) & (pl.col("end_ns").fill_null(AFTER_ALL) > now_ns)
        untimed = placement.filter(running, pl.col("host").is_not_null(), ~pl.col("job").is_in(list(self.by_name)))
        self.untimed = {}
        for name, ranks, names, assumed in _by_job(untimed.sort("start_ns"), "rank", "host", _ASSUMED):
            known = {rank: host for rank, host, guess in zip(ranks, names, assumed, strict=True) if not guess}
            nodes = sorted({host for host, guess in zip(names, assumed, strict=True) if guess})
            job = Job(name, len(known) or len(set(ranks)), _with_nodes(known, nodes), nodes=nodes)
            same = name in before and (before[name].hosts, before[name].ranks) == (job.hosts, job.ranks)
            self.untimed[name] = before[name] if same else job

    def _locate(self, jobs: list[Job], now_ns: int) -> None:
        for job in jobs:
            job.end_is_news |= job.ended_ns is None and bool(job.placed_ranks or job.nodes)
            job.placed_ranks, job.ended_ns, job.nodes = [], None, []
        hosts: dict[str, dict[int, str | None]] = {}
        if not self.placement.is_empty():
            listed = self.placement.filter(pl.col("job").is_in([job.name for job in jobs]))
            begun = listed.filter(pl.col("start_ns").fill_null(0) <= now_ns).sort("start_ns", maintain_order=True)
            for name, ranks, names, ended_ns in _current(begun.remove(_ASSUMED)):
                hosts[name], job = dict(zip(ranks, names, strict=True)), self.by_name[name]
                job.placed_ranks, job.ended_ns = ranks, ended_ns
            for name, _, names, ended_ns in _current(begun.filter(_ASSUMED)):
                job = self.by_name[name]
                job.nodes, job.ended_ns = sorted(set(filter(None, names))), job.ended_ns or ended_ns
        for job in jobs:
            placed = hosts.get(job.name, {})
            known = job.compute.hosts | {rank: host for rank, host in placed.items() if host is not None}
            now = _with_nodes(known, job.nodes)
            job.hosts = job.hosts if now == job.hosts else now
            job.ranks = max(job.ranks, len(placed), len(job.compute.ranks), len(known))
            if job.ended_ns is None:
                job.end_is_news = job.is_over = False
            job.revise()


def _by_job(placement: pl.DataFrame, *columns: str | pl.Expr) -> Iterator[tuple[Any, ...]]:
    return placement.group_by("job").agg(*columns).iter_rows()


def _current(begun: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Each job with its ranks, their hosts, and when the last of them left."""
    ended = pl.when(pl.col("end_ns").null_count() == 0).then(pl.max("end_ns"))
    # Ranks that had left before the last were placed belong to an earlier, larger attempt.
    stayed = (pl.col("end_ns") > pl.col("start_ns").max().over("job")).fill_null(True)
    return _by_job(begun.filter(stayed).unique(["job", "rank"], keep="last"), "rank", "host", ended)


def _with_nodes(hosts: dict[int, str], nodes: list[str]) -> dict[int, str]:
    """A launcher may number the nodes in any order, so those that no rank is known on stand under no rank's number."""
    return hosts | {-place: node for place, node in enumerate(sorted(set(nodes) - set(hosts.values())), 1)}
