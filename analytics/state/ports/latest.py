"""The latest value of each signal, for the few ports and queues that workers have sent."""

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import Reals
from fabricscope.ingest.counters.series import NEVER, filled
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest_tables import FRESH_INTERVALS, NORMALS, PORT_SIGNALS, PREVIOUS, SEEN_PFC, TRENDS
from fabricscope.model.keys import ABSENT, NAME, KeyIndex, extended, repeats
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import HOUR

_NAMES = [*(one.name for one in PORT_SIGNALS), *PREVIOUS, *TRENDS, SEEN_PFC, "level", *NORMALS]
ROW = {name: row for row, name in enumerate(_NAMES)}
_SIGNALS, _FIRST_NORMAL = len(PORT_SIGNALS), ROW[NORMALS[0]]
_COUNTS, _STATES = (np.array([one.over_time == how for one in PORT_SIGNALS]) for how in ("count", "state"))
_ABNORMAL = np.array([one.abnormal_above for one in PORT_SIGNALS], np.float32)[:, None]
_NEVER_NORMAL = np.array([not one.can_be_normal for one in PORT_SIGNALS])
_EVERY_SIGNAL = np.arange(_SIGNALS)[:, None]
_FEWEST_FORGOTTEN, _ABNORMAL_KEPT_NS = 1024, 2 * HOUR


class Arrived:
    """Rows of `port_samples` as arrays."""

    def __init__(self, rows: pl.DataFrame, entries: Ints) -> None:
        self.entries, self.times, self.intervals = (
            entries,
            rows["sampled_ns"].to_numpy(),
            rows["interval_ns"].to_numpy(),
        )
        self.values: Reals = rows[_NAMES].to_numpy().T
        self.notable = self.values[ROW["level"]] > 0


