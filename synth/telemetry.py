"""Reads the engine's counters as switches and NICs report them, flaws of collection included."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import PORTS, PRIORITIES, QUEUES
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.synth.engine import state
from fabricscope.synth.wear.errors import Errors
from fabricscope.synth.wear.links import WornLinks
from fabricscope.synth.wear.polls import Polls
from fabricscope.synth.world import World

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
    stamps_ns: Ints
    values: Floats
    """A row for each column of the table after its keys; NaN where nothing is reported."""


class Collector:
    """Its ports and devices are the topology's, followed by the worn ones."""

    def __init__(self, world: World) -> None:
        self._world, self._settings, self._rng = world, world.spec.telemetry, world.rng("telemetry")
        topology, settings, classes = world.topology, self._settings, world.network.classes
        intervals = {name: getattr(settings, f"{name}_interval") for name in (*_SIGNALS, "port")}
        self._intervals: dict[str, int] = {name: ns or world.spec.sample_interval for name, ns in intervals.items()}
        links = self.worn_links = WornLinks(world)
        n_devices = topology.n_devices + len(links.switched_off)
        self._errors, self._polls = Errors(world), Polls(world, n_devices, min(self._intervals.values()))
        self.worn = [*links.parts, *self._errors.parts, *self._polls.parts]
        self._due = {(behind, name): behind for behind in self._polls.collectors for name in self._intervals}
        self._peak = np.zeros(len(world.network.queues))
        self._skew = self._rng.integers(-settings.clock_skew, settings.clock_skew + 1, n_devices)
        self._fec_factor = self._rng.lognormal(0, 0.5, topology.n_ports)
        numbers = [kind.queue for kind in world.spec.classes.values()]
        ports, device = pl.concat([topology.ports, links.ports]), np.r_[topology.port_device, links.port_device]
        queue_keys = ports[np.repeat(np.arange(len(ports)), classes)].with_columns(queue=np.tile(numbers, len(ports)))
        self._keys = {QUEUES.name: queue_keys, PORTS.name: ports}
        self._device = {QUEUES.name: np.repeat(device, classes), PORTS.name: device}
        self._models = {QUEUES.name: world.queues_of(links.models), PORTS.name: links.models}
        self._keys[PRIORITIES.name], self._device[PRIORITIES.name] = queue_keys, self._device[QUEUES.name]
        self._models[PRIORITIES.name] = self._models[QUEUES.name]
        self._zero: dict[str, Floats] = {}
        self._ready: dict[str, list[Sample]] = defaultdict(list)
        self._delayed: dict[str, list[Sample]] = defaultdict(list)
        spare_silent = [off or not settings.hosts for off in links.switched_off]
        self.silent: Ints = np.r_[topology.is_host & (not settings.hosts), spare_silent].astype(np.int64)
        """Above zero for devices that report nothing."""
        self.stalled: Ints = np.zeros(n_devices, np.int64)
        """Above zero for devices whose samples are held back, to arrive late and twice."""

    @property
    def next_ns(self) -> int:
        return min(self._due.values())

    def reset(self, devices: Ints) -> None:
        """Clears these devices' counters."""
        read = {QUEUES: self._queue_columns(), PORTS: self._port_columns(), PRIORITIES: self._priority_columns()}
        for table, columns in read.items():
            values = self._stacked(table, columns)
            counters = np.isin(table.names("counter", "value"), table.names("counter"))
            cleared = counters[:, None] & np.isin(self._device[table.name], devices)
            self._zero[table.name] = np.where(cleared, values, self._zero.get(table.name, 0.0))

    def sample(self) -> None:
        """Polls every signal that is due."""
        now = self._world.now_ns
        for behind, devices in self._polls.collectors.items():
            if due := [name for name in self._intervals if self._due[behind, name] <= now]:
                for name in due:
                    self._due[behind, name] = now - (now - behind) % self._intervals[name] + self._intervals[name]
                self._poll(due, devices)

    def _poll(self, due: list[str], polled: Mask) -> None:
        world, settings = self._world, self._settings
        np.maximum(self._peak, world.clock.take_peaks(), out=self._peak)
        chances = np.array([settings.resets, settings.loss, settings.duplicates, settings.reordering])
        reset, lost, twice, late = self._rng.random((4, len(polled))) < chances[:, None]
        if (reset & polled).any():
            self.reset(np.flatnonzero(reset & polled))
        flaws = self._polls.draw()
        heard, stalled = polled & (self.silent == 0) & ~lost & ~flaws.missed, self.stalled > 0
        fates = (heard & ~late & ~stalled, heard & twice, heard & (late | stalled), heard & stalled)
        readings = []
        if wanted := [column for name in due for column in _SIGNALS.get(name, ())]:
            columns = self._queue_columns()
            readings.append((QUEUES, {name: columns[name] for name in wanted if name in columns}))
        if "port" in due:
            readings.append((PORTS, self._port_columns()))
        if "queue" in due:
            readings.append((PRIORITIES, self._priority_columns()))
        for table, columns in readings:
            device = self._device[table.name]
            values = self._stacked(table, columns) - self._zero.get(table.name, 0.0)
            values = self._polls.answer(table.name, values, polled[device], flaws.cached[device])
            self._deliver(table, values, world.now_ns + flaws.stamped_late_ns + self._skew, *fates)
        if "watermark" in due:
            read = (polled & ~flaws.cached & ~flaws.missed)[self._device[QUEUES.name][: len(self._peak)]]
            self._peak = np.where(read, world.clock.depth, self._peak)

    def _deliver(self, table: Table, values: Floats, stamps: Ints, prompt: Mask, twice: Mask, *delayed: Mask) -> None:
        device = self._device[table.name]

        def parts(*masks: Mask) -> list[Sample]:
            chosen = (np.flatnonzero(mask[device]) for mask in masks if mask.any())
            return [Sample(rows, stamps[device[rows]], values[:, rows]) for rows in chosen]

        waiting = self._delayed.pop(table.name, [])
        blocked = [bool(self.stalled[device[sample.rows]].any()) for sample in waiting]
        released = [sample for sample, stays in zip(waiting, blocked, strict=True) if not stays]
        self._ready[table.name] += [*parts(prompt, twice), *released]
        self._delayed[table.name] = [one for one, stays in zip(waiting, blocked, strict=True) if stays] + parts(
            *delayed
        )

    def _stacked(self, table: Table, columns: Columns) -> Floats:
        """With the worn ports, which have the counters of their models and carry nothing."""
        models, names = self._models[table.name], table.names("counter", "value")
        absent = np.full(len(self._device[table.name]) - len(models), np.nan)
        values = np.stack([columns.get(name, absent) for name in names])
        if not len(models):
            return values
        idle = 0 * values[:, models]
        for name, column in self.worn_links.states().items() if table is PORTS else ():
            idle[names.index(name)] = column
        return np.hstack([values, idle])

    def _queue_columns(self) -> Columns:
        world, network = self._world, self._world.network
        counters = world.counters()
        own, packet = counters.T, world.hardware.packet
        facing = counters[world.queues_of(np.arange(world.topology.n_ports) ^ 1)].T
        at_switch = np.where(network.queues["at_host"], np.nan, 1.0)
        pfc = np.where(network.queues["flow_control"] == state.PFC, 1.0, np.nan)
        columns = {
            "tx_bytes": own[state.SENT],
            "tx_packets": np.ceil(own[state.SENT] / packet),
            "ecn_marked_packets": own[state.MARKED] / packet,
            "dropped_packets": own[state.DROPPED] / packet,
            "pfc_rx_frames": own[state.PAUSE_FRAMES] * pfc,
            "pfc_tx_frames": facing[state.PAUSE_FRAMES] * pfc,
            "depth_bytes": world.clock.depth * at_switch,
            "peak_bytes": self._peak * at_switch,
        }
        if self._settings.pause_duration:
            columns |= {"pfc_rx_pause_ns": own[state.HELD_NS] * pfc, "pfc_tx_pause_ns": facing[state.HELD_NS] * pfc}
        return columns

    def _priority_columns(self) -> Columns:
        world, queues = self._world, self._world.network.queues
        refused = world.network.counters[world.queues_of(np.arange(world.topology.n_ports) ^ 1), state.REFUSED]
        columns = {"ingress_drops": np.where(queues["at_host"], np.nan, refused / world.hardware.packet)}
        if world.spec.switch.watchdog:
            guarded = np.where(~queues["at_host"] & (queues["flow_control"] == state.PFC), 1.0, np.nan)
            columns |= {"stormed": world.tripped * guarded, "watchdog_storms": world.storms * guarded}
        return columns

    def _port_columns(self) -> Columns:
        world, hardware, transport = self._world, self._world.hardware, self._world.spec.transport
        peer = np.arange(world.topology.n_ports) ^ 1
        own = world.counters().reshape(len(peer), -1, state.N_COUNTERS).sum(axis=1).T
        facing, at_host = own[:, peer], np.where(hardware.at_host, 1.0, np.nan)
        # Bit errors come with time, whatever the load, since an idle link sends codewords too.
        uncorrected = world.bit_errors[peer] * hardware.rate / hardware.packet
        correcting_ns = HEALTHY_CORRECTED * self._fec_factor * world.now_ns + world.corrected
        columns = {
            "up": world.up.astype(np.float64),
            "speed_gbps": world.reported_gbps,
            "rx_bytes": facing[state.SENT] - facing[state.CORRUPTED],
            "tx_bytes": own[state.SENT],
            "rx_errors": facing[state.CORRUPTED] / hardware.packet,
            "rx_discards": facing[state.REFUSED] / hardware.packet,
            "tx_discards": own[state.DROPPED] / hardware.packet,
            "fec_corrected": correcting_ns * hardware.rate / CODEWORD_BYTES + CORRECTED_PER_UNCORRECTED * uncorrected,
            "fec_uncorrected": uncorrected,
            "link_transitions": world.transitions.astype(np.float64),
            "retransmits": own[state.RESENT] / hardware.packet * at_host,
        }
        if transport.congestion_control == "dcqcn":
            columns |= {"cnp_sent": own[state.CNP_SENT] * at_host, "cnp_handled": own[state.CNP_HANDLED] * at_host}
        if transport.flow_control == "credits":
            columns["xmit_wait"] = own[state.HELD_NS] * hardware.rate / XMIT_WAIT_TICK_BYTES
        self._errors.add_to(columns)
        return columns

    def take_rows(self, epoch_ns: int, last: bool = False) -> Batch:
        """What has arrived since the last call. With `last`, what is still on its way too."""
        batch = {}
        for table in (QUEUES, PORTS, PRIORITIES):
            samples = self._ready.pop(table.name, []) + (self._delayed.pop(table.name, []) if last else [])
            if samples:
                rows = np.concatenate([sample.rows for sample in samples])
                stamps = np.concatenate([sample.stamps_ns for sample in samples])
                values = np.concatenate([sample.values for sample in samples], axis=1)
                named = zip(table.names("counter", "value"), values, strict=True)
                frame = self._keys[table.name][rows].with_columns(
                    *(pl.Series(name, column, nan_to_null=True) for name, column in named),
                    ts_ns=stamps + epoch_ns,
                )
                batch[table.name] = table.complete(frame.drop_nulls("ingress_drops") if table is PRIORITIES else frame)
        return batch
