"""Nodes that fail, are drained, get repaired, and sometimes fail again.

Rates, shares and times are counted from a year of faults on 400 GPU servers, which the authors of InfiniteHBD-Trace
(stepfun-ai, Apache-2.0) published and labelled. It has no telemetry: how each of their labels shows here is assumed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fabricscope.model.units import DAY
from fabricscope.synth import spec
from fabricscope.synth.cluster.scheduler import Attempt, Scheduler
from fabricscope.synth.faults import PLANNERS
from fabricscope.synth.faults.links import outage
from fabricscope.synth.faults.stage import Effect, Stage
from fabricscope.synth.wear.routine import STEPS_OF_NEW_ATTEMPT
from fabricscope.synth.world import Action

FAULTS_A_NODE_DAY = 584 / 400 / 348
RELAPSES = 153 / 584  # began within a week of the same server's previous fault
SAME_AGAIN = 87 / 153
# The least, the quartiles and the most, in hours. The ends are cut to a quarter of an hour and a week.
REPAIR_HOURS = (0.25, 2, 20, 76, 168)
RELAPSE_HOURS = (0.25, 4.7, 21, 77, 168)
FEWEST_TIMEOUT_STEPS = 10


class Cause(NamedTuple):
    faults: int
    """Of the trace's 584."""
    kind: str | None
    """None if the node is only taken out of service."""
    fatal: bool = False
    """The job hangs until its timeout. Otherwise it goes on until someone notices."""
    of_link: bool = False
    """It shows until the repair, and not only while the job runs."""
    strengths: tuple[float, float] = (0, 1)


CAUSES = {
    "gpu": Cause(126, "gpu_fault", fatal=True, strengths=(0.5, 1)),
    "heat": Cause(35, "gpu_fault", strengths=(0, 0.49)),
    "gpu_bus": Cause(28, "straggler"),
    "cable": Cause(60, "link_down", fatal=True, of_link=True),
    "nic_speed": Cause(10, "slow_link", of_link=True),
    "nic_bus": Cause(1, "slow_receiver"),
    "server": Cause(34, "link_down", fatal=True, of_link=True),
    "unknown": Cause(171, "hang", fatal=True),
    "check": Cause(119, None),
}


class Failures:
    def __init__(
        self, stage: Stage, scheduler: Scheduler, settings: spec.Cluster, start: Callable[[str, Effect, int], None]
    ) -> None:
        """`start` begins a fault of a kind, ends it at a time, and keeps its truth."""
        self._stage, self._world, self._scheduler = stage, stage.world, scheduler
        self._settings, self._start, self._rng = settings, start, stage.world.rng("failures")
        self._next_fault()

    def _next_fault(self) -> None:
        daily = self._settings.fault_rate * FAULTS_A_NODE_DAY * (1 - RELAPSES) * len(self._scheduler.hosts)

        def arrive() -> None:
            self._strike(self._cause(), None)
            self._next_fault()

        if daily:
            self._world.after(self._rng.exponential(DAY / daily), arrive)

    def _cause(self) -> str:
        names: list[str] = [*(self._settings.causes or CAUSES)]
        counts = np.array([CAUSES[name].faults for name in names])
        return str(self._rng.choice(names, p=counts / counts.sum()))

    def _hours_ns(self, quartiles: tuple[float, ...]) -> int:
        hours = np.exp(np.interp(self._rng.random(), np.linspace(0, 1, 5), np.log(quartiles)))
        return round(hours / REPAIR_HOURS[2] * self._settings.repair)

    def _strike(self, name: str, host: int | None) -> None:
        """Waits for a job that has a pace to differ from, and for the part of its step in which it computes."""
        scheduler, world = self._scheduler, self._world
        ready = [
            one for one in scheduler.attempts if not one.struck and len(one.job.step_times) >= STEPS_OF_NEW_ATTEMPT
        ]
        hosts = {int(one): attempt for attempt in ready for one in attempt.job.hosts}
        chosen = int(self._rng.choice(list(hosts))) if host is None and hosts else host
        if chosen in hosts and hosts[chosen].job.computing and chosen not in self._stage.taken:
            self._fail(name, hosts[chosen], chosen)
        elif world.now_ns < (self._settings.end or np.inf):
            world.after(self._settings.step * self._rng.random(), partial(self._strike, name, host))

    def _fail(self, name: str, attempt: Attempt, host: int) -> None:
        world, scheduler, settings, cause = self._world, self._scheduler, self._settings, CAUSES[name]
        node = int(np.argwhere(scheduler.hosts == host)[0, 0])
        timeout_ns = max(settings.timeout, FEWEST_TIMEOUT_STEPS * settings.step)
        lasts_ns = timeout_ns if cause.fatal else round(settings.noticed_after * self._rng.uniform(0.5, 1.5))
        evicted_ns = world.now_ns + lasts_ns
        repaired_ns = evicted_ns + self._hours_ns(REPAIR_HOURS)
        attempt.struck = scheduler.drained[node] = True
        world.at(evicted_ns, partial(scheduler.end, attempt, "NODE_FAIL" if cause.fatal else "REQUEUED"))
        if cause.kind:
            attempt.routine.hold({"job": attempt.job.name}, None)
            effect = self._server_down(attempt, node) if name == "server" else self._plan(cause, attempt, host)
            self._start(cause.kind, effect, repaired_ns if cause.of_link else evicted_ns)
        world.at(repaired_ns, partial(self._repair, node))
        if self._rng.random() < RELAPSES:
            again = name if self._rng.random() < SAME_AGAIN else self._cause()
            relapse_ns = max(repaired_ns, world.now_ns + self._hours_ns(RELAPSE_HOURS))
            world.at(relapse_ns, partial(self._strike, again, host))

    def _plan(self, cause: Cause, attempt: Attempt, host: int) -> Effect:
        topology = self._world.topology
        device, port = topology.port_name(int(self._rng.choice(topology.ports_of(host))))
        keys: dict[str, Any] = {"kind": cause.kind, "device": device, "port": port, "job": attempt.job.name}
        keys |= {"strength": self._rng.uniform(*cause.strengths), "reported": cause.kind == "slow_link" or None}
        fault = spec.Fault.model_validate(keys)
        return PLANNERS[fault.kind](self._stage, fault)

    def _server_down(self, attempt: Attempt, node: int) -> Effect:
        """Its links go down, and its ranks, NICs and GPUs say nothing more."""
        hosts, job, gpus = self._scheduler.hosts[node], attempt.job, self._stage.gpus
        names = tuple(self._world.topology.names[host] for host in hosts)
        links = outage(
            self._stage, hosts, {"device": self._scheduler.node_names[node], "hosts": names, "job": job.name}
        )

        def set_to(off: bool, change_links: Action) -> None:
            change_links()
            gpus.off[hosts] = off
            job.slowdown[np.isin(job.hosts, hosts)] = np.inf
            job.release()

        return Effect(partial(set_to, True, links.begin), partial(set_to, False, links.end), links.where)

    def _repair(self, node: int) -> None:
        self._scheduler.drained[node] = False
        self._stage.gpus.last_xid[self._scheduler.hosts[node]] = 0
        self._scheduler.schedule()
