"""What every training job has: ranks that compute, step after step, and rows that say how long they took."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.model.tables import PLACEMENT
from fabricscope.model.topology import Floats, Ints
from fabricscope.model.units import US
from fabricscope.synth import spec
from fabricscope.synth.routes import Flow
from fabricscope.synth.workload.collectives import Phase
from fabricscope.synth.world import World

COMMUNICATOR = "world"
EXIT_SPREAD_NS = 5 * US
METRICS_BYTES = 64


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


class Training(ABC):
    def __init__(self, world: World, settings: spec.Training, hosts: Ints, rng: np.random.Generator) -> None:
        self.name, self.settings, self.hosts = settings.name, settings, hosts
        self._world, self._rng = world, rng
        self.slowdown: Floats = np.ones(len(hosts))
        """Of each rank's compute; infinite for a rank that hangs."""
        self.hiccup: tuple[float, float] = (0.0, 0.0)
        """The chance that a collective is held up in some host's software, and for how many times its length."""
        self.step = 0
        self.step_times: list[int] = []
        self.next_step: Callable[[], Step] = Step
        self.phases: list[Sequence[int]] = []
        """Its transfers, grouped by which of them run at the same time."""
        world.at(settings.start, self._compute)

    @property
    def transfers(self) -> list[int]:
        return [transfer for phase in self.phases for transfer in phase]

    @property
    def running(self) -> bool:
        return self.settings.start <= self._world.now_ns < (self.settings.end or np.inf)

    @property
    @abstractmethod
    def transfer_ns(self) -> float:
        """Roughly how long a step's collectives take on an idle fabric."""

    @abstractmethod
    def release(self) -> None:
        """Lets a rank go on that was hung and is no longer."""

    @abstractmethod
    def report(self, stuck_after_ns: int) -> None:
        """At each poll: logs what is due, and, once, the ranks that have been inside a collective for this long."""

    @abstractmethod
    def take_rows(self, epoch_ns: int) -> pl.DataFrame:
        """The `collectives` rows logged since the last call."""

    @abstractmethod
    def _begin(self, step: Step) -> None: ...

    def _compute(self) -> None:
        if not self.running:
            return
        step = self.next_step()
        if step.wait_ns:
            self._world.after(step.wait_ns, partial(self._begin, step))
        else:
            self._begin(step)

    def _computed_ns(self, step: Step) -> Floats:
        """When each rank will have computed, if it begins now."""
        jitter = self._rng.lognormal(0, self.settings.jitter, len(self.hosts))
        return self._world.now_ns + np.round(self.settings.compute * jitter * self.slowdown * step.compute)

    def _held_ns(self, size: int) -> float:
        """How long software holds up a collective of this size."""
        (chance, factor), length = self.hiccup, 2 * size / self._world.hardware.host_rate[self.hosts[0]]
        return factor * length * self._rng.uniform(1, 1.3) if chance and self._rng.random() < chance else 0

    def _declare(self, phase: Phase, members: Ints) -> int:
        """The transfer of one phase among these hosts."""
        world, pairs = self._world, self._world.spec.routing.queue_pairs
        senders, _, sizes = zip(*phase.edges, strict=True)
        total, hosts = np.bincount(senders, sizes), members.tolist()
        # Ranks keep in step, so those with less to send take as long over it as the busiest.
        drive = self.settings.efficiency * world.hardware.host_rate[members] / total.max()
        flows = [
            Flow(hosts[a], hosts[b], max(1.0, size / pairs), drive[a] * size / pairs)
            for a, b, size in phase.edges
            for _ in range(pairs)
        ]
        return world.add_transfer(flows, max(2**18, self.settings.window_bytes * max(sizes) / pairs / total.max()))

    def placement(self, epoch_ns: int) -> pl.DataFrame:
        start, end = self.settings.start, self.settings.end
        rows = pl.DataFrame({"host": self._world.topology.devices["device"].gather(self.hosts)}).with_columns(
            job=pl.lit(self.name),
            rank=pl.int_range(pl.len()),
            start_ns=pl.lit(epoch_ns + start if start else None),
            end_ns=pl.lit(epoch_ns + end if end else None),
        )
        return PLACEMENT.complete(rows)
