"""Keeps the cluster full: jobs queue, start on whole nodes, and come back from their checkpoints when requeued."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, JOBS, PLACEMENT
from fabricscope.model.topology import Ints, Mask
from fabricscope.synth import spec
from fabricscope.synth.cluster.job import ParallelJob
from fabricscope.synth.cluster.parallelism import Split
from fabricscope.synth.wear.routine import Routine
from fabricscope.synth.workload.training import Training
from fabricscope.synth.world import World

PROJECTS = ("pretrain", "finetune", "distil", "ablation", "reward-model")
TEAMS = ("language", "vision", "speech", "research")
PACES = (0.7, 1.3)  # of `cluster.step`
LENGTH_SPREAD = 0.8  # of the logarithm
FEWEST_STEPS = 30


@dataclass(eq=False)
class Submission:
    job: str
    name: str
    user: str
    split: Split
    step_ns: float
    steps: int
    attempt: int = 0
    saved_step: int = 0

    @property
    def nodes(self) -> int:
        return self.split.stages * self.split.replicas


@dataclass(eq=False)
class Attempt:
    submission: Submission
    job: ParallelJob
    nodes: Ints
    routine: Routine
    struck: bool = False
    """A failure has begun, and will be what ends it."""


class Scheduler:
    def __init__(
        self, world: World, settings: spec.Cluster, epoch_ns: int, routine_for: Callable[[Training], Routine]
    ) -> None:
        self._world, self._settings, self._epoch_ns, self._routine_for = world, settings, epoch_ns, routine_for
        self._rng = world.rng("scheduler")
        self.node_names, self.hosts = _nodes(world)
        """`hosts` has a row for each node."""
        self._usable = len(self.hosts) - settings.spare_nodes
        if self._usable < 2:
            raise InputError(f"cluster.spare_nodes: there are {len(self.hosts)} nodes, and jobs need two at least")
        self.drained: Mask = np.zeros(len(self.hosts), np.bool_)
        self.attempts: list[Attempt] = []
        self.jobs: list[Training] = []
        """Of the `attempts`. The list is changed in place, since faults and GPUs hold it too."""
        self._queue: list[Submission] = []
        self._submitted = 0
        self._ended: list[Training] = []
        self._job_rows: dict[tuple[str, int], dict[str, Any]] = {}
        self._placed: dict[Training, None] = {}
        self.schedule()
        if settings.end:
            world.at(settings.end, self._close)

    def _close(self) -> None:
        self._usable = 0
        for attempt in list(self.attempts):
            self.end(attempt, "CANCELLED")
        while self._queue:
            self._note(self._queue.pop(), "CANCELLED")

    @property
    def idle(self) -> Ints:
        """The nodes that are in service and run nothing."""
        taken = self.drained.copy()
        for attempt in self.attempts:
            taken[attempt.nodes] = True
        return np.flatnonzero(~taken)

    def schedule(self) -> None:
        """Users submit until there is work for every node. Jobs start in order, and smaller ones fill the gaps."""
        while sum(one.nodes for one in (*self._queue, *(one.submission for one in self.attempts))) < self._usable:
            self._submit()
        for submission in list(self._queue):
            idle = self.idle
            if submission.nodes + (0 if submission.attempt else self._settings.spare_nodes) <= len(idle):
                self._queue.remove(submission)
                self._start(submission, idle[: submission.nodes])

    def _submit(self) -> None:
        rng, settings = self._rng, self._settings
        most = max(2, min(self._usable, int(settings.largest_job * len(self.hosts))))
        # Each doubling is as likely as the next, over a range of sixteen to one.
        nodes = 2 ** int(rng.integers(max(1, most.bit_length() - 5), most.bit_length()))
        split, step_ns = Split.draw(nodes, self.hosts.shape[1], rng), settings.step * rng.uniform(*PACES)
        steps = max(FEWEST_STEPS, round(settings.job_length * rng.lognormal(0, LENGTH_SPREAD) / step_ns))
        name = f"{rng.choice(PROJECTS)}{'-moe' * (split.experts > 1)}"
        self._queue.append(
            Submission(str(settings.first_job + self._submitted), name, rng.choice(TEAMS), split, step_ns, steps)
        )
        self._submitted += 1
        self._note(self._queue[-1], "PENDING")

    def _start(self, submission: Submission, nodes: Ints) -> None:
        world, hosts = self._world, self.hosts[nodes].ravel()
        exchanges = submission.split.exchanges(submission.step_ns, float(world.hardware.host_rate[hosts].min()))
        compute = round(submission.step_ns - sum(one.ns for one in exchanges[:-1]))
        settings = spec.Training.model_construct(
            name=submission.job, start=world.now_ns, compute=compute, jitter=self._settings.jitter
        )
        job = ParallelJob(world, settings, hosts, exchanges, submission.attempt)
        attempt = Attempt(submission, job, nodes, self._routine_for(job))
        job.step, job.after_step = submission.saved_step, partial(self._stepped, attempt)
        # The first jobs were running before the simulation began.
        attempt.routine.starting = world.now_ns > 0
        self.attempts.append(attempt)
        self.jobs.append(job)
        self._placed[job] = None
        self._note(submission, "RUNNING", start_ns=self._epoch_ns + world.now_ns)

    def _stepped(self, attempt: Attempt) -> None:
        job = attempt.job
        if attempt.struck or attempt.routine.held:
            return
        if job.step >= attempt.submission.steps:
            self.end(attempt, "COMPLETED")
        elif self._world.now_ns - job.settings.start >= self._settings.time_limit:
            attempt.routine.saved_step = job.step
            self.end(attempt, "REQUEUED")

    def end(self, attempt: Attempt, state: str) -> None:
        """Unless it has completed or is cancelled, the job goes to the head of the queue."""
        submission, job = attempt.submission, attempt.job
        if not job.running:
            return
        job.stop()
        self.attempts.remove(attempt)
        self.jobs.remove(job)
        self._ended.append(job)
        self._placed[job] = None
        self._note(submission, state, end_ns=self._epoch_ns + self._world.now_ns)
        if state not in ("COMPLETED", "CANCELLED"):
            submission.attempt += 1
            submission.saved_step = max(submission.saved_step, attempt.routine.saved_step)
            self._queue.insert(0, submission)
            self._note(submission, "PENDING")
        self._world.after(self._settings.step, self.schedule)

    def _note(self, one: Submission, state: str, **times: int) -> None:
        row = {"job": one.job, "attempt": one.attempt, "name": one.name, "user": str(one.user), "state": state}
        key = one.job, one.attempt
        self._job_rows[key] = self._job_rows.get(key, {}) | row | times | {"gpus": one.nodes * one.split.tensor}

    def take_rows(self) -> Batch:
        """The rows of `jobs` and `placement` that have changed, and the last timings of the jobs that have ended."""
        (noted, self._job_rows), (placed, self._placed) = (self._job_rows, {}), (self._placed, {})
        ended, self._ended = self._ended, []
        tables = {
            JOBS.name: [pl.DataFrame(list(noted.values()), JOBS.schema)] if noted else [],
            PLACEMENT.name: [job.placement(self._epoch_ns) for job in placed],
            COLLECTIVES.name: [job.take_rows(self._epoch_ns) for job in ended],
        }
        return {name: pl.concat(frames) for name, frames in tables.items() if frames}


def _nodes(world: World) -> tuple[list[str], Ints]:
    """A host that belongs to no node is one by itself."""
    hosts = world.topology.devices.with_row_index("id")[world.hardware.hosts]
    nodes = hosts.group_by(pl.coalesce("node", "device"), maintain_order=True).agg("id")
    if nodes["id"].list.len().n_unique() > 1:
        raise InputError("cluster: every node must have the same number of hosts")
    return nodes["node"].to_list(), np.array(nodes["id"].to_list(), np.int64)
