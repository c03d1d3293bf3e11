"""Cumulative counters to rates.

Each counter is differenced against its own previous value and time, since signals come at different cadences and
in separate rows. A first sample, a reset and an impossible leap all give no rate: unknown, never zero or a spike.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from fabricmodel.derived_tables import RATES_OF
from fabricmodel.jit import compiled
from fabricmodel.tables import PORTS, QUEUES
from fabricmodel.topology import Floats, Ints, Mask, Topology
from fabricmodel.units import SECOND
from ingest.series import NEVER, SERIES, SeriesIndex, grown

# A counter is read a little before or after its timestamp, so a full port can show more than line rate.
PLAUSIBLE_OVER_LINE_RATE = 1.5
# No mistake in a link's stated speed explains a leap this far; the whole sample is garbage.
GARBAGE_OVER_LINE_RATE = 20.0
FASTEST_PORT_GBPS = 12_800.0
# Some collectors print large counters with 14 significant digits, so a fall in the last one is rounding.
_PRINTED_PRECISION = 10**13


class _Differences:
    """One batch's increases and the time that each took. NaN is unknown."""

    def __init__(self, rows: int) -> None:
        self.unknown = np.full(rows, np.nan)
        self.reset = np.zeros(rows, np.bool_)
        self.increase: dict[str, Floats] = {}
        self.elapsed_ns: dict[str, Floats] = {}

    def count(self, name: str) -> Floats:
        return self.increase.get(name, self.unknown)

    def per(self, name: str, scale: float) -> Floats:
        """The increase for each nanosecond, times `scale`."""
        return self.increase[name] * scale / self.elapsed_ns[name] if name in self.increase else self.unknown

    def time_share(self, name: str) -> Floats:
        # Some chips add a whole pause when it ends, so one interval can hold more than its length.
        return np.minimum(self.per(name, 1), 1)

    def interval_ns(self) -> Floats:
        """That of the first counter which the row has."""
        interval = self.unknown
        for elapsed in self.elapsed_ns.values():
            interval = elapsed if interval is self.unknown else np.where(np.isnan(interval), elapsed, interval)
            if not np.isnan(interval).any():
                break
        return interval

    def forget_implausible(self, speed_gbps: Floats) -> None:
        """When one counter fell, the others may have been cleared too, so none of that sample is trusted."""
        void = self.reset.copy()
        line_gbps = np.where(np.isnan(speed_gbps), FASTEST_PORT_GBPS, speed_gbps)
        for name in self.increase.keys() & {"tx_bytes", "rx_bytes"}:
            load = self.per(name, 8) / line_gbps
            leapt = load > PLAUSIBLE_OVER_LINE_RATE
            self.increase[name][leapt] = np.nan
            self.reset |= leapt
            void |= load > GARBAGE_OVER_LINE_RATE
        if void.any():
            for increase in self.increase.values():
                increase[void] = np.nan


def _queue_rates(d: _Differences, speed_gbps: Floats) -> dict[str, Floats]:
    gbps = d.per("tx_bytes", 8)
    with np.errstate(invalid="ignore", divide="ignore"):
        packets = d.per("tx_packets", 1)
        marked = np.where(packets > 0, np.minimum(d.per("ecn_marked_packets", 1) / packets, 1), np.nan)
    return {
        "gbps": gbps,
        "utilization": gbps / speed_gbps,
        "paused_fraction": d.time_share("pfc_rx_pause_ns"),
        "pausing_fraction": d.time_share("pfc_tx_pause_ns"),
        "ecn_fraction": marked,
        "drops": d.count("dropped_packets"),
        "pfc_rx_per_s": d.per("pfc_rx_frames", SECOND),
        "pfc_tx_per_s": d.per("pfc_tx_frames", SECOND),
        "ecn_marked_per_s": d.per("ecn_marked_packets", SECOND),
    }


