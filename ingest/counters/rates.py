"""Cumulative counters to rates.

Each counter is differenced against its own previous value and time, since signals come at different cadences and
in separate rows. A first sample, a reset and an impossible leap all give no rate: unknown, never zero or a spike.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from fabricscope.ingest.counters.series import NEVER, SERIES, SeriesIndex, filled, grown, key_hashes
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.jit import compiled
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Floats, Ints, Mask, Topology
from fabricscope.model.units import SECOND

# A counter is read a little before or after its timestamp, so a full port can show more than line rate.
PLAUSIBLE_OVER_LINE_RATE = 1.5
# No mistake in a link's stated speed explains a leap this far; the whole sample is garbage.
GARBAGE_OVER_LINE_RATE = 20.0
FASTEST_PORT_GBPS = 12_800.0
# Some collectors print large counters with 14 significant digits, so a fall in the last one is rounding.
_PRINTED_PRECISION = 10**13


# A counter's rate is its increase for each nanosecond, times this. For any not listed, it is the increase itself.
_SCALES = {
    **dict.fromkeys(("tx_bytes", "rx_bytes"), 8),
    **dict.fromkeys(("pfc_rx_pause_ns", "pfc_tx_pause_ns"), 1),
    **dict.fromkeys(("tx_packets", "ecn_marked_packets", "pfc_rx_frames", "pfc_tx_frames"), SECOND),
    **dict.fromkeys(("cnp_sent", "cnp_handled", "retransmits", "xmit_wait"), SECOND),
}

# By counter, with NaN for unknown.
_Found = Mapping[str, Floats]


def _forget_implausible(found: _Found, reset: Mask, speed_gbps: Floats) -> None:
    """When one counter fell, the others may have been cleared too, so none of that sample is trusted."""
    void = reset.copy()
    for name in found.keys() & {"tx_bytes", "rx_bytes"}:
        _find_leaps(found[name], speed_gbps, reset, void)
    if len(rows := np.flatnonzero(void)):
        for rate in found.values():
            rate[rows] = np.nan


def _queue_rates(d: _Found, speed_gbps: Floats) -> dict[str, Floats]:
    with np.errstate(invalid="ignore", divide="ignore"):
        marked = np.where(d["tx_packets"] > 0, np.minimum(d["ecn_marked_packets"] / d["tx_packets"], 1), np.nan)
    return {
        "gbps": d["tx_bytes"],
        "utilization": d["tx_bytes"] / speed_gbps,
        # Some chips add a whole pause when it ends, so one interval can hold more than its length.
        "paused_fraction": np.minimum(d["pfc_rx_pause_ns"], 1),
        "pausing_fraction": np.minimum(d["pfc_tx_pause_ns"], 1),
        "ecn_fraction": marked,
        "drops": d["dropped_packets"],
        "pfc_rx_per_s": d["pfc_rx_frames"],
        "pfc_tx_per_s": d["pfc_tx_frames"],
        "ecn_marked_per_s": d["ecn_marked_packets"],
    }


def _port_rates(d: _Found, speed_gbps: Floats) -> dict[str, Floats]:
    inward, outward = d["rx_discards"], d["tx_discards"]
    return {
        "rx_gbps": d["rx_bytes"],
        "tx_gbps": d["tx_bytes"],
        "errors": d["rx_errors"],
        "discards": np.where(np.isnan(inward), outward, inward + np.nan_to_num(outward)),
        "corrected": d["fec_corrected"],
        "uncorrected": d["fec_uncorrected"],
        "transitions": d["link_transitions"],
        "cnp_sent_per_s": d["cnp_sent"],
        "cnp_handled_per_s": d["cnp_handled"],
        "retransmits_per_s": d["retransmits"],
        "xmit_wait_per_s": d["xmit_wait"],
    }


_FORMULAS: dict[str, Callable[[_Found, Floats], dict[str, Floats]]] = {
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
        self._topology = topology
        self._cabled: tuple[Ints, Floats] | None = None
        self._speed_gbps: Floats = np.empty(0)

    def add_to(self, frame: pl.DataFrame) -> pl.DataFrame:
        """`frame`, as `SeriesIndex.admit` returned it, with the columns of its rates table."""
        series, times = frame[SERIES].to_numpy(), frame["ts_ns"].to_numpy()
        interval, reset = np.full(frame.height, np.nan), np.zeros(frame.height, np.bool_)
        found: dict[str, Floats] = {}
        for name in self._index.table.names("counter"):
            if frame[name].null_count() < frame.height:
                value, at = self._last_of(name)
                counts, scale = filled(frame[name], NEVER), float(_SCALES.get(name, 0))
                found[name] = _rate(series, times, counts, scale, value, at, interval, reset)
        speed_gbps = self._series_speeds()[series]
        _forget_implausible(found, reset, speed_gbps)
        rates = _FORMULAS[self._index.table.name](defaultdict(lambda: np.full(frame.height, np.nan), found), speed_gbps)
        columns = (pl.Series(name, v, nan_to_null=True) for name, v in {"interval_ns": interval, **rates}.items())
        return frame.hstack(
            [*(one.cast(self._schema[one.name], strict=False) for one in columns), pl.Series("reset", reset)]
        )

    def _last_of(self, counter: str) -> tuple[Ints, Ints]:
        """Each series' previous value, and its time."""
        value, at = self._last.get(counter) or (np.empty(0, np.int64), np.empty(0, np.int64))
        if len(value) < len(self._index):
            room = len(self._index) * 9 // 8
            value, at = self._last[counter] = grown(value, room, NEVER), grown(at, room, NEVER)
        return value, at

    def _series_speeds(self) -> Floats:
        new = self._index.keys.slice(len(self._speed_gbps))
        if not new.is_empty():
            self._speed_gbps = np.concatenate([self._speed_gbps, self._speeds_of(new["device", "port"])])
        return self._speed_gbps

    def _speeds_of(self, ports: pl.DataFrame) -> Floats:
        """By sorted hashes: a join would go through the whole topology for each few new series."""
        if not self._topology.n_ports:
            return np.full(ports.height, np.nan)
        if self._cabled is None:
            hashes = key_hashes(self._topology.ports)
            order = np.argsort(hashes)
            self._cabled = hashes[order], self._topology.speed_gbps[order]
        (known, speeds), wanted = self._cabled, key_hashes(ports)
        at = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        return np.where(known[at] == wanted, speeds[at], np.nan)


