"""Decides which samples of ports the correlator needs, whatever batches they came in.

An abnormal sample puts its port under watch for a few polls, and an alarming one its whole device. A watch brings
the sample of each series that stood when it began, and every one while it lasts.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.worker.roster import DOWNWARD, UNCABLED, Roster
from fabricscope.analytics.state.worker.samples import ABNORMAL, ALARMING, AT, CALM, INTERVAL, Samples
from fabricscope.analytics.state.worker.series import PortSeries, Taken
from fabricscope.analytics.state.worker.summaries import summarise
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest_tables import (
    BIT_OF,
    DEVICE_SUMMARIES,
    FRESH_INTERVALS,
    LINK_STATES,
    PORT_SAMPLES,
    PORT_TABLES,
)
from fabricscope.model.keys import ABSENT, extended
from fabricscope.model.schema import Batch
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.topology import Ints, Mask, Topology
from fabricscope.model.units import SECOND

_WATCHED_POLLS = 3
_STATE_BITS = sum(BIT_OF[name] for name in LINK_STATE)


class _Watches:
    """Of ports, or of devices. The one that began last stands."""

    def __init__(self) -> None:
        self._since_ns, self._until_ns = np.empty(0, np.int64), np.empty(0, np.int64)

    def begin(self, size: int, owners: Ints, starts: Ints, ends: Ints) -> None:
        """Those of one batch."""
        self._since_ns, self._until_ns = (extended(one, size, NEVER) for one in (self._since_ns, self._until_ns))
        self._times = np.unique(starts)
        order = np.lexsort((ends, keys := self._keys(owners, starts)))
        self._sorted = keys[order]
        # One more, which belongs to nobody, lies beyond both ends.
        self._owners, self._starts, self._ends = (np.append(one[order], ABSENT) for one in (owners, starts, ends))
        self.newly: Ints = owners[starts > self._until_ns[owners]]

    def watched_from(self, owners: Ints, times: Ints) -> Ints:
        """The first time from each of these on at which its owner is watched."""
        found, earlier = np.full(len(times), AFTER_ALL), np.flatnonzero(self._until_ns.take(owners) >= times)
        found[earlier] = np.maximum(times[earlier], self._since_ns[owners[earlier]])
        begun = np.zeros(len(self._until_ns) + 1, np.bool_)
        begun[self._owners] = True
        rows = np.flatnonzero(begun.take(owners))
        owners, times = owners[rows], times[rows]
        after = self._sorted.searchsorted(self._keys(owners, times), "right")
        later = np.where(self._owners[after] == owners, self._starts[after], AFTER_ALL)
        latest = np.where(self._ends[after - 1] >= times, times, later)
        found[rows] = np.where(self._owners[after - 1] == owners, latest, np.minimum(found[rows], later))
        return found

    def end(self) -> None:
        self._since_ns[self._owners[:-1]], self._until_ns[self._owners[:-1]] = self._starts[:-1], self._ends[:-1]

    def _keys(self, owners: Ints, times: Ints) -> Ints:
        return owners.astype(np.int64) << 32 | self._times.searchsorted(times, "right")


@dataclass
class _Judged:
    series: PortSeries
    taken: Taken
    ports: Ints
    level: Reals


class PortWatcher:
    def __init__(self, topology: Topology) -> None:
        self.roster, self.series = Roster(topology), {name: PortSeries(name) for name in PORT_TABLES}
        self._of_ports, self._of_devices = _Watches(), _Watches()

    def watch(self, batch: Batch) -> Batch:
        """From rows with their rates to the tables of a digest."""
        found: dict[str, list[pl.DataFrame]] = {one.name: [] for one in (PORT_SAMPLES, LINK_STATES, DEVICE_SUMMARIES)}
        judged = [self._judge(series, batch[name], found) for name, series in self.series.items() if name in batch]
        if not judged:
            return {}
        self._begin_watches(judged)
        taken = {one.series.table: one for one in judged}
        for name, series in self.series.items():
            found[PORT_SAMPLES.name] += self._standing(series, taken[name].taken if name in taken else None)
        for one in judged:
            found[PORT_SAMPLES.name] += self._new(one.series, one.taken, one.ports)
        self._of_ports.end()
        self._of_devices.end()
        return {name: pl.concat(frames, how="diagonal") for name, frames in found.items() if frames}

    def _judge(self, series: PortSeries, rows: pl.DataFrame, found: dict[str, list[pl.DataFrame]]) -> _Judged:
        roster, known = self.roster, len(self.roster)
        taken = series.take(rows, series.ids(rows, roster), roster.line_gbps)
        ports, forms = series.port.take(taken.series), series.form.take(taken.series).astype(np.int64)
        level = taken.samples.values[series.judge.row["level"]]
        told = (ports >= known) & (taken.previous == ABSENT) & (roster.side.take(ports) == UNCABLED)
        if "up" in series.judge.row:
            changed, news = self._follow_links(series, taken, ports)
            # Whether a slow link hurts depends on its own load, which no summary gives.
            slow = taken.samples.values[series.judge.row["speed_gbps"]] < 0.99 * roster.line_gbps.take(ports)
            level[slow], news = np.maximum(level[slow], ABNORMAL), news | slow
            level[changed], told, forms[changed] = ALARMING, told | news, forms[changed] & ~_STATE_BITS
            self._spare_devices(series, taken, ports, level)
        if told.any():
            found[LINK_STATES.name].append(
                self._link_states(series, taken.samples.take(np.flatnonzero(told)), ports[told])
            )
        if len(ports):
            summaries, beside_others = summarise(series, taken, roster, forms)
            found[DEVICE_SUMMARIES.name].append(summaries)
            np.maximum(level, beside_others, out=level)
        return _Judged(series, taken, ports, level)

    def _follow_links(self, series: PortSeries, taken: Taken, ports: Ints) -> tuple[Mask, Mask]:
        """The samples in which a link has changed, and those in which it is new or down too."""
        roster, (up, speed) = self.roster, (taken.samples.values[series.judge.row[name]] for name in LINK_STATE)
        was_up, had_speed = (series.before(taken, name) for name in LINK_STATE)
        first = (np.isnan(was_up) & ~np.isnan(up)) | (np.isnan(had_speed) & ~np.isnan(speed))
        times = taken.samples.clocks[AT]
        np.minimum.at(roster.up_since_ns, ports[up == 1], times[up == 1])
        # An unused port is down too.
        down = (up == 0) & ((roster.side.take(ports) != UNCABLED) | (roster.up_since_ns.take(ports) < times))
        changed = (abs(up - was_up) > 0) | (abs(speed - had_speed) > 0) | (first & down)
        return changed, changed | first | down

    def _spare_devices(self, series: PortSeries, taken: Taken, ports: Ints, level: Reals) -> None:
        """The links that take over from a bad one down to a switch are that switch's. Only pause spreads here."""
        rows = np.flatnonzero(level == ALARMING)
        descends = (self.roster.side[ports[rows]] == DOWNWARD) & ~self.roster.faces_host[ports[rows]]
        level[rows[descends & ~series.judge.is_held(taken.samples.values[:, rows])]] = ABNORMAL

    def _link_states(self, series: PortSeries, samples: Samples, ports: Ints) -> pl.DataFrame:
        states = {name: samples.values[series.judge.row[name]] for name in LINK_STATE if name in series.judge.row}
        times = samples.clocks[AT]
        columns = {"ts_ns": times, "was_up": self.roster.up_since_ns[ports] <= times, **states}
        return self.roster.names[ports].hstack(pl.DataFrame(columns))

    def _begin_watches(self, judged: list[_Judged]) -> None:
        parts = [(one, np.flatnonzero(one.level)) for one in judged]
        ports, level = (np.concatenate([getattr(one, name)[at] for one, at in parts]) for name in ("ports", "level"))
        starts, intervals = np.hstack([one.taken.samples.clocks[[AT, INTERVAL]][:, at] for one, at in parts])
        ends, whole = starts + _WATCHED_POLLS * np.where(intervals > 0, intervals, SECOND), level == ALARMING
        self._of_ports.begin(len(self.roster), ports, starts, ends)
        self._of_devices.begin(self.roster.n_devices, self.roster.device[ports[whole]], starts[whole], ends[whole])

    def _due_ns(self, ports: Ints, clocks: Ints, replaced_ns: Ints) -> Ints:
        """When each sample comes to matter; AFTER_ALL if it does not while it stands."""
        of_devices = self._of_devices.watched_from(self.roster.device.take(ports), clocks[AT])
        due_ns = np.minimum(self._of_ports.watched_from(ports, clocks[AT]), of_devices)
        fresh = (due_ns - clocks[AT] <= FRESH_INTERVALS * clocks[INTERVAL]) | (clocks[INTERVAL] == 0)
        return np.where(fresh & (due_ns < replaced_ns), due_ns, AFTER_ALL)

    def _standing(self, series: PortSeries, taken: Taken | None) -> list[pl.DataFrame]:
        """Samples of earlier batches that a new watch needs."""
        ports, devices = self._of_ports.newly, self._of_devices.newly
        if not len(ports) and not len(devices):
            return []
        ids = series.around(np.append(devices, self.roster.device[ports]))
        own = series.port[ids]
        ids = ids[series.unsent[ids] & (np.isin(own, ports) | np.isin(self.roster.device[own], devices))]
        replaced_ns = np.empty(len(series.port), np.int64)
        replaced_ns[ids] = AFTER_ALL
        if taken:
            firsts = taken.previous == ABSENT
            replaced_ns[taken.series[firsts]] = taken.samples.clocks[AT, firsts]
        due_ns = self._due_ns(series.port[ids], series.latest.clocks[:, ids], replaced_ns[ids])
        ids, due_ns = ids[due_ns != AFTER_ALL], due_ns[due_ns != AFTER_ALL]
        series.unsent[ids] = False
        return self._samples(series, ids, series.latest.take(ids), due_ns)

    def _new(self, series: PortSeries, taken: Taken, ports: Ints) -> list[pl.DataFrame]:
        clocks, again = taken.samples.clocks, np.flatnonzero(taken.previous != ABSENT)
        replaced_ns = np.full(len(ports), AFTER_ALL)
        replaced_ns[taken.previous[again]] = clocks[AT, again]
        # However late it comes, the sample after an abnormal one shows a recovery.
        due_ns = np.where(series.before(taken, "level") > CALM, clocks[AT], self._due_ns(ports, clocks, replaced_ns))
        series.keep(taken, sent := due_ns != AFTER_ALL)
        return self._samples(series, taken.series[sent], taken.samples.take(np.flatnonzero(sent)), due_ns[sent])

    def _samples(self, series: PortSeries, ids: Ints, samples: Samples, due_ns: Ints) -> list[pl.DataFrame]:
        if not len(ids):
            return []
        columns = {"ts_ns": due_ns, "sampled_ns": samples.clocks[AT], "interval_ns": samples.clocks[INTERVAL]}
        columns |= {"queue": series.queue[ids]} if "queue" in series.keys else {}
        values = {name: samples.values[row] for name, row in series.judge.row.items() if name in PORT_SAMPLES.schema}
        return [self.roster.names[series.port[ids]].hstack(pl.DataFrame(columns | values))]