def _port_rates(d: _Differences, speed_gbps: Floats) -> dict[str, Floats]:
    inward, outward = d.count("rx_discards"), d.count("tx_discards")
    return {
        "rx_gbps": d.per("rx_bytes", 8),
        "tx_gbps": d.per("tx_bytes", 8),
        "errors": d.count("rx_errors"),
        "discards": np.where(np.isnan(inward), outward, inward + np.nan_to_num(outward)),
        "corrected": d.count("fec_corrected"),
        "uncorrected": d.count("fec_uncorrected"),
        "transitions": d.count("link_transitions"),
        "cnp_sent_per_s": d.per("cnp_sent", SECOND),
        "cnp_handled_per_s": d.per("cnp_handled", SECOND),
        "retransmits_per_s": d.per("retransmits", SECOND),
        "xmit_wait_per_s": d.per("xmit_wait", SECOND),
    }


_FORMULAS: dict[str, Callable[[_Differences, Floats], dict[str, Floats]]] = {
    QUEUES.name: _queue_rates,
    PORTS.name: _port_rates,
}


class Rates:
    """Remembers the last value of every counter of every series in `index`."""

    def __init__(self, index: SeriesIndex, topology: Topology) -> None:
        self._index, self._schema = index, RATES_OF[index.table.name].schema
        self._last: dict[str, tuple[Ints, Ints]] = {}
        self.use(topology)

    def use(self, topology: Topology) -> None:
        self._speeds = topology.ports.with_columns(speed=topology.speed_gbps)
        self._speed_gbps: Floats = np.empty(0)

    def add_to(self, frame: pl.DataFrame) -> pl.DataFrame:
        """`frame`, as `SeriesIndex.admit` returned it, with the columns of its rates table."""
        series, times = frame[SERIES].to_numpy(), frame["ts_ns"].to_numpy()
        found = _Differences(frame.height)
        for name in self._index.table.names("counter"):
            if frame[name].null_count() < frame.height:
                none = np.empty(0, np.int64)
                value, at = (grown(array, len(self._index), NEVER) for array in self._last.get(name, (none, none)))
                self._last[name] = value, at
                counts = frame[name].fill_null(NEVER).to_numpy()
                found.increase[name], found.elapsed_ns[name] = _difference(
                    series, times, counts, value, at, found.reset
                )
        speed_gbps = self._series_speeds()[series]
        found.forget_implausible(speed_gbps)
        columns = {"interval_ns": found.interval_ns(), **_FORMULAS[self._index.table.name](found, speed_gbps)}
        return frame.with_columns(
            *(
                pl.Series(name, v, nan_to_null=True).cast(self._schema[name], strict=False)
                for name, v in columns.items()
            ),
            reset=found.reset,
        )

    def _series_speeds(self) -> Floats:
        new = self._index.keys.slice(len(self._speed_gbps))
        if not new.is_empty():
            known = new.join(self._speeds, on=["device", "port"], how="left", maintain_order="left")
            self._speed_gbps = np.concatenate([self._speed_gbps, known["speed"].to_numpy()])
        return self._speed_gbps


def slow_interval(frame: pl.DataFrame, quantile: float) -> int:
    """That quantile of the rows' intervals, from a sample of them; 0 if none is known."""
    return int(frame["interval_ns"].gather_every(1 + frame.height // 1000).quantile(quantile) or 0)


@compiled
def _difference(series: Ints, times: Ints, counts: Ints, value: Ints, at: Ints, reset: Mask) -> tuple[Floats, Floats]:
    increase, elapsed = np.full(len(series), np.nan), np.full(len(series), np.nan)
    for row in range(len(series)):
        one, count = series[row], counts[row]
        if count == NEVER or times[row] <= at[one]:
            continue
        if at[one] != NEVER:
            elapsed[row] = times[row] - at[one]
            if count >= value[one]:
                increase[row] = count - value[one]
            elif value[one] - count <= value[one] // _PRINTED_PRECISION:
                increase[row] = 0
            else:
                reset[row] = True
        value[one], at[one] = count, times[row]
    return increase, elapsed
