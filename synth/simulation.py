"""A scenario, running: telemetry out, faults in, and the truth kept aside."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import COLLECTIVES, PLACEMENT, PROBES
from fabricscope.model.topology import Ints
from fabricscope.model.units import SECOND
from fabricscope.synth.cluster.failures import Failures
from fabricscope.synth.cluster.scheduler import Scheduler
from fabricscope.synth.faults import INCIDENT_KINDS, PLANNERS
from fabricscope.synth.faults.stage import Effect, Stage, TrueFault
from fabricscope.synth.gpus import Gpus
from fabricscope.synth.hardware import Hardware
from fabricscope.synth.probes import Prober
from fabricscope.synth.scenario import Scenario, fabric_tables
from fabricscope.synth.spec import Fault
from fabricscope.synth.telemetry import Collector
from fabricscope.synth.watchdog import Watchdog
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.wear.routine import Routine
from fabricscope.synth.workload.jobs import Job
from fabricscope.synth.workload.placement import domains_of, place
from fabricscope.synth.workload.traffic import Replay, Stream
from fabricscope.synth.workload.training import Training
from fabricscope.synth.world import World

FOREVER = 2**61
INJECTED_NS = 15 * SECOND


class Simulation:
    """The same scenario and seed give the same telemetry, however `advance` divides the time."""

    def __init__(
        self, scenario: Scenario, seed: int = 0, epoch_ns: int | None = None, duration_ns: int | None = None
    ) -> None:
        if seed < 0:
            raise InputError(f"the seed is {seed}, and must be 0 or more")
        spec = scenario.spec
        self.scenario, self.seed = scenario, seed
        self.epoch_ns = spec.epoch_ns if epoch_ns is None else epoch_ns
        self.duration_ns = spec.duration if duration_ns is None else duration_ns
        self.elapsed_ns = 0
        self.truth: list[TrueFault] = []
        """The faults that have begun."""
        try:
            self._set_up()
        except InputError as error:
            raise InputError(f"{scenario.name}: {error}") from None

    def _set_up(self) -> None:
        spec, topology = self.scenario.spec, self.scenario.topology
        world = self.world = World(Hardware(topology, spec), self.seed)
        domains = domains_of(topology)
        placed, spare = place(world, domains[0])
        self.worn: list[WornPart] = []
        """The worn parts, and the breaks that jobs have taken so far."""
        self._onsets_ns: list[int] = []
        self._routines: list[Routine] = []
        scheduler = self._scheduler = spec.cluster and Scheduler(world, spec.cluster, self.epoch_ns, self._routine_for)
        listed: list[Training] = [Job(world, one, hosts, domains) for one, hosts in zip(spec.jobs, placed, strict=True)]
        self.jobs = scheduler.jobs if scheduler else listed
        """A cluster has only those that are running."""
        self._first_jobs = scheduler.take_rows() if scheduler else {}
        busy = np.concatenate([spare[:0], *placed])
        for index, traffic in enumerate(spec.traffic):
            Stream(world, index, traffic, busy, spare)
        self._replay = None if self.scenario.flows is None else Replay(world, self.scenario.flows, spec.epoch_ns)
        world.install()
        for flow, route in zip(world.flows, world.routes, strict=True):
            if not route.cells:
                raise InputError(
                    f"topology: no path leads from {topology.names[flow.src]} to {topology.names[flow.dst]}"
                )
        self._collector, self._prober, self._gpus = Collector(world), Prober(world), Gpus(world, self.jobs)
        if spec.switch.watchdog:
            Watchdog(world)

        def find_spare() -> Ints:
            return scheduler.hosts[scheduler.idle].ravel() if scheduler else spare

        self._stage = Stage(world, self._collector, self._gpus, self.jobs, find_spare, domains[0], world.rng("faults"))
        self.worn += [*self._collector.worn, *self._gpus.worn]
        if spec.wear.evaluate_every or spec.wear.checkpoint_every or spec.wear.restart_every:
            self._routines = list(map(self._routine_for, listed))
        if scheduler and spec.cluster:
            Failures(self._stage, scheduler, spec.cluster, self._start)
        for index, fault in enumerate(spec.faults):
            self._schedule(fault, f"faults[{index}]")

    def _routine_for(self, job: Training) -> Routine:
        return Routine(self.world, job, self._onsets_ns, self.worn, self.epoch_ns)

    def _schedule(self, fault: Fault, key: str) -> None:
        topology = self.world.topology
        try:
            if fault.device is not None:
                topology.port_id(fault.device, fault.port) if fault.port else topology.device_id(fault.device)
            if fault.job not in (None, *(job.name for job in self.jobs)):
                raise InputError(f"there is no job {fault.job!r}")
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        # Drawn before scaling, so that a seed gives the same fault at every time scale.
        scale = self.scenario.spec.time_scale
        delay = round(int(self._stage.rng.integers(fault.spread + 1)) * scale)
        end = None if fault.end is None else fault.end + delay
        if fault.kind in INCIDENT_KINDS:
            self._onsets_ns.append(fault.start + delay)
        self.world.at(fault.start + delay, partial(self._begin, fault, end, f"{self.scenario.name}: {key}"))

    def _begin(self, fault: Fault, end_ns: int | None, key: str) -> None:
        try:
            effect = PLANNERS[fault.kind](self._stage, fault)
        except InputError as error:
            raise InputError(f"{key}: {fault.kind}: {error}") from None
        routines = [attempt.routine for attempt in self._scheduler.attempts] if self._scheduler else self._routines
        for routine in routines if fault.kind in INCIDENT_KINDS else ():
            routine.hold(effect.where, end_ns)
        self._start(fault.kind, effect, end_ns)

    def _start(self, kind: str, effect: Effect, end_ns: int | None) -> None:
        stage, world, ids = self._stage, self.world, self.world.topology.device_ids
        ends = [ids[name] for end in ("device", "peer_device") if (name := effect.where.get(end)) in ids]
        stage.taken += ends
        effect.begin()

        def finish() -> None:
            effect.end()
            for device in ends:
                stage.taken.remove(device)

        if end_ns is not None:
            world.at(end_ns, finish)
        if kind in INCIDENT_KINDS:
            start, end = (None if ns is None else self.epoch_ns + ns for ns in (world.now_ns, end_ns))
            self.truth.append(TrueFault(kind, **effect.where, start_ns=start or 0, end_ns=end))

    @cached_property
    def static(self) -> Batch:
        """A cluster's `jobs` and `placement` change, and `advance` gives the changes."""
        jobs = self._first_jobs
        if self.scenario.spec.jobs:
            jobs = {PLACEMENT.name: pl.concat(job.placement(self.epoch_ns) for job in self.jobs)}
        return self._collector.worn_links.added_to(fabric_tables(self.world.hardware)) | jobs

    @property
    def now_ns(self) -> int:
        """Fabric time, since the epoch."""
        return self.epoch_ns + self.elapsed_ns

    @property
    def done(self) -> bool:
        return self.elapsed_ns >= self.duration_ns

    @property
    def flows(self) -> pl.DataFrame | None:
        """The replayed flows, with `fct_ns`."""
        return self._replay.table() if self._replay else None

    def advance(self, ns: int) -> Batch:
        """The telemetry that arrives in the next `ns` of fabric time."""
        self.elapsed_ns = min(self.elapsed_ns + ns, self.duration_ns)
        stuck_after = max(self.scenario.spec.sample_interval, SECOND)
        # The fabric stops only at samples, so that its course does not depend on when the caller looks.
        while self._collector.next_ns <= self.elapsed_ns:
            self.world.run(self._collector.next_ns)
            self._collector.sample()
            self._gpus.sample()
            for job in self.jobs:
                job.report(stuck_after)
        if self.done:
            self.world.run(self.duration_ns)
        batch = self._collector.take_rows(self.epoch_ns, last=self.done) | self._gpus.take_rows(self.epoch_ns)
        batch[COLLECTIVES.name] = pl.concat([COLLECTIVES.empty(), *(job.take_rows(self.epoch_ns) for job in self.jobs)])
        batch[PROBES.name] = self._prober.take_rows(self.epoch_ns)
        batch = concat([batch, self._scheduler.take_rows()]) if self._scheduler else batch
        return {name: rows for name, rows in batch.items() if rows.height}

    @property
    def comfortable_step_ns(self) -> int:
        """A span for `advance` that gives batches of a useful size, and some dozens of them in a run."""
        interval = self.scenario.spec.sample_interval
        samples = min(250_000 // len(self.world.network.queues), math.ceil(self.duration_ns / interval / 20))
        return max(1, samples) * interval

    @cached_property
    def injectable(self) -> list[str]:
        """The kinds of fault that this fabric and its workload leave room for."""
        trial = replace(self._stage, rng=self.world.rng("rehearsal"), taken=[])
        kinds = []
        # Too little headroom does nothing until something else makes that port pause.
        for kind in (kind for kind in INCIDENT_KINDS if kind != "lossless_drop"):
            try:
                PLANNERS[kind](trial, Fault.model_validate({"kind": kind}))
            except InputError:
                continue
            kinds.append(kind)
        return kinds

    def inject(self, kind: str) -> TrueFault:
        """Starts a fault now. Raises `InputError` if other faults have left no place for it."""
        if kind not in self.injectable:
            raise InputError(f"{kind!r} cannot be injected here; choose from {', '.join(self.injectable)}")
        self._begin(Fault.model_validate({"kind": kind}), self.world.now_ns + INJECTED_NS, "inject")
        return self.truth[-1]
