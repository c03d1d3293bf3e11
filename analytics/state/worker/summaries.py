"""One row for each poll of a device, which stands in for its ports while they are calm."""

import numpy as np
import polars as pl

from fabricscope.analytics.state.worker.roster import DOWNWARD, UNCABLED, UPWARD, Roster
from fabricscope.analytics.state.worker.samples import ABNORMAL, ALARMING, AT, GAPS, INTERVAL, SETTLED_GAPS
from fabricscope.analytics.state.worker.series import PortSeries, Taken
from fabricscope.analytics.state.worker.trends import find_stranded
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest_tables import LOADS, SIDES
from fabricscope.model.keys import KeyIndex
from fabricscope.model.tables import PRIORITIES
from fabricscope.model.topology import Ints
from fabricscope.model.units import MS

# Rows of a device that are stamped one by one are summed up over a tenth of their interval, and at most this long.
_SPANS_NS = 10 ** np.arange(1 + int(np.log10(100 * MS)))
# A host's links are uneven when their loads differ by about an eighth, and it sends more than this of its line rate.
_UNEVEN, _IDLE = 0.985, 0.02


def summarise(series: PortSeries, taken: Taken, roster: Roster, forms: Ints) -> tuple[pl.DataFrame, Ints]:
    """And each sample's level beside its device's others. `forms` is 0 for a mere change of state."""
    ports, (clocks, values) = series.port.take(taken.series), taken.samples
    poll, firsts = _polls(roster.device.take(ports), clocks[AT], clocks[INTERVAL])
    # The watchdog is polled at a pace of its own, and only while it is on, so its silence is not its device's.
    size, paced = len(firsts), (clocks[INTERVAL] > 0) & (forms != 0) & (series.table != PRIORITIES.name)
    at_ns, interval_ns, signals = np.zeros(size, np.int64), np.full(size, AFTER_ALL), np.zeros(size, np.int64)
    np.maximum.at(at_ns, poll, clocks[AT])
    np.minimum.at(interval_ns, poll, np.where(paced, clocks[INTERVAL], AFTER_ALL))
    distinct = np.flatnonzero((np.diff(poll, prepend=-1) != 0) | (np.diff(forms, prepend=-1) != 0))
    np.bitwise_or.at(signals, poll[distinct], forms[distinct])
    settled = np.bincount(poll, paced & (clocks[GAPS] >= SETTLED_GAPS), size) > 0
    columns = {"ts_ns": at_ns, "interval_ns": interval_ns % AFTER_ALL, "settled": settled, "signals": signals}
    place, uneven = 3 * poll + roster.side.take(ports), np.zeros(size, np.bool_)
    on_host, counted = roster.on_host[ports[firsts]], series.counts_port.take(taken.series)
    for name in (name for name in LOADS if name in series.judge.row):
        known = ~np.isnan(load := values[series.judge.row[name]])
        load = np.where(known, load, 0).astype(np.float64)
        total, squares, count, to_hosts = (
            np.bincount(place, one, (UNCABLED + 1) * size).reshape(size, -1).T
            for one in (load, load * load, known & counted, roster.faces_host.take(ports))
        )
        busy = np.divide(total * total, squares, out=count.copy(), where=squares > 0)
        loaded = total[UPWARD] > _IDLE * count[UPWARD] * np.fmax(roster.line_gbps[ports[firsts]], 0)
        uneven |= on_host & loaded & (busy[UPWARD] < _UNEVEN * count[UPWARD])
        # Idle hosts would make those that send look lightly loaded.
        count[DOWNWARD] = np.where(to_hosts[DOWNWARD] > 0, np.minimum(busy, count)[DOWNWARD], count[DOWNWARD])
        for side, word in enumerate(SIDES):
            columns |= {f"{word}_{name}": total[side], f"{word}_{name}_ports": count[side]}
    level = ALARMING * uneven.take(poll)
    if series.judge.has_trends:
        stranded = find_stranded(series.judge.by_name(taken.samples), poll, roster.side.take(ports) == UPWARD)
        level = np.maximum(level, ABNORMAL * stranded)
    return roster.names[ports[firsts]].drop("port").hstack(pl.DataFrame(columns)), level


def _polls(devices: Ints, times: Ints, intervals: Ints) -> tuple[Ints, Ints]:
    """The poll that each sample belongs to, and the first sample of each poll."""
    runs = np.flatnonzero((np.diff(devices, prepend=-1) != 0) | (np.diff(times, prepend=-1) != 0))
    # Until a cadence is known, only rows of one instant belong together.
    span_ns = _SPANS_NS[(_SPANS_NS.searchsorted(intervals[runs] // 5) - 1).clip(0)]
    keys = pl.DataFrame({"device": devices[runs], "end_ns": -(-times[runs] // span_ns) * span_ns})
    poll, firsts = KeyIndex().admit(keys)
    return np.repeat(poll, np.diff(runs, append=len(times))), runs[firsts]
