"""Keeps the state behind `Fabric`: signals, wiring, the sampling interval, and which queues are lossless."""

from collections.abc import Iterable, Mapping, Set

import numpy as np
import polars as pl

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.lossless import configured_lossless
from fabricscope.analytics.state.arrays import extended
from fabricscope.analytics.state.ports.fabric import SIGNALS, Fabric, Gauges
from fabricscope.analytics.state.ports.memory import Memory
from fabricscope.analytics.state.ports.readings import PFC_SIGNALS, REMEMBERED, still_ports, still_queues
from fabricscope.analytics.state.ports.signals import Chains, Signals
from fabricscope.analytics.state.topology.wiring import PortName, Wiring
from fabricscope.ingest.counters.series import SERIES, filled
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS, QUEUES, SWITCH_SETTINGS, TABLES
from fabricscope.model.topology import Ints, Mask, Topology
from fabricscope.model.units import SECOND

_ROWS_A_BLOCK = 8192  # whose values stay in the processor's cache


class PortWatch:
    def __init__(self, lossless_queues: tuple[int, ...], deep_queue_ns: int) -> None:
        self._lossless_queues, self._deep_ns = lossless_queues, deep_queue_ns
        self._signals = {t: Signals(shapes, REMEMBERED if t == QUEUES.name else ()) for t, shapes in SIGNALS.items()}
        self._series = {table: TABLES[table].empty().select(TABLES[table].series_keys) for table in SIGNALS}
        self._intervals: dict[str, int] = {}
        self._seen_pfc, self._lossless, self._training = (np.empty(0, np.bool_) for _ in range(3))
        """Of each queue series."""
        self._classes_differ = self._reconfigured = False
        self._links, self._devices, self._settings = LINKS.empty(), DEVICES.empty(), SWITCH_SETTINGS.empty()
        self._recabled_ns = AFTER_ALL
        self._wiring = Wiring(Topology.build(self._links), pl.Series(dtype=pl.String))
        self._gauges, self.memory = Gauges(self._wiring, self._signals, deep_queue_ns), Memory()

    @property
    def interval_ns(self) -> int:
        """Of the table that is sampled most often; a second until that is known."""
        return min(self._intervals.values(), default=SECOND)

    @property
    def topology(self) -> Topology:
        return self._wiring.topology

    def describe(self, static: Batch) -> None:
        links, devices, settings = (static.get(one.name, one.empty()) for one in (LINKS, DEVICES, SWITCH_SETTINGS))
        if not (_same(links, self._links) and _same(devices, self._devices)):
            self._recabled_ns = BEFORE_ALL
        self._reconfigured |= not _same(settings, self._settings)
        self._links, self._devices, self._settings = links, devices, settings

    def expect(self, batch: Batch, series: Mapping[str, pl.DataFrame]) -> None:
        """Before a batch is added: its series, and a first guess at the sampling interval."""
        for table in SIGNALS.keys() & batch.keys():
            self._series[table] = series[table]
            self._signals[table].grow(series[table].height, expected=2 * self._links.height)
            intervals = batch[table]["interval_ns"]
            if table not in self._intervals:
                usual = intervals.gather_every(1 + len(intervals) // 4096).median()
                self._intervals |= {table: _rounded(usual)} if isinstance(usual, float) else {}
        self._seen_pfc, self._lossless, self._training = (
            extended(one, self._series[QUEUES.name].height, False)
            for one in (self._seen_pfc, self._lossless, self._training)
        )

    def add(self, table: str, rows: pl.DataFrame, now_ns: int) -> None:
        """A signal may be of any numeric type, and one that is absent is unknown."""
        columns = [_numbers(rows.get_column(name, default=None)) for name in SIGNALS[table]]
        timing = rows[SERIES].to_numpy(), rows["ts_ns"].to_numpy(), filled(rows["interval_ns"], 0)
        for start in range(0, rows.height, _ROWS_A_BLOCK):
            block = slice(start, start + _ROWS_A_BLOCK)
            series, times, gaps = (column[block].astype(np.int64) for column in timing)
            values = np.empty((len(columns), len(series)), np.float32)
            for signal, column in enumerate(columns):
                values[signal] = np.nan if column is None else column[block]
            still = still_queues(values) if table == QUEUES.name else still_ports(values)
            self._signals[table].apply(series, times, gaps, values, still, now_ns)
            if table == QUEUES.name:
                paused = series[(values[PFC_SIGNALS] > 0).any(axis=0)]
                self._seen_pfc[paused] = self._lossless[paused] = True

    def fabric(self, now_ns: int, since_ns: int) -> Fabric:
        if now_ns >= self._recabled_ns:
            self._recable(now_ns)
        if self._reconfigured:
            self._classes_differ = self._reconfigured = False
            self._classify(np.flatnonzero(self._signals[QUEUES.name].by_port.owner >= 0))
        new = {table: signals.take_new() for table, signals in self._signals.items()}
        if any(map(len, new.values())):
            ports = self._wiring.admit(
                pl.concat(self._series[table].select("device", "port")[new[table]] for table in new)
            )
            self._wire(new, np.split(ports, [len(new[QUEUES.name])]))
            self._classify(new[QUEUES.name])
        self._follow_intervals()
        self._gauges.renew(now_ns, self.interval_ns, self._lossless, self._training)
        return Fabric(self._gauges, self._classes_differ, now_ns, since_ns, self.interval_ns)

    def uncabled(self) -> list[PortName]:
        """Ports that report and are in no link."""
        return self._wiring.names.of(np.arange(self._wiring.topology.n_ports, len(self._wiring)))

    def learn(self, snapshot: Snapshot, faulty: Iterable[Set[PortName]]) -> None:
        abnormal = snapshot.fabric.down | snapshot.pauses.held
        for ports in faulty:
            abnormal[self._wiring.names.known_ids(ports)] = True
        self.memory.learn(snapshot.fabric, snapshot.pauses.congested, abnormal)

    def _follow_intervals(self) -> None:
        """Jitter must not move the grid of ticks."""
        for table, known in self._intervals.items():
            if (usual := self._signals[table].usual_interval_ns()) and not known / 1.3 < usual < known * 1.3:
                self._intervals[table] = _rounded(usual)

    def _wire(self, series: Mapping[str, Ints], ports: list[Ints]) -> None:
        wiring = self._wiring
        for (table, signals), own in zip(self._signals.items(), ports, strict=True):
            signals.by_port.add(series[table], own, len(signals), len(wiring))
            signals.by_device.add(series[table], wiring.device[own], len(signals), len(wiring.devices))
        self.memory.grow(len(wiring))

    def _recable(self, now_ns: int) -> None:
        links, before = self._links, self._wiring.names
        changes = pl.concat([links["valid_from_ns"], links["valid_to_ns"]]).drop_nulls()
        self._recabled_ns = min(changes.filter(changes > now_ns).unique(), default=AFTER_ALL)
        del self._gauges, self._wiring  # so that the old and the new are not in memory together
        topology = Topology.build(links, self._devices, now_ns)
        # A device whose links are all in place cannot be retired.
        gone = links if topology.links.height < links.height else links.clear()
        self._wiring = wiring = Wiring(topology, pl.concat([gone["a_device"], gone["b_device"]]).unique())
        wiring.prepare()
        self._gauges = Gauges(wiring, self._signals, self._deep_ns)
        wired = {table: np.flatnonzero(signals.by_port.owner >= 0) for table, signals in self._signals.items()}
        old = [signals.by_port.owner[wired[table]].astype(np.int64) for table, signals in self._signals.items()]
        moved, reporting = wiring.names.find(before), np.concatenate(old)
        if len(loose := np.unique(reporting[moved[reporting] < 0])):
            moved[loose] = wiring.admit(pl.DataFrame(before.of(loose), ["device", "port"], orient="row"))
        self.memory.move(moved, len(wiring))
        for signals in self._signals.values():
            signals.by_port, signals.by_device = Chains(), Chains()
        self._wire(wired, [moved[ports] for ports in old])

    def _classify(self, series: Ints) -> None:
        queues = self._series[QUEUES.name][series]
        configured = configured_lossless(queues, self._settings, self._lossless_queues)
        self._lossless[series] = configured | self._seen_pfc[series]
        self._training[series] = training = self._configured_training(queues)
        self._classes_differ |= not training.all()
        self._signals[QUEUES.name].expire(series)

    def _configured_training(self, queues: pl.DataFrame) -> Mask:
        """The class that `switch_settings` says carries training, or the first lossless one."""
        named = self._settings.filter(pl.col("traffic").str.to_lowercase() == "training")["queue"].drop_nulls()
        return queues["queue"].is_in(named.unique().to_list() or self._lossless_queues[:1]).to_numpy()


def _rounded(interval_ns: float) -> int:
    return int(float(f"{interval_ns:.1e}"))


def _same(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    return one is other or one.equals(other)


def _numbers(column: pl.Series | None) -> np.ndarray | None:
    if column is None or column.null_count() == len(column):
        return None
    return (column.cast(pl.Float32) if column.dtype == pl.Boolean else column).to_numpy()
