"""Faults of traffic, of routing and of buffers."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from fabricscope.model.errors import InputError
from fabricscope.model.units import SECOND
from fabricscope.synth.engine import state
from fabricscope.synth.faults.stage import Effect, Stage
from fabricscope.synth.routes import Flow
from fabricscope.synth.spec import Fault
from fabricscope.synth.workload.traffic import STREAM_WINDOW_BYTES, class_index
from fabricscope.synth.world import ENDLESS

LOOP_LASTS_NS = 2 * SECOND


def _flood(stage: Stage, pairs: list[tuple[int, int]], where: dict[str, Any], traffic_class: int = 0) -> Effect:
    """Endless flows at line rate."""
    world, started = stage.world, []

    def begin() -> None:
        flows = [Flow(a, b, ENDLESS, world.hardware.host_rate[a], traffic_class) for a, b in pairs]
        started.append(world.add_transfer(flows, STREAM_WINDOW_BYTES))
        world.start(started[0], lambda: None)

    return Effect(begin, lambda: world.wind_down(started[0]), where)


def _fan_in(stage: Stage, fault: Fault, traffic_class: int) -> Effect:
    topology, load = stage.world.topology, stage.load(fault)
    port = stage.port(fault, stage.world.hardware.at_host & (load > 0), "a host that receives traffic")
    target = int(topology.port_device[port if stage.world.hardware.at_host[port] else port ^ 1])
    idle = stage.rng.permutation(np.setdiff1d(stage.spare, target))
    if len(idle) < 2 or not topology.is_host[target]:
        raise InputError("it needs a host as its target, and two hosts that run no job to send to it")
    senders = idle[: round(stage.strength(fault, 3, 8))].tolist()
    return _flood(stage, [(sender, target) for sender in senders], stage.at_host_link(target), traffic_class)


def incast(stage: Stage, fault: Fault) -> Effect:
    """Several hosts keep sending to one of a job's, in the job's own class."""
    return _fan_in(stage, fault, 0)


def class_interference(stage: Stage, fault: Fault) -> Effect:
    """A storage rebuild converges on one of a job's hosts, in another class."""
    if not (storage := class_index(stage.world, "storage")):
        raise InputError("it needs a class named storage beside the jobs' class, and this scenario has none")
    return _fan_in(stage, fault, storage)


def overload(stage: Stage, fault: Fault) -> Effect:
    """The hosts of a leaf send more than all of its uplinks can carry, each to a different host elsewhere."""
    world, topology = stage.world, stage.world.topology
    downward = topology.is_host[topology.peer_device]
    down, up = (np.bincount(topology.port_device, world.hardware.rate * side) for side in (downward, ~downward))
    idle = np.bincount(stage.leaf[stage.spare], world.hardware.host_rate[stage.spare], len(up))
    blocking = np.minimum(down, idle.sum() - idle) > 1.2 * up
    suitable = blocking[topology.port_device] & (stage.load(fault) > 0) & ~downward
    leaf = stage.switch(fault, suitable, "a loaded leaf whose hosts can send idle ones more than its uplinks carry")
    if not (blocking[leaf] and up[leaf]):
        raise InputError(f"the uplinks of {topology.names[leaf]} carry all that its hosts can send to idle ones")
    ports = topology.ports_of(leaf)
    senders = np.unique(topology.peer_device[ports[downward[ports]]])
    receivers = stage.rng.permutation(np.setdiff1d(stage.spare, senders))
    pairs = list(zip(stage.rng.permutation(senders).tolist(), receivers.tolist(), strict=False))
    return _flood(stage, pairs, stage.at_device(leaf))


