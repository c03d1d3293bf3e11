"""Turns a topology and switch settings into the engine's ports, queues and buffers, and into `switch_settings`."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fabricscope.model.errors import InputError
from fabricscope.model.tables import SWITCH_SETTINGS
from fabricscope.model.topology import Floats, Ints, Mask, Topology
from fabricscope.model.units import US, format_bytes
from fabricscope.synth.engine import state
from fabricscope.synth.engine.network import Network, sum_by
from fabricscope.synth.presets import FABRIC_CABLE_M, FIBRE_M_PER_NS
from fabricscope.synth.spec import Spec

# Defaults that scale with speed, in nanoseconds of line rate. The buffer is a Tomahawk 5's share.
KMIN_NS, KMAX_NS, BUFFER_NS, NIC_BUFFER_NS = 4 * US, 16 * US, 26 * US, 10 * US
SMALLEST_BUFFER = 32 * 2**20
RESUME_BYTES = 3072
ADAPTIVE_DEPTH_BYTES = 50_000  # at this depth, adaptive routing gives a port a sixteenth of an empty one's share
QUANTUM_BYTES, MOST_QUANTA = 64, 65535
# How long a peer may take to obey a pause: up to this many Gb/s, this many quanta.
RESPONSE_GBPS, RESPONSE_QUANTA = (25, 40, 50, 100, 200), (80, 118, 147, 394, 453, 905)
HEADROOM_MARGIN = 1.25

_FLOW_CONTROL = {"none": state.LOSSY, "pfc": state.PFC, "credits": state.CREDITS}
_CONTROL = {"none": state.UNCONTROLLED, "dcqcn": state.DCQCN, "queue_depth": state.QUEUE_DEPTH}


class Hardware:
    """Arrays are by port unless they say otherwise. Rates are bytes a nanosecond."""

    def __init__(self, topology: Topology, spec: Spec) -> None:
        self.topology, self.spec = topology, spec
        gbps, switch = topology.speed_gbps, spec.switch
        if not (gbps > 0).all():
            device, port = topology.port_name(int(np.argmin(gbps > 0)))
            raise InputError(f"topology: the link at {device}:{port} has no speed_gbps, which the simulator needs")
        self.rate: Floats = gbps / 8
        self.packet = spec.transport.mtu_bytes + spec.transport.header_bytes
        delay = pl.coalesce("delay_ns", pl.col("length_m") / FIBRE_M_PER_NS, FABRIC_CABLE_M / FIBRE_M_PER_NS)
        self.delay_ns: Floats = np.repeat(topology.links.select(delay).to_series().to_numpy(), 2).astype(np.float64)
        self.at_host: Mask = topology.is_host[topology.port_device]
        self.host_rate: Floats = sum_by(topology.port_device, self.rate, topology.n_devices)
        self.hosts: Ints = np.flatnonzero(topology.is_host & (self.host_rate > 0))
        if len(self.hosts) < 2:
            raise InputError("topology: fewer than two hosts were found; give their role in a devices table")
        length = np.maximum(np.round(self.delay_ns * FIBRE_M_PER_NS), FABRIC_CABLE_M)
        self.cable_m = _given(switch.cable_m, length)
        self.headroom = _given(
            switch.headroom_bytes, np.ceil(HEADROOM_MARGIN * self._in_flight(self.cable_m / FIBRE_M_PER_NS))
        )
        self.kmin, self.kmax = self._thresholds()
        if (self.kmin > self.kmax).any():
            raise InputError("switch.kmin_bytes: must not be above kmax_bytes")
        self.lossless = [kind.lossless and spec.transport.flow_control != "none" for kind in spec.classes.values()]
        self.pool_names = [kind.pool or name for name, kind in spec.classes.items()]
        self.pools = list(dict.fromkeys(self.pool_names))

    def _thresholds(self) -> tuple[Floats, Floats]:
        """Given ones are for the hosts' usual link. A slower port marks at the same delay, and so at less depth."""
        switch, slower = self.spec.switch, np.minimum(1, self.rate / np.median(self.rate[self.at_host]))
        kmin = self.rate * KMIN_NS if switch.kmin_bytes is None else switch.kmin_bytes * slower
        kmax = np.maximum(self.rate * KMAX_NS, 2 * kmin) if switch.kmax_bytes is None else switch.kmax_bytes * slower
        return (np.minimum(kmin, kmax / 4) if switch.kmin_bytes is None else kmin), kmax

    def _in_flight(self, delay_ns: Floats) -> Floats:
        """Bytes that can still arrive after a pause is sent: SONiC's formula, without its chip-specific terms."""
        response = np.take(RESPONSE_QUANTA, np.searchsorted(RESPONSE_GBPS, self.rate * 8)) * QUANTUM_BYTES
        return 2 * self.packet + 2 * delay_ns * self.rate + response

    @cached_property
    def shared_bytes(self) -> Floats:
        """Of each device: the size of each of its pools, once headroom is set aside."""
        topology, given = self.topology, self.spec.switch.buffer_bytes
        if given is None:
            return np.maximum(np.round(self.host_rate * BUFFER_NS), SMALLEST_BUFFER * len(self.pools)) // len(
                self.pools
            )
        pausing = sum(self.lossless) * (self.spec.transport.flow_control == "pfc")
        headroom = self.headroom * ~self.at_host * pausing
        if headroom.max() > given / 2:
            device, port = topology.port_name(int(headroom.argmax()))
            raise InputError(
                f"switch.buffer_bytes: {device}:{port} needs {format_bytes(headroom.max())} for headroom alone; "
                "give the switch twice that, or set switch.headroom_bytes"
            )
        # Ports seldom all pause at once, so chips with small buffers share their headroom.
        reserved = np.minimum(sum_by(topology.port_device, headroom, topology.n_devices), given / 2)
        return (given - reserved) // len(self.pools)

    def network(self, seed: int) -> Network:
        ports = np.zeros(self.topology.n_ports, state.PORT)
        ports["rate"] = self.rate
        pools = np.zeros(self.topology.n_devices * len(self.pools), state.POOL)
        pools["size"] = np.repeat(self.shared_bytes, len(self.pools))
        return Network(self._model(seed), ports, self._queues().ravel(), pools)

    def _model(self, seed: int) -> state.Records:
        transport, dcqcn = self.spec.transport, self.spec.transport.dcqcn
        hundreds = np.median(self.host_rate[self.hosts]) * 8 / 100
        values = {
            "tick": self.spec.engine.tick,
            "packet": self.packet,
            "ack_share": min(0.5, transport.ack_bytes / self.packet),
            "resume": RESUME_BYTES,
            "retransmit_after": transport.retransmit_after,
            "depth_scale": ADAPTIVE_DEPTH_BYTES,
            "gain": dcqcn.g,
            "alpha_every": dcqcn.alpha_timer_us * US,
            "cut_every": dcqcn.rate_decrease_interval_us * US,
            "raise_every": dcqcn.rate_increase_timer_us * US,
            "additive": _given(dcqcn.rate_ai_mbps, 20 * hundreds) / 8000,
            "hyper": _given(dcqcn.rate_hai_mbps, 200 * hundreds) / 8000,
            "min_rate": dcqcn.min_rate_mbps / 8000,
            "fast_steps": dcqcn.fast_recovery_steps,
            "random": seed,
            "classes": len(self.spec.classes),
            "control": _CONTROL[transport.congestion_control],
        }
        model = np.zeros(1, state.MODEL)
        for name, value in values.items():
            model[name] = value
        return model

    def _queues(self) -> state.Records:
        topology, spec, tick = self.topology, self.spec, self.spec.engine.tick
        queues = np.zeros((topology.n_ports, len(spec.classes)), state.QUEUE)
        peer, in_flight = np.arange(topology.n_ports) ^ 1, self._in_flight(self.delay_ns)
        slots, every = state.register(in_flight / self.rate, tick)
        # A pause takes a whole number of ticks to act, so headroom is scaled to the share of that wait which it covers.
        waited = (slots * every + every - 1) * tick * self.rate
        marks = spec.switch.ecn and spec.transport.flow_control != "credits"
        by_port = {
            "at_host": self.at_host,
            "to_host": self.at_host[peer],
            "kmin": self.kmin if marks else np.full(len(peer), np.inf),
            "kmax": self.kmax,
            "headroom": self.headroom[peer] / in_flight * waited * (1 + 1e-9),
            "credit": 2 * np.maximum(self.headroom[peer], 2 * tick * self.rate),
            "nic_buffer": self.rate * max(NIC_BUFFER_NS, 2 * tick),
            "nic_drain": self.rate,
            "refresh": 2 * self.rate / (QUANTUM_BYTES * MOST_QUANTA),  # renewed when half of the longest pause is left
            "signal_slots": slots,
            "signal_every": every,
        }
        for name, values in by_port.items():
            queues[name] = values[:, None]
        pool = np.array([self.pools.index(name) for name in self.pool_names])
        queues["pool"] = topology.port_device[:, None] * len(self.pools) + pool
        queues["ingress_pool"] = queues["pool"][peer]
        queues["alpha"], queues["pmax"] = spec.switch.alpha, spec.switch.pmax
        queues["weight"] = [kind.weight for kind in spec.classes.values()]
        queues["flow_control"] = np.where(self.lossless, _FLOW_CONTROL[spec.transport.flow_control], state.LOSSY)
        return queues

    def settings_table(self) -> pl.DataFrame:
        """A row for each switch and class, and one for each port whose speed or cable differs from the first's."""
        spec, sized = self.spec, ["kmin_bytes", "kmax_bytes", "headroom_bytes", "cable_m"]
        ports = self.topology.ports.with_columns(
            *map(pl.Series, sized, (self.kmin, self.kmax, self.headroom, self.cable_m)),
            buffer_bytes=self.shared_bytes[self.topology.port_device],
        ).filter(~self.at_host)
        differs = pl.any_horizontal(pl.col(name) != pl.col(name).first().over("device") for name in sized)
        whole = ports.unique("device", keep="first", maintain_order=True).with_columns(port=None)
        rows = pl.concat([whole, ports.filter(differs)], how="vertical_relaxed")
        frames = []
        for (name, kind), lossless, pool in zip(spec.classes.items(), self.lossless, self.pool_names, strict=True):
            common = {
                "queue": kind.queue,
                "traffic": name,
                "pool": pool,
                "alpha": spec.switch.alpha,
                "pmax": spec.switch.pmax,
                "mtu_bytes": self.packet,
                "watchdog": spec.switch.watchdog,
                "ecn": spec.switch.ecn and spec.transport.flow_control != "credits",
                "pfc": lossless and spec.transport.flow_control == "pfc",
            }
            frames.append(SWITCH_SETTINGS.complete(rows.with_columns(**{k: pl.lit(v) for k, v in common.items()})))
        return pl.concat(frames)


def _given(value: float | None, default: Any) -> Floats:
    return np.asarray(default, np.float64) if value is None else np.full(np.shape(default), float(value))
