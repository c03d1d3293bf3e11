"""Reads the engine's counters as switches and NICs report them, flaws of collection included."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricmodel.schema import Batch, Table
from fabricmodel.tables import PORTS, QUEUES
from fabricmodel.topology import Floats, Ints, Mask
from synth.engine import state
from synth.world import World

CODEWORD_BYTES = 680  # RS(544, 514), in 10-bit symbols
HEALTHY_CORRECTED = 1e-9  # share of codewords on a good link, before its own factor
CORRECTED_PER_UNCORRECTED = 1000
XMIT_WAIT_TICK_BYTES = 8  # a tick of InfiniBand's counter is the time to send this much

_SIGNALS = {
    "pfc": ("pfc_rx_frames", "pfc_tx_frames", "pfc_rx_pause_ns", "pfc_tx_pause_ns"),
    "queue": ("tx_bytes", "tx_packets", "ecn_marked_packets", "dropped_packets", "depth_bytes"),
    "watermark": ("peak_bytes",),
}

Columns = dict[str, Floats]


class Sample(NamedTuple):
    rows: Ints
    at_ns: int
    values: Floats
    """A row for each column of the table after its keys; NaN where nothing is reported."""


class Collector:
    def __init__(self, world: World) -> None:
        self._world, self._settings, self._rng = world, world.spec.telemetry, world.rng("telemetry")
        topology, settings, classes = world.topology, self._settings, world.network.classes
        intervals = {name: getattr(settings, f"{name}_interval") for name in (*_SIGNALS, "port")}
        self._intervals: dict[str, int] = {name: ns or world.spec.sample_interval for name, ns in intervals.items()}
        self._due = dict.fromkeys(self._intervals, 0)
        self._peak = np.zeros(len(world.network.queues))
        self._skew = self._rng.integers(-settings.clock_skew, settings.clock_skew + 1, topology.n_devices)
        self._wear = self._rng.lognormal(0, 0.5, topology.n_ports)
        numbers = [kind.queue for kind in world.spec.classes.values()]
        queue_keys = topology.ports[np.repeat(np.arange(topology.n_ports), classes)]
        self._keys = {
            QUEUES.name: queue_keys.with_columns(queue=np.tile(numbers, topology.n_ports)),
            PORTS.name: topology.ports,
        }
        self._device = {QUEUES.name: np.repeat(topology.port_device, classes), PORTS.name: topology.port_device}
        self._zero: dict[str, Floats] = {}
        self._ready: dict[str, list[Sample]] = defaultdict(list)
        self._delayed: dict[str, list[Sample]] = defaultdict(list)
        self.silent: Ints = (topology.is_host & (not settings.hosts)).astype(np.int64)
        """Above zero for devices that report nothing."""
        self.stalled: Ints = np.zeros(topology.n_devices, np.int64)
        """Above zero for devices whose samples are held back, to arrive late and twice."""

    @property
    def next_ns(self) -> int:
        return min(self._due.values())

    def reset(self, devices: Mask) -> None:
        """Clears these devices' counters."""
        for table, columns in ((QUEUES, self._queue_columns()), (PORTS, self._port_columns())):
            values = self._stacked(table, columns)
            counters = np.isin(table.names("counter", "value"), table.names("counter"))
            cleared = counters[:, None] & devices[self._device[table.name]]
            self._zero[table.name] = np.where(cleared, values, self._zero.get(table.name, 0.0))

    def sample(self) -> None:
        """Polls every signal that is due."""
        world, settings, n_devices = self._world, self._settings, len(self.silent)
        due = [name for name, when in self._due.items() if when <= world.now_ns]
        for name in due:
            self._due[name] = (world.now_ns // self._intervals[name] + 1) * self._intervals[name]
        np.maximum(self._peak, world.clock.take_peaks(), out=self._peak)
        chances = np.array([settings.resets, settings.loss, settings.duplicates, settings.reordering])
        reset, lost, twice, late = self._rng.random((4, n_devices)) < chances[:, None]
        if reset.any():
            self.reset(reset)
        heard, stalled = (self.silent == 0) & ~lost, self.stalled > 0
        fates = (heard & ~late & ~stalled, heard & twice, heard & (late | stalled), heard & stalled)
        if wanted := [column for name in due for column in _SIGNALS.get(name, ())]:
            columns = self._queue_columns()
            self._deliver(QUEUES, {name: columns[name] for name in wanted if name in columns}, *fates)
        if "watermark" in due:
            self._peak = world.clock.depth.copy()
        if "port" in due:
            self._deliver(PORTS, self._port_columns(), *fates)

    def _deliver(self, table: Table, columns: Columns, prompt: Mask, twice: Mask, *delayed: Mask) -> None:
        device, now = self._device[table.name], self._world.now_ns
        values = self._stacked(table, columns) - self._zero.get(table.name, 0.0)

        def parts(*masks: Mask) -> list[Sample]:
            chosen = (np.flatnonzero(mask[device]) for mask in masks if mask.any())
            return [Sample(rows, now, values[:, rows]) for rows in chosen]

        waiting = self._delayed.pop(table.name, [])
        blocked = [bool(self.stalled[device[sample.rows]].any()) for sample in waiting]
        released = [sample for sample, stays in zip(waiting, blocked, strict=True) if not stays]
        self._ready[table.name] += [*parts(prompt, twice), *released]
        self._delayed[table.name] = [one for one, stays in zip(waiting, blocked, strict=True) if stays] + parts(
            *delayed
        )

    def _stacked(self, table: Table, columns: Columns) -> Floats:
        absent = np.full(len(self._device[table.name]), np.nan)
        return np.stack([columns.get(name, absent) for name in table.names("counter", "value")])

    def _queue_columns(self) -> Columns:
        world, network = self._world, self._world.network
        own, packet = network.counters.T, world.hardware.packet
        facing = network.counters[world.queues_of(np.arange(world.topology.n_ports) ^ 1)].T
        at_switch = np.where(network.queues["at_host"], np.nan, 1.0)
        pfc = np.where(network.queues["flow_control"] == state.PFC, 1.0, np.nan)
        columns = {
            "tx_bytes": own[state.SENT],
            "tx_packets": np.ceil(own[state.SENT] / packet),
            "ecn_marked_packets": own[state.MARKED] / packet,
            "dropped_packets": (own[state.DROPPED] + facing[state.REFUSED]) / packet,
            "pfc_rx_frames": own[state.PAUSE_FRAMES] * pfc,
            "pfc_tx_frames": facing[state.PAUSE_FRAMES] * pfc,
            "depth_bytes": world.clock.depth * at_switch,
            "peak_bytes": self._peak * at_switch,
        }
        if self._settings.pause_duration:
            columns |= {"pfc_rx_pause_ns": own[state.HELD_NS] * pfc, "pfc_tx_pause_ns": facing[state.HELD_NS] * pfc}
        return columns

    def _port_columns(self) -> Columns:
        world, hardware, transport = self._world, self._world.hardware, self._world.spec.transport
        peer = np.arange(world.topology.n_ports) ^ 1
        own = world.network.counters.reshape(len(peer), -1, state.N_COUNTERS).sum(axis=1).T
        facing, at_host = own[:, peer], np.where(hardware.at_host, 1.0, np.nan)
        # Bit errors come with time, whatever the load, since an idle link sends codewords too.
        uncorrected = world.bit_errors[peer] * hardware.rate / hardware.packet
        worn = HEALTHY_CORRECTED * self._wear * world.now_ns * hardware.rate / CODEWORD_BYTES
        columns = {
            "up": world.up.astype(np.float64),
            "speed_gbps": world.reported_gbps,
            "rx_bytes": facing[state.SENT] - facing[state.CORRUPTED],
            "tx_bytes": own[state.SENT],
            "rx_errors": facing[state.CORRUPTED] / hardware.packet,
            "rx_discards": facing[state.REFUSED] / hardware.packet,
            "tx_discards": own[state.DROPPED] / hardware.packet,
            "fec_corrected": worn + CORRECTED_PER_UNCORRECTED * uncorrected,
            "fec_uncorrected": uncorrected,
            "link_transitions": world.transitions.astype(np.float64),
            "retransmits": own[state.RESENT] / hardware.packet * at_host,
        }
        if transport.congestion_control == "dcqcn":
            columns |= {"cnp_sent": own[state.CNP_SENT] * at_host, "cnp_handled": own[state.CNP_HANDLED] * at_host}
        if transport.flow_control == "credits":
            columns["xmit_wait"] = own[state.HELD_NS] * hardware.rate / XMIT_WAIT_TICK_BYTES
        return columns

    def take_rows(self, epoch_ns: int, last: bool = False) -> Batch:
        """What has arrived since the last call. With `last`, what is still on its way too."""
        batch = {}
        for table in (QUEUES, PORTS):
            samples = self._ready.pop(table.name, []) + (self._delayed.pop(table.name, []) if last else [])
            if samples:
                rows = np.concatenate([sample.rows for sample in samples])
                times = np.repeat([sample.at_ns for sample in samples], [len(sample.rows) for sample in samples])
                values = np.concatenate([sample.values for sample in samples], axis=1)
                named = zip(table.names("counter", "value"), values, strict=True)
                frame = self._keys[table.name][rows].with_columns(
                    *(pl.Series(name, column, nan_to_null=True) for name, column in named),
                    ts_ns=times + self._skew[self._device[table.name][rows]] + epoch_ns,
                )
                batch[table.name] = table.complete(frame)
        return batch
