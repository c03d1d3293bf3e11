"""Jobs with one communicator: compute, then collectives that wait for the last rank, step after step."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.model.tables import COLLECTIVES, COMPUTE
from fabricscope.model.topology import Floats, Ints
from fabricscope.synth import spec
from fabricscope.synth.workload.collectives import phases
from fabricscope.synth.workload.training import COMMUNICATOR, EXIT_SPREAD_NS, METRICS_BYTES, Step, Training
from fabricscope.synth.world import World


class Timing(NamedTuple):
    """Some ranks' rows of one collective or compute phase. A duration of NaN has not ended."""

    attempt: int | None
    op: str
    seq: int
    step: int
    size: int | None
    ranks: Ints
    start: Floats
    duration: Floats


class Operation(NamedTuple):
    op: str
    size: int
    transfers: list[int]
    rounds: list[int]
    latency_ns: float = 0
    """Of one that is too small to need transfers."""


class Job(Training):
    def __init__(self, world: World, settings: spec.Job, hosts: Ints, domains: list[Ints]) -> None:
        super().__init__(world, settings, hosts, world.rng(f"job {settings.name}"))
        self._training = [self._plan(one, [labels[hosts] for labels in domains]) for one in settings.collectives]
        self._operations = self._training
        self.phases = [[transfer] for operation in self._training for transfer in operation.transfers]
        self._attempt: int | None = None
        self._timings: list[Timing] = []
        self._seq: Counter[str] = Counter()
        self._index = self._step_began = 0
        self._entered: Floats = np.full(len(hosts), np.inf)
        self._computing = np.zeros(len(hosts), np.bool_)
        self._flagged = np.zeros(len(hosts), np.bool_)

    def _plan(self, collective: spec.Collective, domains: list[Ints]) -> Operation:
        line = float(self._world.hardware.host_rate[self.hosts].min())
        size = collective.bytes or max(1, round((collective.at_line_rate or 0) * line))
        stages = phases(collective, size, len(self.hosts), domains)
        declared = {id(phase): self._declare(phase, self.hosts) for phase in {id(one): one for one in stages}.values()}
        return Operation(collective.op, size, [declared[id(one)] for one in stages], [one.rounds for one in stages])

    @property
    def transfer_ns(self) -> float:
        line = self._world.hardware.host_rate[self.hosts].min()
        return float(sum(2 * operation.size for operation in self._training) / line)

    def _begin(self, step: Step) -> None:
        if not self.running:
            return
        self._step_began = self._world.now_ns
        if step.resume_at is not None:
            self.step, self._seq = step.resume_at, Counter()
        self._attempt, self._operations = step.attempt, [self._metrics()] if step.metrics_only else self._training
        self._entered = self._computed_ns(step)
        self._computing[:], self._index = True, 0
        self._await_ranks()

    def _metrics(self) -> Operation:
        up_and_down_a_tree = 2 * len(self.hosts).bit_length() * self._world.mean_delay_ns(self.transfers[0])
        return Operation("all_reduce", METRICS_BYTES, [], [], up_and_down_a_tree)

    def release(self) -> None:
        freed = self._computing & np.isinf(self._entered) & np.isfinite(self.slowdown)
        if freed.any():
            self._entered[freed] = self._world.now_ns
            self._await_ranks()

    def _await_ranks(self) -> None:
        if np.isfinite(last := self._entered.max()):
            operation = self._operations[self._index]
            held = self._held_ns(operation.size)
            self._world.at(last + held + operation.latency_ns, partial(self._transfer, 0))

    def _transfer(self, phase: int) -> None:
        world, operation = self._world, self._operations[self._index]
        if phase == len(operation.transfers):
            self._leave(operation)
            return
        transfer = operation.transfers[phase]
        latency = operation.rounds[phase] * world.mean_delay_ns(transfer)
        world.start(transfer, partial(world.after, latency, partial(self._transfer, phase + 1)))

    def _leave(self, operation: Operation) -> None:
        self._log_compute()
        now = self._world.now_ns
        left = now + np.round(self._rng.uniform(0, EXIT_SPREAD_NS, len(self.hosts)))
        self._log(operation, np.arange(len(self.hosts)), left - self._entered)
        self._seq[operation.op] += 1
        self._flagged[:] = False
        if self._index + 1 < len(self._operations):
            self._index, self._entered = self._index + 1, left
            self._await_ranks()
        else:
            self.step_times.append(now - self._step_began)
            self.step, self._entered = self.step + 1, np.full(len(self.hosts), np.inf)
            self._world.after(EXIT_SPREAD_NS, self._compute)

    def _log(self, operation: Operation, ranks: Ints, duration: Floats) -> None:
        seq = self._seq[operation.op]
        self._timings.append(
            Timing(self._attempt, operation.op, seq, self.step, operation.size, ranks, self._entered[ranks], duration)
        )

    def _log_compute(self) -> None:
        ranks = np.flatnonzero(self._computing & (self._entered <= self._world.now_ns))
        if len(ranks):
            start = np.full(len(ranks), float(self._step_began))
            self._timings.append(
                Timing(self._attempt, COMPUTE, self.step, self.step, None, ranks, start, self._entered[ranks] - start)
            )
            self._computing[ranks] = False

    def report(self, stuck_after_ns: int) -> None:
        ranks = np.flatnonzero(~self._flagged & (self._entered <= self._world.now_ns - stuck_after_ns))
        if len(ranks):
            self._log_compute()
            self._log(self._operations[self._index], ranks, np.full(len(ranks), np.nan))
            self._flagged[ranks] = True

    def take_rows(self, epoch_ns: int) -> pl.DataFrame:
        timings, self._timings = self._timings, []
        if not timings:
            return COLLECTIVES.empty()
        attempt, op, seq, step, size, ranks, start, duration = zip(*timings, strict=True)
        shared = pl.DataFrame({"op": op, "seq": seq, "step": step, "bytes": pl.Series(size, dtype=pl.Int64)})
        shared = shared.with_columns(attempt=pl.Series(attempt, dtype=pl.Int64))
        rank = np.concatenate(ranks)
        rows = shared[np.repeat(np.arange(len(timings)), [len(some) for some in ranks])].with_columns(
            job=pl.lit(self.name),
            communicator=pl.when(pl.col("op") != COMPUTE).then(pl.lit(COMMUNICATOR)),
            rank=rank,
            start_ns=np.concatenate(start).astype(np.int64) + epoch_ns,
            duration_ns=pl.Series(np.concatenate(duration), nan_to_null=True),
            n_ranks=len(self.hosts),
            host=self._world.topology.devices["device"].gather(self.hosts[rank]),
        )
        return COLLECTIVES.complete(rows)
