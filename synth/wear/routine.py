"""What jobs do besides training: they evaluate, save checkpoints and restart. None of it may hide a fault."""

from typing import Any

import numpy as np

from fabricscope.model.topology import Floats
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.workload.training import Step, Training
from fabricscope.synth.world import World

EVALUATION_STEPS = (6, 20)
FORWARD_SHARE = 1 / 3  # of a step's compute
CHECKPOINT_STEPS = (2, 5)  # like the next, a length in ordinary steps
DOWN_STEPS = (4, 10)
WARM_UP = 3  # times the usual compute, in the first step after a restart
BATCHES = (0.5, 0.75, 1, 1, 1, 1.5, 2)
# A job trains for this many steps before a fault, or there would be nothing for the fault to differ from.
STEPS_BEFORE_FAULT, STEPS_OF_NEW_ATTEMPT = 3, 12


class Routine:
    """Decides each step of one job. A break that is due waits while a fault is near, or is in the job's way."""

    def __init__(self, world: World, job: Training, onsets_ns: list[int], log: list[WornPart], epoch_ns: int) -> None:
        self._world, self._job, self._onsets_ns, self._log, self._epoch_ns = world, job, onsets_ns, log, epoch_ns
        self._rng, wear = world.rng(f"routine {job.name}"), world.spec.wear
        every = {"restart": wear.restart_every, "checkpoint": wear.checkpoint_every, "evaluation": wear.evaluate_every}
        if world.spec.cluster:  # whose scheduler restarts the jobs
            del every["restart"]
        self._every = {kind: steps for kind, steps in every.items() if steps}
        self._due_in = {kind: int(self._rng.integers(steps)) + 1 for kind, steps in self._every.items()}
        self._rank_0_saves, self._metrics_only = (self._rng.random(2) < 0.5).tolist()
        self._attempt = 0 if wear.restart_every else None
        self._batch, self.saved_step, self._evaluations_left = 1.0, 0, 0
        self.starting = False
        """The job has yet to load its checkpoint and warm up."""
        self._held_until_ns = 0.0
        job.next_step = self._next_step

    @property
    def held(self) -> bool:
        return self._world.now_ns < self._held_until_ns

    def hold(self, where: dict[str, Any], until_ns: int | None) -> None:
        """Keeps the job training through a fault that is about to begin, if the fault is in its way."""
        if self._reaches(where):
            self._held_until_ns = max(self._held_until_ns, np.inf if until_ns is None else until_ns)

    def _reaches(self, where: dict[str, Any]) -> bool:
        topology = self._world.topology
        if "job" in where:
            return bool(where["job"] == self._job.name)
        if "device" not in where or "cycle" in where:
            return True
        ports = topology.ports_of(topology.device_id(where["device"]))
        ports = np.array([topology.port_id(where["device"], where["port"])]) if "port" in where else ports
        return bool(self._world.load(self._job.transfers)[np.r_[ports, ports ^ 1]].any())

    def _step_ns(self, batch: float) -> float:
        return self._job.settings.compute * batch + self._job.transfer_ns

    def _has_time(self, needed_ns: float) -> bool:
        now = self._world.now_ns
        return not self.held and not any(now <= onset < now + needed_ns for onset in self._onsets_ns)

    def _next_step(self) -> Step:
        if self.starting:
            self.starting = False
            return Step(self._attempt, WARM_UP, wait_ns=self._rng.uniform(*DOWN_STEPS) * self._step_ns(1))
        if self._evaluations_left and (step := self._evaluation_step()):
            return step
        self._evaluations_left = 0
        breaks = {"restart": self._restart, "checkpoint": self._checkpoint, "evaluation": self._evaluate}
        for kind, steps in self._due_in.items():
            if steps <= 0 and (step := breaks[kind]()):
                self._due_in[kind] = self._every[kind]
                self._log.append(WornPart(kind, job=self._job.name, start_ns=self._epoch_ns + self._world.now_ns))
                return step
        self._due_in = {kind: steps - 1 for kind, steps in self._due_in.items()}
        return Step(self._attempt, self._batch)

    def _evaluate(self) -> Step | None:
        self._evaluations_left = int(self._rng.integers(*EVALUATION_STEPS, endpoint=True))
        return self._evaluation_step(self._evaluations_left)

    def _evaluation_step(self, steps: int = 1) -> Step | None:
        forward = self._batch * FORWARD_SHARE
        if not self._has_time(steps * self._step_ns(forward) + STEPS_BEFORE_FAULT * self._step_ns(self._batch)):
            self._evaluations_left = 0
            return None
        self._evaluations_left -= 1
        return Step(self._attempt, forward, metrics_only=self._metrics_only)

    def _checkpoint(self) -> Step | None:
        """Every rank writes its shard between two steps, or rank 0 writes it all while the others wait for it."""
        step_ns = self._step_ns(self._batch)
        saving_ns = self._rng.uniform(*CHECKPOINT_STEPS) * step_ns
        if not self._has_time(saving_ns + (1 + STEPS_BEFORE_FAULT) * step_ns):
            return None
        self.saved_step = self._job.step
        if not self._rank_0_saves:
            return Step(self._attempt, self._batch, wait_ns=saving_ns)
        compute: Floats = np.full(len(self._job.hosts), self._batch)
        compute[0] += saving_ns / self._job.settings.compute
        return Step(self._attempt, compute)

    def _restart(self) -> Step | None:
        down_ns = self._rng.uniform(*DOWN_STEPS) * self._step_ns(1)
        batch = float(self._rng.choice(BATCHES))
        if not self._has_time(down_ns + (WARM_UP + STEPS_OF_NEW_ATTEMPT) * self._step_ns(batch)):
            return None
        self._attempt, self._batch = (self._attempt or 0) + 1, batch
        return Step(self._attempt, WARM_UP * batch, wait_ns=down_ns, resume_at=self.saved_step)
