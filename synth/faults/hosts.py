"""Faults of NICs, of GPUs and of the collector."""

from functools import partial

import numpy as np

from fabricscope.model.errors import InputError
from fabricscope.model.topology import Floats, Ints
from fabricscope.synth.faults.stage import Effect, Stage
from fabricscope.synth.spec import Fault
from fabricscope.synth.workload.training import Training


def _receiving_nic(stage: Stage, fault: Fault) -> tuple[int, Floats]:
    """A host's port. Where it can, one fed from another leaf, so that pauses have a way to spread."""
    world, load = stage.world, stage.load(fault)
    receiving = world.hardware.at_host & (load[np.arange(len(load)) ^ 1] > 0)
    remote = [flow.dst for flow in world.flows if stage.leaf[flow.src] != stage.leaf[flow.dst]]
    far = receiving & np.isin(world.topology.port_device, remote) & stage.free()
    port = stage.port(fault, far if far.any() and fault.device is None else receiving, "a host that receives traffic")
    if not world.hardware.at_host[port]:
        raise InputError(f"{fault.device} is a switch; name the host whose NIC is at fault")
    return port, load


def _set_nic(stage: Stage, queues: Ints, field: str, value: float) -> None:
    stage.world.network.queues[field][queues] = value
    stage.world.clock.forget()


def pause_storm(stage: Stage, fault: Fault) -> Effect:
    """A NIC stops taking anything in, and says so without end."""
    port, _ = _receiving_nic(stage, fault)
    if not stage.world.hardware.lossless[0]:
        raise InputError("it needs a lossless class, and this scenario has none")
    storm = partial(_set_nic, stage, stage.world.queues_of(port ^ 1)[:1], "storming")
    return Effect(partial(storm, True), partial(storm, False), stage.at_port(port))


def slow_receiver(stage: Stage, fault: Fault) -> Effect:
    """A NIC drains its buffer more slowly than its link fills it."""
    port, load = _receiving_nic(stage, fault)
    if not stage.world.hardware.lossless[0]:
        raise InputError("it needs a lossless class, and this scenario has none")
    line = stage.world.hardware.rate[port]
    slow = fault.gbps / 8 if fault.gbps else min(line, load[port ^ 1] or line) * stage.strength(fault, 0.5, 0.15)
    drain = partial(_set_nic, stage, stage.world.queues_of(port ^ 1), "nic_drain")
    return Effect(partial(drain, slow), partial(drain, line), stage.at_port(port))


def _rank(stage: Stage, fault: Fault) -> tuple[Training, int]:
    named = None if fault.device is None else stage.world.topology.device_id(fault.device)
    options = [
        (job, rank)
        for job in stage.jobs_of(fault)
        for rank, host in enumerate(job.hosts.tolist())
        if fault.rank in (None, rank) and named in (None, host) and host not in stage.taken
    ]
    job, rank = stage.pick(options, "a running job with that rank")
    return job, rank


def _slow_rank(stage: Stage, fault: Fault, factor: float) -> Effect:
    job, rank = _rank(stage, fault)

    def set_to(value: float) -> None:
        job.slowdown[rank] = value
        job.release()

    where = {"job": job.name, "ranks": (rank,), **stage.at_device(job.hosts[rank])}
    return Effect(partial(set_to, factor), partial(set_to, 1.0), where)


def straggler(stage: Stage, fault: Fault) -> Effect:
    return _slow_rank(stage, fault, stage.strength(fault, 1.3, 2.5))


def hang(stage: Stage, fault: Fault) -> Effect:
    """A rank never finishes its compute, so its peers wait in the collective."""
    return _slow_rank(stage, fault, np.inf)


def gpu_fault(stage: Stage, fault: Fault) -> Effect:
    """The milder half overheat. The others fail, and at the end the job's other GPUs log their clean-up."""
    strength, gpus = stage.strength(fault, 0, 1), stage.gpus
    factor = 1.4 + 2 * strength if strength < 0.5 else np.inf
    rank, code = _slow_rank(stage, fault, factor), stage.pick([48, 79, 95, 119], "")
    host = stage.world.topology.device_id(rank.where["device"])
    (job,) = [job for job in stage.jobs if job.name == rank.where["job"]]

    def begin() -> None:
        rank.begin()
        if np.isfinite(factor):
            gpus.throttled_by[host] = factor
        else:
            gpus.uncorrected[host] += code in (48, 95)
            gpus.log_xid(host, code)

    def end() -> None:
        rank.end()
        gpus.throttled_by[host] = 1
        for other in () if np.isfinite(factor) else job.hosts[job.hosts != host].tolist():
            gpus.log_xid(other, 45)

    return Effect(begin, end, stage.at_device(host) | {"job": job.name})


def tail_latency(stage: Stage, fault: Fault) -> Effect:
    """Now and then a collective is held up inside a host, where no switch counter shows it."""
    job = stage.pick(stage.jobs_of(fault), "a running job")
    hiccup = partial(setattr, job, "hiccup")
    return Effect(partial(hiccup, (0.25, stage.strength(fault, 7, 12))), partial(hiccup, (0, 0)), {"job": job.name})


def _collector_fault(stage: Stage, fault: Fault, counts: Ints) -> Effect:
    device = stage.switch(fault, stage.world.up, "a switch")
    change = partial(np.add.at, counts, device)
    return Effect(partial(change, 1), partial(change, -1), stage.at_device(device))


def telemetry_gap(stage: Stage, fault: Fault) -> Effect:
    """A switch goes on forwarding but reports nothing."""
    return _collector_fault(stage, fault, stage.collector.silent)


def late_batch(stage: Stage, fault: Fault) -> Effect:
    return _collector_fault(stage, fault, stage.collector.stalled)


def counter_reset(stage: Stage, fault: Fault) -> Effect:
    device = stage.switch(fault, stage.load(fault) > 0, "a switch that carries traffic")
    return Effect(partial(stage.collector.reset, np.array([device])), lambda: None, stage.at_device(device))
