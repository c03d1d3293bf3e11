"""One attempt of a job with many communicators. Each starts when its own last rank enters, whatever the others do."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import polars as pl

from fabricscope.model.tables import COLLECTIVES, COMPUTE
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth import spec
from fabricscope.synth.cluster.parallelism import Exchange
from fabricscope.synth.engine.coasting import Convoy
from fabricscope.synth.workload.training import EXIT_SPREAD_NS, Step, Training
from fabricscope.synth.world import World

# Transfers that start within this share of a step are launched together, so a fault reaches them up to that much late.
AHEAD = 0.1
LINGER_STEPS = 3
_UNTOLD, _TOLD_ENTERED, _TOLD_LEFT = range(3)


class ParallelJob(Training):
    """The parts of a step are its compute and then its exchanges. Arrays with two axes are by part and rank."""

    def __init__(
        self, world: World, settings: spec.Training, hosts: Ints, exchanges: list[Exchange], attempt: int
    ) -> None:
        super().__init__(world, settings, hosts, world.rng(f"job {settings.name} {attempt}"))
        self.attempt, self._exchanges = attempt, exchanges
        self.after_step: Callable[[], None] = lambda: None
        self._numbers: dict[str, range] = {}
        for one in exchanges:
            if one.phase:
                declared = [self._declare(one.phase, members) for members in hosts[one.groups]]
                self._numbers[one.name] = range(declared[0], declared[-1] + 1)
        self.phases = list(self._numbers.values())
        step_ns = settings.compute + self.transfer_ns
        self._convoy = Convoy(list(self._numbers.values()), LINGER_STEPS * step_ns)
        world.coasting.add(self._convoy)
        self._ahead_ns = AHEAD * step_ns * world.spec.engine.fast_forward
        self._seq: Ints = np.zeros(len(exchanges) + 1, np.int64)
        self._parts: Ints = np.zeros(0, np.int64)
        self._times: Floats = np.zeros((1, len(hosts)))
        """When each rank enters each part of this step, and leaves the last; infinite while that is not known."""
        self._told = np.zeros((0, len(hosts)), np.int8)
        self._waiting: dict[int, Mask] = {}
        """By row of `_times`: the communicators that have not been launched, while there are any."""
        self._wake_ns, self._held, self._ending = np.inf, 0.0, False
        self._logged: list[tuple[Ints, Ints, Ints, int, Floats, Floats]] = []

    @property
    def transfer_ns(self) -> float:
        return sum(one.ns for one in self._exchanges)

    @property
    def computing(self) -> bool:
        """Whether all its ranks are, with nothing launched yet."""
        return 1 in self._waiting and bool(self._waiting[1].all())

    def stop(self) -> None:
        """Ends it now, whatever it is in the middle of."""
        self._log_ended()
        self.settings = self.settings.model_copy(update={"end": self._world.now_ns})
        self._parts, self._waiting = self._parts[:0], {}
        self._world.coasting.remove(self._convoy)
        self._world.retire(self._convoy.transfers)

    def _begin(self, step: Step) -> None:
        if not self.running:
            return
        last = len(self._exchanges)
        self._parts = np.array([0, last]) if step.metrics_only else np.arange(last + 1)
        self._times = np.full((len(self._parts) + 1, len(self.hosts)), np.inf)
        self._times[0], self._times[1] = self._world.now_ns, self._computed_ns(step)
        self._told = np.zeros((len(self._parts), len(self.hosts)), np.int8)
        self._waiting = {row: np.ones(len(self._exchange(row).groups), np.bool_) for row in range(1, len(self._parts))}
        self._held, self._ending = self._held_ns(self._exchanges[-2].size), False
        self._wake(self._times[1][self._exchange(1).groups].max(axis=1).min())

    def _exchange(self, row: int) -> Exchange:
        return self._exchanges[int(self._parts[row]) - 1]

    def release(self) -> None:
        """A rank that is hung in the middle of its compute stops there."""
        if 1 not in self._waiting:
            return
        computed, now_ns = self._times[1], self._world.now_ns
        ranks = self._exchange(1).groups[self._waiting[1]].ravel()
        hung = np.isinf(self.slowdown[ranks])
        computed[ranks[hung & (computed[ranks] > now_ns)]] = np.inf
        computed[ranks[~hung & np.isinf(computed[ranks])]] = now_ns
        self._wake(now_ns)

    def _wake(self, at_ns: float) -> None:
        if at_ns < self._wake_ns:
            self._wake_ns = at_ns
            self._world.at(at_ns, partial(self._go_on, at_ns))

    def _go_on(self, woken_ns: float) -> None:
        if woken_ns != self._wake_ns or not self.running:
            return
        self._wake_ns = next_ns = np.inf
        for row, waiting in list(self._waiting.items()):
            starts_ns = self._times[row][self._exchange(row).groups].max(axis=1)
            starts_ns += self._held * (self._exchange(row).name == "dp")
            (due,) = (waiting & (starts_ns <= self._world.now_ns + self._ahead_ns)).nonzero()
            if len(due):
                waiting[due] = False
                self._launch(row, due, starts_ns[due])
            if not waiting.any():
                del self._waiting[row]
                continue
            next_ns = min(next_ns, starts_ns[waiting].min())
            if waiting.all():  # so no rank has got any further
                break
        self._wake(next_ns)
        if not self._waiting and not self._ending and len(self._parts):
            self._ending = True
            self._world.at(self._times[-1].max(), self._end_step)

    def _launch(self, row: int, groups: Ints, starts_ns: Floats) -> None:
        world, exchange = self._world, self._exchange(row)
        if exchange.phase is None:
            self._leave(row, groups, starts_ns + exchange.ns)
            return
        numbers, latency_ns = self._numbers[exchange.name].start + groups, self._latency_ns[exchange.name][groups]
        world.install()
        ends_ns = world.coasting.launch(self._convoy, numbers, starts_ns)
        self._leave(row, groups, ends_ns + latency_ns)
        for at in np.isinf(ends_ns).nonzero()[0]:
            later_ns = max(0, starts_ns[at] - world.now_ns) + latency_ns[at]
            world.start(int(numbers[at]), partial(self._delivered, row, groups[at : at + 1], later_ns))

    @cached_property
    def _latency_ns(self) -> dict[str, Floats]:
        return {
            one.name: one.phase.rounds * np.array(list(map(self._world.mean_delay_ns, self._numbers[one.name])))
            for one in self._exchanges
            if one.phase
        }

    def _delivered(self, row: int, groups: Ints, later_ns: float) -> None:
        """The clock started it at its launch, so it ends `later_ns` after the clock says."""
        self._leave(row, groups, np.array([self._world.now_ns + later_ns]))
        self._wake(self._world.now_ns)

    def _leave(self, row: int, groups: Ints, ends_ns: Floats) -> None:
        ranks = self._exchange(row).groups[groups]
        self._times[row + 1][ranks] = np.ceil(ends_ns[:, None] + EXIT_SPREAD_NS * self._rng.random(ranks.shape))

    def _end_step(self) -> None:
        if not self.running:
            return
        self._log_ended()
        self.step_times.append(self._world.now_ns - int(self._times[0, 0]))
        self._seq[self._parts] += 1
        self.step, self._parts = self.step + 1, self._parts[:0]
        self.after_step()
        self._compute()

    def report(self, stuck_after_ns: int) -> None:
        if len(self._parts):
            self._log_ended()
            stuck = (self._told == _UNTOLD) & (self._times[:-1] <= self._world.now_ns - stuck_after_ns)
            stuck[0] = False
            self._log(stuck, _TOLD_ENTERED)

    def _log_ended(self) -> None:
        if len(self._parts):
            self._log((self._told != _TOLD_LEFT) & (self._times[1:] <= self._world.now_ns), _TOLD_LEFT)

    def _log(self, chosen: Mask, told: int) -> None:
        rows, ranks = chosen.nonzero()
        if len(rows):
            self._told[chosen], parts, start = told, self._parts[rows], self._times[:-1][chosen]
            took = self._times[1:][chosen] - start if told == _TOLD_LEFT else np.full(len(rows), np.nan)
            self._logged.append((parts, ranks, self._seq[parts], self.step, start, took))

    @cached_property
    def _constant(self) -> pl.DataFrame:
        """The columns that are the same in every step, by part and then rank."""
        count, names = len(self.hosts), self._world.topology.devices["device"].gather(self.hosts)
        ranks = pl.DataFrame({"job": self.name, "attempt": self.attempt, "rank": np.arange(count), "host": names})
        parts = [ranks.with_columns(op=pl.lit(COMPUTE), n_ranks=count)]
        for one in self._exchanges:
            members = one.groups.shape[1]
            own = pl.Series(one.communicators).gather(np.argsort(one.groups.ravel()) // members)
            parts.append(ranks.with_columns(op=pl.lit(one.op), n_ranks=members, communicator=own, bytes=one.size))
        return pl.concat(map(COLLECTIVES.complete, parts), rechunk=True).drop("seq", "step", "start_ns", "duration_ns")

    def take_rows(self, epoch_ns: int) -> pl.DataFrame:
        logged, self._logged = self._logged, []
        if not logged:
            return COLLECTIVES.empty()
        parts, ranks, seq, step, start, took = zip(*logged, strict=True)
        varying = [
            pl.Series("seq", np.concatenate(seq)),
            pl.Series("step", np.repeat(step, list(map(len, ranks)))),
            pl.Series("start_ns", np.concatenate(start).astype(np.int64) + epoch_ns),
            pl.Series("duration_ns", np.concatenate(took), nan_to_null=True),
        ]
        rows = self._constant[np.concatenate(parts) * len(self.hosts) + np.concatenate(ranks)]
        return COLLECTIVES.complete(rows.hstack(varying))