class Latest:
    """An entry for each queue, and one for a port as a whole. Matrices have a row a signal, and a column an entry."""

    def __init__(self) -> None:
        self._index, self.keys = KeyIndex(), pl.DataFrame(schema={"device": NAME, "port": NAME, "queue": pl.Int64})
        self.queue: Ints = np.empty(0, np.int64)
        self.values: Reals = np.empty((len(_NAMES), 0), np.float32)
        self._clocks: Ints = np.empty((4, _SIGNALS, 0), np.int64)
        self._notable: Mask = np.empty((_SIGNALS, 0), np.bool_)
        """Whether each value came in a sample that was abnormal or busy."""
        self._overall: Ints = np.empty((3, 0), np.int64)
        self.in_a_fault: Mask = np.empty(0, np.bool_)
        """Its normal stays as it was before, whatever its worker has learnt since."""

    def __len__(self) -> int:
        return len(self.queue)

    @property
    def sampled_ns(self) -> Ints:
        return self._clocks[0]

    @property
    def heard_ns(self) -> Ints:
        return self._clocks[1]

    @property
    def interval_ns(self) -> Ints:
        return self._clocks[2]

    @property
    def fresh_until_ns(self) -> Ints:
        return self._clocks[3]

    @property
    def newest_ns(self) -> Ints:
        """When each entry was last sampled."""
        return self._overall[0]

    @property
    def stands_until_ns(self) -> Ints:
        """When the last of each entry's values grows stale."""
        return self._overall[1]

    @property
    def notable_until_ns(self) -> Ints:
        return self._overall[2]

    def admit(self, rows: pl.DataFrame) -> Arrived:
        keys = rows["device", "port", "queue"]
        entries, firsts = self._index.admit(keys)
        if len(firsts):
            self.keys, size = self.keys.vstack(keys[firsts]).rechunk(), len(self._index)
            self.queue = extended(self.queue, size, filled(keys["queue"], ABSENT)[firsts])
            self.values, self._clocks = extended(self.values, size, np.nan), extended(self._clocks, size, NEVER)
            self._overall = extended(self._overall, size, NEVER)
            self.in_a_fault, self._notable = (extended(one, size, False) for one in (self.in_a_fault, self._notable))
        return Arrived(rows, entries)

    def add(self, rows: Arrived, part: slice, now_ns: int, usual_ns: int) -> None:
        """`now_ns` is just after the previous snapshot."""
        entries, times, given = rows.entries[part], rows.times[part], rows.values[:, part]
        # Signal by signal, so that memory is walked in order.
        signal, sample = np.nonzero(~np.isnan(given[:_SIGNALS]))
        entry, at_ns = entries[sample], times[sample]
        before_ns = self.sampled_ns[signal, entry]
        newer, (later, earlier) = at_ns > before_ns, repeats(entry * _SIGNALS + signal)
        newer[later[at_ns[later] <= at_ns[earlier]]] = False
        if not newer.all():
            signal, sample, entry, at_ns, before_ns = (one[newer] for one in (signal, sample, entry, at_ns, before_ns))
        place = signal, entry
        # A signal keeps its own pace when it also comes in rows that are rarer.
        every_ns, known_ns = rows.intervals[part][sample], self.interval_ns[place]
        keeps_pace = (known_ns > 0) & (2 * (at_ns - before_ns) < every_ns)
        every_ns = np.where(keeps_pace, np.minimum(known_ns, every_ns), np.where(every_ns > 0, every_ns, usual_ns))
        # Events add up until a snapshot has seen them.
        unseen, adds, values = self.heard_ns[place] >= now_ns, np.flatnonzero(_COUNTS[signal]), given[signal, sample]
        counts = signal[adds], entry[adds]
        so_far = np.where(unseen[adds], self.values[counts], 0)
        self.values[place], self.values[counts] = values, so_far
        np.add.at(self.values, counts, values[adds])
        self._notable[place] &= unseen
        notable = np.flatnonzero(rows.notable[part][sample])
        self._notable[signal[notable], entry[notable]] = True
        heard_ns = np.maximum(at_ns, now_ns)
        until_ns = np.where(_STATES[signal], AFTER_ALL, heard_ns + (FRESH_INTERVALS * every_ns).astype(np.int64))
        for clock, new in zip(self._clocks, (at_ns, heard_ns, every_ns, until_ns), strict=True):
            clock[place] = new
        np.maximum.at(self.newest_ns, entry, at_ns)
        self._follow_standing(entries)
        self._add_the_rest(entries, given[_SIGNALS:], np.bincount(sample, minlength=len(entries)) > 0)

    def is_abnormal(self, entries: Ints) -> Mask:
        """By its last values, however old."""
        beyond = (self.values[:_SIGNALS, entries] > _ABNORMAL)[_NEVER_NORMAL].any(axis=0)
        return np.asarray(beyond | (self.values[ROW["level"], entries] > 0))

    def forget(self, now_ns: int) -> Mask | None:
        """Once most entries are stale. Returns those that were kept, which have new places in the same order."""
        kept = (self.stands_until_ns >= now_ns) | self.in_a_fault
        if np.count_nonzero(~kept) < max(_FEWEST_FORGOTTEN, len(self) // 2):
            return None
        kept |= self.is_abnormal(np.arange(len(self))) & (self.stands_until_ns >= now_ns - _ABNORMAL_KEPT_NS)
        self._index.keep(kept)
        self.keys, self.queue, self.in_a_fault = self.keys.filter(kept), self.queue[kept], self.in_a_fault[kept]
        self.values, self._clocks = self.values[:, kept].copy(), self._clocks[..., kept].copy()
        self._notable, self._overall = self._notable[:, kept].copy(), self._overall[:, kept].copy()
        return kept

    def _follow_standing(self, entries: Ints) -> None:
        """A state keeps its entry standing only while it is abnormal."""
        until_ns = self.fresh_until_ns[_EVERY_SIGNAL, entries]
        states = np.flatnonzero(_STATES)
        until_ns[states] = np.where(self.values[states[:, None], entries] > _ABNORMAL[states], until_ns[states], NEVER)
        self.stands_until_ns[entries] = until_ns.max(axis=0)
        self.notable_until_ns[entries] = np.where(self._notable[_EVERY_SIGNAL, entries], until_ns, NEVER).max(axis=0)

    def _add_the_rest(self, entries: Ints, given: Reals, new: Mask) -> None:
        row, sample = np.nonzero(~np.isnan(given) & new)
        values, entry, row = given[row, sample], entries[sample], row + _SIGNALS
        before = self.values[row, entry]
        is_normal, has_seen_pfc = (row >= _FIRST_NORMAL) & (before == before), (row == ROW[SEEN_PFC]) & (before > 0)
        self.values[row, entry] = np.where((self.in_a_fault[entry] & is_normal) | has_seen_pfc, before, values)
