"""Faults of links, switches and planes."""

from functools import partial
from typing import Any

import numpy as np

from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import SECOND
from fabricscope.synth.faults.stage import Effect, Stage
from fabricscope.synth.spec import Fault
from fabricscope.synth.wear.errors import CODEWORD_BITS
from fabricscope.synth.world import World

_RISING_STEPS = 8


def _survivable(stage: Stage, fault: Fault) -> Mask:
    """Loaded ports whose link has an alternative, unless the fault asks for a host's link."""
    world, at_host = stage.world, stage.world.hardware.at_host
    loaded = stage.load(fault) > 0
    between_switches = ~at_host & ~at_host[np.arange(len(at_host)) ^ 1]
    if fault.tier or fault.device or not (loaded & between_switches & world.up).any():
        return loaded
    return loaded & between_switches


def _avoidable(world: World) -> Mask:
    """Ports that adaptive routing steers around once they queue."""
    ports = [
        queue // world.network.classes
        for route in world.routes
        for node, queue, _, _ in route.cells
        if route.adaptive[node]
    ]
    return np.isin(np.arange(world.topology.n_ports), ports)


def slow_link(stage: Stage, fault: Fault) -> Effect:
    """A link runs slower than its load, in both directions. Where traffic can avoid it, only its speed shows that."""
    world, load, avoidable = stage.world, stage.load(fault), _avoidable(stage.world)
    heavy = (load > 0) & (load >= 0.25 * world.hardware.rate) & ~world.hardware.at_host
    heavy &= ~(avoidable & (fault.reported is False))
    port = stage.port(fault, heavy if fault.device is None else load > 0, "a link at a quarter of its speed or more")
    ends, line = [port, port ^ 1], world.hardware.rate[port]
    slow = fault.gbps / 8 if fault.gbps else min(line, load[port] or line) * stage.strength(fault, 0.5, 0.2)
    reported = (stage.rng.random() < 0.5 or avoidable[port]) if fault.reported is None else fault.reported

    def set_to(rate: float) -> None:
        world.true_rate[ends] = rate
        world.reported_gbps[ends] = 8 * (rate if reported else line)
        world.apply()

    return Effect(partial(set_to, slow), partial(set_to, line), stage.at_port(port))


def link_down(stage: Stage, fault: Fault) -> Effect:
    port = stage.port(fault, _survivable(stage, fault), "a link that carries traffic")
    change = partial(stage.world.break_links, np.array([port]))
    return Effect(partial(change, True), partial(change, False), stage.at_port(port))


def link_flap(stage: Stage, fault: Fault) -> Effect:
    world, period = stage.world, stage.strength(fault, 2.5, 1.0) * SECOND * stage.world.spec.time_scale
    link = link_down(stage, fault)
    flapping = True

    def flap() -> None:
        if flapping:
            link.begin()
            world.after(period * stage.rng.uniform(0.1, 0.3), link.end)
            world.after(period * stage.rng.uniform(0.8, 1.2), flap)

    def settle() -> None:
        nonlocal flapping
        flapping = False

    return Effect(flap, settle, link.where)


def corruption(stage: Stage, fault: Fault) -> Effect:
    """One direction of a link garbles packets. The culprit is the port that receives them."""
    world, load = stage.world, stage.load(fault)
    port = stage.port(fault, load[np.arange(len(load)) ^ 1] > 0, "a link that carries traffic")

    def set_to(share: float) -> None:
        world.network.ports["corruption"][port ^ 1] = share
        world.clock.forget()

    return Effect(partial(set_to, 10 ** stage.strength(fault, -5, -3)), partial(set_to, 0), stage.at_port(port))


def degrading_link(stage: Stage, fault: Fault) -> Effect:
    """The bit errors that one port receives rise for some seconds, and stay. FEC copes, so no frame is lost."""
    world, load = stage.world, stage.load(fault)
    port = stage.port(fault, load[np.arange(len(load)) ^ 1] > 0, "a link that carries traffic")
    rates = np.logspace(-8, stage.strength(fault, -5, -4), _RISING_STEPS).tolist()

    def worsen() -> None:
        if rates:
            world.correcting[port] = -np.expm1(-CODEWORD_BITS * rates.pop(0))
            world.after(SECOND * world.spec.time_scale, worsen)

    def repair() -> None:
        rates.clear()
        world.correcting[port] = 0

    return Effect(worsen, repair, stage.at_port(port))


def outage(stage: Stage, devices: Ints, where: dict[str, Any]) -> Effect:
    ports = np.flatnonzero(np.isin(stage.world.topology.port_device, devices))

    def set_to(down: bool) -> None:
        stage.world.break_links(ports, down)
        stage.collector.silent[devices] += 1 if down else -1
        if not down:
            stage.collector.reset(devices)

    return Effect(partial(set_to, True), partial(set_to, False), where)


def _redundant_switch(stage: Stage, fault: Fault) -> int:
    """Where there is a choice, a switch that no host hangs on."""
    topology, loaded = stage.world.topology, (stage.load(fault) > 0) & ~stage.world.hardware.at_host
    upper = loaded & ~np.isin(topology.port_device, topology.peer_device[stage.world.hardware.at_host])
    return stage.switch(fault, upper if upper.any() and not fault.tier else loaded, "a switch that carries traffic")


def switch_down(stage: Stage, fault: Fault) -> Effect:
    device = _redundant_switch(stage, fault)
    return outage(stage, np.array([device]), stage.at_device(device))


def plane_down(stage: Stage, fault: Fault) -> Effect:
    plane, switches = stage.plane(fault)
    return outage(stage, np.flatnonzero(switches), {"plane": plane})


def drain(stage: Stage, fault: Fault) -> Effect:
    """Routing is moved off a switch before work on it. Its links stay up and nothing is lost."""
    world, device = stage.world, _redundant_switch(stage, fault)
    ports = world.topology.ports_of(device)

    def change(by: int) -> None:
        world.drained[np.r_[ports, ports ^ 1]] += by
        world.converge()

    return Effect(partial(change, 1), partial(change, -1), stage.at_device(device))
