"""Keeps the state behind `Fabric`: signals, wiring, the sampling interval, and which queues are lossless."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from analytics.diagnosis.fabric import SAMPLE, SIGNALS, Fabric
from analytics.diagnosis.finding import Moment
from analytics.diagnosis.memory import Memory
from analytics.diagnosis.signals import Signals
from analytics.diagnosis.wiring import PortName, Wiring
from fabricmodel.schema import Batch
from fabricmodel.tables import DEVICES, LINKS, QUEUES, SWITCH_SETTINGS, TABLES
from fabricmodel.topology import Mask, Topology
from fabricmodel.units import SECOND
from ingest.event_time import AFTER_ALL
from ingest.series import SERIES, grown


class PortWatch:
    def __init__(self, lossless_queues: tuple[int, ...]) -> None:
        self._lossless_queues = lossless_queues
        self._signals = {table: Signals() for table in SIGNALS}
        self._series = {table: TABLES[table].empty().select(TABLES[table].series_keys) for table in SIGNALS}
        self._intervals: dict[str, int] = {}
        self._seen_pfc: Mask = np.empty(0, np.bool_)
        self.describe({})
        self._wiring = Wiring(Topology.build(LINKS.empty()), self._series, pl.Series(dtype=pl.String))
        self._configured, self._training = self._configured_lossless(), self._configured_training()
        self.memory = Memory(self._wiring)

    @property
    def interval_ns(self) -> int:
        """Of the table that is sampled most often; a second until that is known."""
        return min(self._intervals.values(), default=SECOND)

    def describe(self, static: Batch) -> None:
        self._links, self._devices, self._settings = (
            static.get(table.name, table.empty()) for table in (LINKS, DEVICES, SWITCH_SETTINGS)
        )
        self._topology: Topology | None = None
        self._recabled_ns = AFTER_ALL

    def expect(self, batch: Batch, series: Mapping[str, pl.DataFrame]) -> None:
        """Before a batch is added: its series, and the sampling interval that it shows."""
        for table in SIGNALS.keys() & batch.keys():
            self._series[table] = series[table]
            self._signals[table].grow(series[table].height)
            intervals = batch[table]["interval_ns"]
            usual = intervals.gather_every(1 + len(intervals) // 4096).median()
            known = self._intervals.get(table, 0)
            # Jitter must not move the grid of ticks, and neither must the first samples after an outage.
            if isinstance(usual, float) and not known / 1.5 < usual < known * 1.5:
                times = batch[table]["ts_ns"]
                repeated = not known or times[-1] - times[0] >= 0.9 * usual
                self._intervals[table] = int(float(f"{usual if repeated else min(usual, 2 * known):.1e}"))

    def add(self, table: str, rows: pl.DataFrame, now_ns: int) -> None:
        size, series = self._series[table].height, rows[SERIES].to_numpy()
        known = {name: column for name in SIGNALS[table] if (column := rows[name]).null_count() < rows.height}
        columns = {name: column.cast(pl.Float64).to_numpy() for name, column in known.items()}
        self._signals[table].apply(
            size, series, rows["ts_ns"].to_numpy(), columns | {SAMPLE: np.ones(rows.height)}, now_ns
        )
        if table == QUEUES.name:
            self._seen_pfc = grown(self._seen_pfc, size, False)
            for name in ("paused_fraction", "pausing_fraction", "pfc_rx_per_s", "pfc_tx_per_s"):
                if name in columns:
                    self._seen_pfc[series[columns[name] > 0]] = True

    def fabric(self, now_ns: int, since_ns: int) -> Fabric:
        if self._topology is None or now_ns >= self._recabled_ns:
            self._topology = Topology.build(self._links, self._devices, now_ns)
            changes = pl.concat([self._links["valid_from_ns"], self._links["valid_to_ns"]]).drop_nulls()
            self._recabled_ns = min(changes.filter(changes > now_ns), default=AFTER_ALL)
        sizes = {table: keys.height for table, keys in self._series.items()}
        wired = {table: len(ports) for table, ports in self._wiring.series_port.items()}
        if self._wiring.topology is not self._topology or sizes != wired:
            once_cabled = pl.concat([self._links["a_device"], self._links["b_device"]])
            self._wiring = Wiring(self._topology, self._series, once_cabled)
            self.memory = Memory(self._wiring, self.memory)
            self._configured, self._training = self._configured_lossless(), self._configured_training()
        lossless = self._configured | grown(self._seen_pfc, len(self._configured), False)
        return Fabric(self._wiring, self._signals, lossless, self._training, now_ns, since_ns, self.interval_ns)

    def uncabled(self) -> list[PortName]:
        """Ports that report and are in no link."""
        return list(self._wiring.ports.slice(self._wiring.topology.n_ports).iter_rows())

    def learn(self, moment: Moment, faulty: set[PortName]) -> None:
        abnormal = moment.fabric.down | moment.pauses.held
        abnormal[[self._wiring.port_ids[port] for port in faulty if port in self._wiring.port_ids]] = True
        self.memory.learn(moment.fabric, moment.pauses.congested, abnormal)

    def _configured_training(self) -> Mask:
        """Of each queue series: the class that `switch_settings` says carries training, or the first lossless one."""
        named = self._settings.filter(pl.col("traffic").str.to_lowercase() == "training")["queue"].drop_nulls()
        queues = named.unique().to_list() or self._lossless_queues[:1]
        return self._series[QUEUES.name]["queue"].is_in(queues).to_numpy()

    def _configured_lossless(self) -> Mask:
        """Of each queue series. The most specific row of `switch_settings` that says decides."""
        queues, said = self._series[QUEUES.name], self._settings.drop_nulls("pfc")
        answers = []
        for keys in (["device", "port", "queue"], ["device", "queue"], ["device", "port"], ["device"]):
            wider = [pl.col(key).is_null() for key in ("port", "queue") if key not in keys]
            rows = said.filter(*wider, *(pl.col(key).is_not_null() for key in keys)).unique(keys, keep="last")
            answers.append(queues.join(rows.select(*keys, "pfc"), on=keys, how="left", maintain_order="left")["pfc"])
        usual = queues["queue"].is_in(self._lossless_queues)
        # PFC that is on for a whole port or switch is on for its lossless classes, not for every queue.
        by_queue, by_port = answers[0].fill_null(answers[1]), answers[2].fill_null(answers[3])
        return by_queue.fill_null(usual & by_port.fill_null(True)).to_numpy()
