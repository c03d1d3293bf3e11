"""Training jobs: compute, then collectives that wait for the last rank, step after step."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.model.tables import COLLECTIVES, COMPUTE, PLACEMENT
from fabricscope.model.topology import Floats, Ints
from fabricscope.model.units import US
from fabricscope.synth import spec
from fabricscope.synth.routes import Flow
from fabricscope.synth.workload.collectives import Phase, phases
from fabricscope.synth.world import World

COMMUNICATOR = "world"
EXIT_SPREAD_NS = 5 * US
METRICS_BYTES = 64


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


class Step(NamedTuple):
    """How a step differs from ordinary training."""

    attempt: int | None = None
    compute: Floats | float = 1.0
    """Times the usual, for each rank or for all."""
    wait_ns: float = 0
    """Before it begins."""
    metrics_only: bool = False
    """Whether one tiny all-reduce takes the place of the collectives."""
    resume_at: int | None = None
    """The step's number, if it is the first of a new attempt."""


class Job:
    def __init__(self, world: World, settings: spec.Job, hosts: Ints, domains: list[Ints]) -> None:
        self.name, self.settings, self.hosts = settings.name, settings, hosts
        self._world, self._rng = world, world.rng(f"job {settings.name}")
        self.slowdown: Floats = np.ones(len(hosts))
        """Of each rank's compute; infinite for a rank that hangs."""
        self.hiccup: tuple[float, float] = (0.0, 0.0)
        """The chance that a collective is held up in some host's software, and for how many times its length."""
        self.step_times: list[int] = []
        self.next_step: Callable[[], Step] = Step
        self._training = [self._plan(one, [labels[hosts] for labels in domains]) for one in settings.collectives]
        self._operations = self._training
        self.transfers = [transfer for operation in self._training for transfer in operation.transfers]
        self._attempt: int | None = None
        self._timings: list[Timing] = []
        self._seq: Counter[str] = Counter()
        self.step, self._index, self._step_began = 0, 0, 0
        self._entered: Floats = np.full(len(hosts), np.inf)
        self._computing = np.zeros(len(hosts), np.bool_)
        self._flagged = np.zeros(len(hosts), np.bool_)
        world.at(settings.start, self._compute)

    def _plan(self, collective: spec.Collective, domains: list[Ints]) -> Operation:
        line = float(self._world.hardware.host_rate[self.hosts].min())
        size = collective.bytes or max(1, round((collective.at_line_rate or 0) * line))
        stages = phases(collective, size, len(self.hosts), domains)
        declared = {id(phase): self._declare(phase) for phase in {id(one): one for one in stages}.values()}
        return Operation(collective.op, size, [declared[id(one)] for one in stages], [one.rounds for one in stages])

    def _declare(self, phase: Phase) -> int:
        world, pairs = self._world, self._world.spec.routing.queue_pairs
        senders, _, sizes = zip(*phase.edges, strict=True)
        total, hosts = np.bincount(senders, sizes), self.hosts.tolist()
        # Ranks keep in step, so those with less to send take as long over it as the busiest.
        drive = self.settings.efficiency * world.hardware.host_rate[self.hosts] / total.max()
        flows = [
            Flow(hosts[a], hosts[b], max(1.0, size / pairs), drive[a] * size / pairs)
            for a, b, size in phase.edges
            for _ in range(pairs)
        ]
        return world.add_transfer(flows, max(2**18, self.settings.window_bytes * max(sizes) / pairs / total.max()))

    @property
    def running(self) -> bool:
        return self.settings.start <= self._world.now_ns < (self.settings.end or np.inf)

    @property
    def transfer_ns(self) -> float:
        """Roughly how long a step's collectives take on an idle fabric."""
        line = self._world.hardware.host_rate[self.hosts].min()
        return float(sum(2 * operation.size for operation in self._training) / line)

    def _compute(self) -> None:
        if not self.running:
            return
        step = self.next_step()
        if step.wait_ns:
            self._world.after(step.wait_ns, partial(self._begin, step))
        else:
            self._begin(step)

    def _begin(self, step: Step) -> None:
        if not self.running:
            return
        now = self._step_began = self._world.now_ns
        if step.resume_at is not None:
            self.step, self._seq = step.resume_at, Counter()
        self._attempt, self._operations = step.attempt, [self._metrics()] if step.metrics_only else self._training
        jitter = self._rng.lognormal(0, self.settings.jitter, len(self.hosts))
        self._entered = now + np.round(self.settings.compute * jitter * self.slowdown * step.compute)
        self._computing[:], self._index = True, 0
        self._await_ranks()

    def _metrics(self) -> Operation:
        up_and_down_a_tree = 2 * len(self.hosts).bit_length() * self._world.mean_delay_ns(self.transfers[0])
        return Operation("all_reduce", METRICS_BYTES, [], [], up_and_down_a_tree)

    def release(self) -> None:
        """Lets a rank go on that was hung and is no longer."""
        freed = self._computing & np.isinf(self._entered) & np.isfinite(self.slowdown)
        if freed.any():
            self._entered[freed] = self._world.now_ns
            self._await_ranks()

    def _await_ranks(self) -> None:
        if np.isfinite(last := self._entered.max()):
            (chance, factor), operation = self.hiccup, self._operations[self._index]
            length = 2 * operation.size / self._world.hardware.host_rate[self.hosts[0]]
            held = factor * length * self._rng.uniform(1, 1.3) if chance and self._rng.random() < chance else 0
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

    def note_stuck(self, after_ns: int) -> None:
        """Reports, once, the ranks that have been inside a collective for this long."""
        ranks = np.flatnonzero(~self._flagged & (self._entered <= self._world.now_ns - after_ns))
        if len(ranks):
            self._log_compute()
            self._log(self._operations[self._index], ranks, np.full(len(ranks), np.nan))
            self._flagged[ranks] = True

    def take_rows(self, epoch_ns: int) -> pl.DataFrame:
        """The `collectives` rows logged since the last call."""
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

    def placement(self, epoch_ns: int) -> pl.DataFrame:
        start, end = self.settings.start, self.settings.end
        rows = pl.DataFrame({"host": self._world.topology.devices["device"].gather(self.hosts)}).with_columns(
            job=pl.lit(self.name),
            rank=pl.int_range(pl.len()),
            start_ns=pl.lit(epoch_ns + start if start else None),
            end_ns=pl.lit(epoch_ns + end if end else None),
        )
        return PLACEMENT.complete(rows)