def ecmp_collision(stage: Stage, fault: Fault) -> Effect:
    """Flows that each had an uplink of a leaf to themselves come to hash onto the same one."""
    world, topology = stage.world, stage.world.topology
    leaving: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for transfer in (transfer for job in stage.jobs_of(fault) for transfer in job.transfers):
        for number in world.flows_of(transfer):
            ports = [queue // world.network.classes for _, queue, _, _ in world.routes[number].cells]
            if len(ports) == world.routes[number].hops > 3:
                leaving[transfer, topology.port_device[ports[1]]].append((number, ports[1]))
    suitable = np.zeros(topology.n_ports, np.bool_)
    for flows in leaving.values():
        offered = sum(world.flows[number].limit for number, _ in flows[:3])
        suitable[[port for _, port in flows if offered > 1.3 * world.hardware.rate[port]]] = True
    port = stage.port(fault, suitable, "a leaf that hashes several large flows over its uplinks")
    leaf = int(topology.port_device[port])
    groups = [flows for (_, device), flows in leaving.items() if device == leaf and len(flows) > 1]
    groups = [flows for flows in groups if any(own == port for _, own in flows)] or groups
    flows = sorted(stage.pick(groups, "several flows that leave that switch"), key=lambda flow: flow[1] != port)
    moved = [(world.serials[number], leaf) for number, _ in flows[:3]]

    def set_to(colliding: bool) -> None:
        for key in moved:
            world.router.forced.pop(key, None)
        world.router.forced |= dict.fromkeys(moved if colliding else (), port)
        world.reroute()

    return Effect(partial(set_to, True), partial(set_to, False), stage.at_port(port))


def plane_imbalance(stage: Stage, fault: Fault) -> Effect:
    """Every host's bond comes to favour one plane."""
    world, (plane, switches) = stage.world, stage.plane(fault)
    if world.spec.routing.bond == "adaptive":
        raise InputError("it needs a bond that hashes or sprays, since an adaptive one evens out by itself")

    def set_to(weight: float) -> None:
        world.router.bond_weight[switches] = weight
        world.reroute()

    return Effect(partial(set_to, stage.strength(fault, 3, 9)), partial(set_to, 1), {"plane": plane})


def lossless_drop(stage: Stage, fault: Fault) -> Effect:
    """A port is given too little headroom for its cable. It drops when it next pauses its neighbour."""
    world, network = stage.world, stage.world.network
    peer = np.arange(world.topology.n_ports) ^ 1
    paused = network.counters[:: network.classes, state.PAUSE_FRAMES][peer] * ~world.hardware.at_host
    port = stage.port(fault, (paused > 0) & (paused >= paused.max() / 2), "a switch port that sends pauses")
    queues, share = world.queues_of(port ^ 1), stage.strength(fault, 0.1, 0)
    enough = network.queues["headroom"][queues]

    def set_to(factor: float) -> None:
        network.queues["headroom"][queues] = enough * factor
        world.clock.forget()

    return Effect(partial(set_to, share), partial(set_to, 1), stage.at_port(port))


def _cycle(stage: Stage, leaf: int) -> list[int]:
    """The ports of a cycle of four switches that starts at `leaf`, if there is one."""
    topology = stage.world.topology
    usable = stage.world.up & ~topology.is_host[topology.peer_device]

    def extend(ports: list[int], device: int) -> list[int]:
        for port in stage.rng.permutation(topology.ports_of(device)).tolist():
            peer = int(topology.peer_device[port])
            if usable[port] and len(ports) == 3 and peer == leaf:
                return [*ports, port]
            fresh = usable[port] and len(ports) < 3 and peer not in topology.port_device[ports]
            if fresh and (found := extend([*ports, port], peer)):
                return found
        return []

    return extend([], leaf)


def pause_deadlock(stage: Stage, fault: Fault) -> Effect:
    """For a moment one host's route loops through four switches. Their queues fill, pause each other, and stay so.

    Mending the route does not free them. The fault ends when an operator empties the queues.
    """
    world, topology = stage.world, stage.world.topology
    if world.spec.transport.flow_control == "none":
        raise InputError("it needs a lossless class, and this scenario has none")
    fed = topology.is_host[topology.peer_device] & (stage.load(fault) > 0)
    facing = stage.port(fault, fed, "a host that receives traffic")
    host, cycle = int(topology.peer_device[facing]), _cycle(stage, int(topology.port_device[facing]))
    stage.pick(cycle, "a cycle of four switches")

    def mend_route() -> None:
        if world.router.loops.pop(host, None):
            world.reroute()

    def begin() -> None:
        world.router.loops[host] = {int(topology.port_device[port]): port for port in cycle}
        world.reroute()
        world.after(LOOP_LASTS_NS * world.spec.time_scale, mend_route)

    def end() -> None:
        mend_route()
        world.flush(world.queues_of(np.array(cycle)))

    return Effect(begin, end, {**stage.at_port(cycle[0]), "cycle": tuple(map(topology.port_name, cycle))})