def slow_interval(frame: pl.DataFrame, quantile: float) -> int:
    """That quantile of the rows' intervals, from a sample of them; 0 if none is known."""
    return int(frame["interval_ns"][np.arange(0, frame.height, 1 + frame.height // 1000)].quantile(quantile) or 0)


@compiled
def _rate(
    series: Ints, times: Ints, counts: Ints, scale: float, value: Ints, at: Ints, interval: Floats, reset: Mask
) -> Floats:
    """A row's interval is that of the first counter which it has."""
    rate = np.empty(len(series))
    for row in range(len(series)):
        one, count, rate[row] = series[row], counts[row], np.nan
        if count == NEVER or times[row] <= at[one]:
            continue
        if at[one] != NEVER:
            elapsed = float(times[row] - at[one])
            if np.isnan(interval[row]):
                interval[row] = elapsed
            if count >= value[one]:
                rate[row] = (count - value[one]) * scale / elapsed if scale else count - value[one]
            elif value[one] - count <= value[one] // _PRINTED_PRECISION:
                rate[row] = 0
            else:
                reset[row] = True
        value[one], at[one] = count, times[row]
    return rate


@compiled
def _find_leaps(gbps: Floats, speed_gbps: Floats, reset: Mask, void: Mask) -> None:
    for row in range(len(gbps)):
        line_gbps = FASTEST_PORT_GBPS if np.isnan(speed_gbps[row]) else speed_gbps[row]
        if gbps[row] > PLAUSIBLE_OVER_LINE_RATE * line_gbps:
            void[row] |= gbps[row] > GARBAGE_OVER_LINE_RATE * line_gbps
            gbps[row], reset[row] = np.nan, True
