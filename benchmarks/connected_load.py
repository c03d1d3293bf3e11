"""The load of one connected fabric of any size. Its counters are generated from steady rates, not simulated.

The design is `flat-planar`: eight planes of leaves and spines, and 32 ports a GPU. Each job fills four racks, and its
ring goes from one rack to the next at every rank, so all its traffic crosses the spines. One link in 20,000 is down
from the start. Then a leaf fails, and later one port of a NIC storms and hangs another job.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from benchmarks.tiles import EPOCH_NS
from fabricscope.ingest.event_time.times import event_time
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, COMPUTE, DEVICES, LINKS, PLACEMENT, PORTS, QUEUES
from fabricscope.model.topology import Floats, Ints, Mask, Topology
from fabricscope.model.units import MS, SECOND, format_duration
from fabricscope.synth.faults.stage import TrueFault
from fabricscope.synth.presets import wire_preset

LABEL = "generated counters"
PLANES, LINK_GBPS = 8, 100
LOAD = 0.78
"""The share of its line rate at which a host sends while its job communicates."""
N1_AFTER_FAILURE = LOAD * PLANES / (PLANES - 2)
"""The failed leaf's hosts have lost one plane, and the worst that can follow is to lose another."""

_RACKS_A_JOB, _LINKS_A_WORN_ONE, _FULLY_REPORTING = 4, 20_000, 8
_STEP_NS, _TRANSFER_NS = 4 * SECOND, 1200 * MS
_POLLS_BEFORE_FAILURE, _POLLS_OF_STORM = 3.5, 3.5
_PACKET_BYTES, _NS_A_PAUSE_FRAME = 4096, 300_000
# Arrays by port have the axes plane, tier, rack, slot and end. A slot is a host of the rack, or a spine of the plane.
_TO_HOSTS, _TO_SPINES = _LOWER, _UPPER = range(2)
# The first job loses a leaf and the second hangs. Only the others have worn links.
_FAILED_PLANE, _FAILED_RACK, _STORM_PLANE, _STORM_RACK = 2, 1, 5, _RACKS_A_JOB + 1


class ConnectedLoad:
    def __init__(self, gpus: int, polls: int, interval_ns: int = 10 * SECOND, epoch_ns: int = EPOCH_NS) -> None:
        """The GPUs are rounded up to whole jobs, and at least three."""
        if polls <= _POLLS_BEFORE_FAILURE + _POLLS_OF_STORM:
            raise ValueError(f"the faults need more than {_POLLS_BEFORE_FAILURE + _POLLS_OF_STORM:g} polls")
        self._slots = slots = int(np.clip(2 ** int(np.log2(gpus / 2) / 2), 16, 256))
        self._jobs = max(3, -(-gpus // (_RACKS_A_JOB * slots)))
        racks, rng = self._jobs * _RACKS_A_JOB, np.random.default_rng(0)
        self.gpus, self.polls, self.interval_ns, self.epoch_ns = racks * slots, polls, interval_ns, epoch_ns
        self.failure_ns = int(_POLLS_BEFORE_FAILURE * interval_ns)
        self.storm_ns = int((polls - _POLLS_OF_STORM) * interval_ns)
        """Both count from the epoch."""
        self._wiring = wire_preset("flat-planar", hosts=self.gpus, hosts_per_leaf=slots, spines=slots)
        self.topology = topology = Topology.build(self._wiring[LINKS.name], self._wiring[DEVICES.name])
        self._ids = ids = np.arange(topology.n_ports).reshape(PLANES, 2, racks, slots, 2)
        self._next_rack = np.roll(np.arange(racks).reshape(-1, _RACKS_A_JOB), -1, axis=1).ravel()

        uplinks = ids[:, _TO_SPINES, 2 * _RACKS_A_JOB :, :, _LOWER].ravel()
        self._worn = rng.choice(uplinks, max(2, topology.n_ports // 2 // _LINKS_A_WORN_ONE), replace=False)
        self._failed = ids[_FAILED_PLANE, :, _FAILED_RACK].ravel()
        self._dead_leaf = topology.port_device[ids[_FAILED_PLANE, _TO_SPINES, _FAILED_RACK, 0, _LOWER]]
        self._storming = ids[_STORM_PLANE, _TO_HOSTS, _STORM_RACK, 0, _LOWER]
        feeding = ids[_STORM_PLANE, :, _STORM_RACK - 1, :, _LOWER].ravel()
        self.held = np.concatenate(
            [[self._storming ^ 1], ids[_STORM_PLANE, _TO_SPINES, _STORM_RACK, :, _UPPER], feeding]
        )
        """The storm's tree: the port that faces it, a port of every spine, and the rack that sends to it."""

        worn, broken = self._mask(self._worn, self._worn ^ 1), self._mask(self._worn, self._worn ^ 1, self._failed)
        hung = np.arange(racks) // _RACKS_A_JOB == _STORM_RACK // _RACKS_A_JOB
        after = self._gbps(broken)
        self._phase_ns = rng.integers(2 * MS, interval_ns, topology.n_devices)[topology.port_device]
        order = self._order = np.lexsort((topology.port_device, self._phase_ns))
        # From here on, arrays are in the order of polling.
        self._phase_ns, self._keys = self._phase_ns[order], topology.named_ports()[order]
        self._rates = [one.ravel()[order] for one in (self._gbps(worn), after, after * ~hung[:, None, None])]
        self._worn_down, self._broken = worn[order], broken[order]
        self._in_ports = self._broken | (topology.port_device[order] % _FULLY_REPORTING == 0)
        self._origin = rng.integers(2**40, 2**50, len(order))
        self._job_phase_ns = rng.integers(_STEP_NS, size=self._jobs)

    def __str__(self) -> str:
        return (
            f"{LABEL}: {self.gpus:,} GPUs and {self.topology.n_ports:,} ports on one fabric, {self._jobs} jobs, "
            f"{len(self._worn)} links down, {self.polls} polls {format_duration(self.interval_ns)} apart"
        )

    @cached_property
    def static(self) -> Batch:
        return self._wiring | {PLACEMENT.name: PLACEMENT.complete(self._ranks)}

    @property
    def truth(self) -> list[TrueFault]:
        """The storm, the failed leaf, and then the worn links."""
        name, epoch_ns = self.topology.port_name, self.epoch_ns
        return [
            TrueFault(
                "pause_storm", *name(self._storming), *name(self._storming ^ 1), start_ns=epoch_ns + self.storm_ns
            ),
            TrueFault("switch_down", self.topology.names[self._dead_leaf], start_ns=epoch_ns + self.failure_ns),
            *(TrueFault("link_down", *name(port), *name(port ^ 1), start_ns=epoch_ns) for port in self._worn),
        ]

    def poll(self, number: int) -> Batch:
        """The rows of one interval, each table in event time."""
        rng, at_ns = np.random.default_rng([0, number]), number * self.interval_ns + self._phase_ns
        device, peer = self.topology.port_device[self._order], np.empty_like(self._order)
        peer[self._order] = np.arange(len(peer))
        peer = peer[self._order ^ 1]
        sent, stormed_ns = self._bytes(slice(None), at_ns), (at_ns - self.storm_ns).clip(0)
        held = self._mask(self.held)[self._order]
        held_ns, holding_ns = stormed_ns * held, stormed_ns * held[peer]
        depth = pl.Series(np.where(held_ns > 0, 2_000_000, rng.integers(20_000, size=len(at_ns))))
        depth = depth.set(pl.Series(self.topology.is_host[device]), None)
        # A device's clock is read up to 2 ms before its counters.
        rows = self._keys.with_columns(
            ts_ns=self.epoch_ns + at_ns - rng.integers(2 * MS, size=device.max() + 1)[device]
        )
        rows = rows.with_columns(tx_bytes=sent + self._origin)
        queues = rows.with_columns(
            queue=3,
            tx_packets=pl.col("tx_bytes") // _PACKET_BYTES,
            ecn_marked_packets=0,
            dropped_packets=0,
            pfc_rx_pause_ns=held_ns,
            pfc_tx_pause_ns=holding_ns,
            pfc_rx_frames=held_ns // _NS_A_PAUSE_FRAME,
            pfc_tx_frames=holding_ns // _NS_A_PAUSE_FRAME,
            depth_bytes=depth,
            peak_bytes=depth + 30_000,
        )
        told, failed = np.flatnonzero(self._in_ports), at_ns >= self.failure_ns
        down = np.where(failed, self._broken, self._worn_down)[told]
        ports = rows[told].with_columns(
            up=~down,
            speed_gbps=LINK_GBPS,
            rx_bytes=self._bytes(peer[told], at_ns[told]) + self._origin[told],
            rx_errors=0,
            link_transitions=(down & ~self._worn_down[told]).astype(np.int64),
        )
        alive = ~(failed & (device == self._dead_leaf))
        return {
            QUEUES.name: QUEUES.complete(queues.filter(alive)).sort("ts_ns", maintain_order=True),
            PORTS.name: PORTS.complete(ports.filter(alive[told])).sort("ts_ns", maintain_order=True),
            COLLECTIVES.name: self._timings(number),
        }

    def __iter__(self) -> Iterator[Batch]:
        return map(self.poll, range(self.polls))

    def _mask(self, *ports: Ints) -> Mask:
        return np.isin(np.arange(self.topology.n_ports), np.concatenate(ports), kind="table")

    def _gbps(self, down: Mask) -> Floats:
        """The mean that each port sends. Traffic splits equally over the planes that reach, then over their spines."""
        up, following = ~down.reshape(self._ids.shape)[:, _TO_SPINES, :, :, _LOWER], self._next_rack
        spines = up & up[:, following]
        count = spines.sum(axis=2, keepdims=True)
        of_host = LOAD * PLANES * LINK_GBPS * _TRANSFER_NS / _STEP_NS * (count > 0) / (count > 0).sum(axis=0)
        gbps = np.empty(self._ids.shape)
        gbps[:, _TO_HOSTS, :, :, _LOWER] = of_host
        gbps[:, _TO_SPINES, :, :, _LOWER] = spines * of_host * self._slots / np.maximum(count, 1)
        gbps[..., _UPPER] = gbps[..., _LOWER][:, :, np.argsort(following)]
        return gbps

    def _bytes(self, ports: Ints | slice, at_ns: Ints) -> Ints:
        starts, ends = (0, self.failure_ns, self.storm_ns), (self.failure_ns, self.storm_ns, None)
        bits = sum(rate[ports] * (at_ns.clip(a, b) - a) for rate, a, b in zip(self._rates, starts, ends, strict=True))
        return (bits / 8).astype(np.int64)

    @cached_property
    def _ranks(self) -> pl.DataFrame:
        size = _RACKS_A_JOB * self._slots
        number, rank = pl.int_range(self.gpus) // size, pl.int_range(self.gpus) % size
        host = number * size + rank % _RACKS_A_JOB * self._slots + rank // _RACKS_A_JOB
        return pl.select(number=number, job=pl.format("job{}", number), rank=rank, host=pl.format("host{}", host))

    def _timings(self, number: int) -> pl.DataFrame:
        """A step is compute and an all-reduce. The hung job enters one more, and never leaves it."""
        first_ns, end_ns = number * self.interval_ns, (number + 1) * self.interval_ns
        phase_ns, steps = pl.Series(self._job_phase_ns[self._ranks["number"].to_numpy()]), []
        hangs, storm_ns = pl.col("number") == _STORM_RACK // _RACKS_A_JOB, self.storm_ns
        for step in range(max(0, first_ns // _STEP_NS - 2), end_ns // _STEP_NS + 1):
            late_ns = pl.Series(np.random.default_rng([1, step]).integers(20 * MS, size=self.gpus))
            began, computed = phase_ns + step * _STEP_NS, _STEP_NS - _TRANSFER_NS - late_ns
            rows = self._ranks.with_columns(step=step, seq=step, start_ns=began, duration_ns=computed)
            rows = rows.remove(hangs & (pl.col("start_ns") > storm_ns))
            stuck = hangs & (pl.col("start_ns") + _STEP_NS > storm_ns)
            reduces = rows.with_columns(
                op=pl.lit("all_reduce"),
                communicator=pl.lit("world"),
                n_ranks=_RACKS_A_JOB * self._slots,
                bytes=2**36,
                start_ns=pl.col("start_ns") + pl.col("duration_ns"),
                duration_ns=pl.when(~stuck).then(_STEP_NS - pl.col("duration_ns")),
            )
            steps += map(COLLECTIVES.complete, (rows.with_columns(op=pl.lit(COMPUTE)), reduces))
        rows = pl.concat(steps).filter(event_time(COLLECTIVES).is_between(first_ns, end_ns, "left"))
        return rows.with_columns(pl.col("start_ns") + self.epoch_ns).sort(event_time(COLLECTIVES), maintain_order=True)
