"""Sorts a store's analyses into recordings. A recording is one fabric over one stretch of time."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import polars as pl

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import LONGEST_SILENCE_NS, Analysed, Span, joined
from fabricscope.ingest.store.delta.table import field
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.islands import components
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS, PLACEMENT, TABLES
from fabricscope.model.topology import numbered_names
from fabricscope.model.units import MINUTE

# A silence of up to this many polls is no break at all.
_MISSED_POLLS = 5


@dataclass(frozen=True)
class Recording:
    members: list[Analysed]
    strangers: set[str]
    """Devices, jobs and probers that only other recordings have."""

    @property
    def ids(self) -> frozenset[str]:
        return frozenset(one.id for one in self.members)

    @property
    def spans(self) -> list[Span]:
        return joined(span for one in self.members for span in one.spans)


class Recordings:
    def __init__(self, store: Store, analyses: list[Analysed], static: Batch) -> None:
        self._store, self._analyses, self._fabric_of = store, analyses, _fabrics(static)
        placed = dict(static[PLACEMENT.name].group_by("job").agg(pl.col("host").drop_nulls().unique()).iter_rows())
        self._places = {
            one.id: self._places_of(
                one.devices, one.hosts.union(one.probers, one.loggers, *(placed.get(j, ()) for j in one.jobs))
            )
            for one in analyses
        }
        self._restarts = cache(self._counters_restart)

    def around(self, first: Analysed) -> Recording:
        members, others = [first], [one for one in self._analyses if one.id != first.id]
        for member in members:
            near = {one.id for one in others if self._same_fabric(member, one) and self._same_time(member, one)}
            members += [one for one in others if one.id in near]
            others = [one for one in others if one.id not in near]
        ours, theirs = (set[str]().union(*(one.senders for one in some)) for some in (members, others))
        return Recording(members, theirs - ours if all(one.senders for one in members) else set())

    def described_by(self, devices: set[str], jobs: set[str]) -> list[Recording]:
        """Those that new facts about these devices and jobs bear on."""
        places, found = self._places_of(devices, ()), list[Recording]()
        for one in self._analyses if devices or jobs else ():
            touched = not self._places[one.id] or self._places[one.id] & places or one.jobs & jobs
            if touched and all(one.id not in recording.ids for recording in found):
                found.append(self.around(one))
        return found

    def _places_of(self, devices: Iterable[str], hosts: Iterable[str]) -> set[int | str]:
        """A device without links is a place of its own. A host without any could be anywhere, and names none."""
        known = self._fabric_of
        return {*(known.get(name, name) for name in devices), *(known[name] for name in hosts if name in known)}

    def _same_fabric(self, one: Analysed, other: Analysed) -> bool:
        ours, theirs = self._places[one.id], self._places[other.id]
        return not ours or not theirs or bool(ours & theirs or (one.jobs & other.jobs and not _both_count(one, other)))

    def _same_time(self, one: Analysed, other: Analysed) -> bool:
        if one.untimed and other.untimed and (one.jobs & other.jobs or not one.senders or not other.senders):
            return True
        if _both_count(one, other) and not one.interval_ns and not other.interval_ns:
            return True  # snapshots, however far apart, give rates only together
        poll_ns = max(one.interval_ns, other.interval_ns)
        for before_ns, after_ns in ((min(a[1], b[1]), max(a[0], b[0])) for a in one.spans for b in other.spans):
            if after_ns - before_ns <= _MISSED_POLLS * poll_ns:
                return True
            if after_ns - before_ns <= LONGEST_SILENCE_NS and not (
                one.devices & other.devices and self._restarts(before_ns, after_ns, poll_ns or MINUTE)
            ):
                return True
        return False

    def _counters_restart(self, before_ns: int, after_ns: int, poll_ns: int) -> bool:
        """Across an outage they carry on. If most have fallen, these are two captures that only share names."""
        fell, rose, time = 0, 0, field("ts_ns")
        for name in (name for name in RATES_OF if "tx_bytes" in TABLES[name].schema):
            series, ends = TABLES[name].series_keys, []
            for low, high in ((before_ns - 2 * poll_ns, before_ns), (after_ns, after_ns + 2 * poll_ns)):
                rows = self._store.read(name, (time >= low) & (time <= high), [*series, "tx_bytes"])
                ends.append(rows.group_by(series).max())
            change = ends[0].join(ends[1], on=series).select(pl.col("tx_bytes_right") - pl.col("tx_bytes")).to_series()
            fell, rose = fell + int((change < 0).sum()), rose + int((change > 0).sum())
        return fell > rose


def _both_count(one: Analysed, other: Analysed) -> bool:
    return bool(one.devices and other.devices)


def _fabrics(static: Batch) -> dict[str, int]:
    """For each cabled device and its server, a number that it shares with all that it can reach."""
    links, servers = static[LINKS.name], static[DEVICES.name].drop_nulls("node")
    if links.is_empty():
        return {}
    sides = (("a_device", "device"), ("b_device", "node"))
    names, ends = numbered_names(*(pl.concat([links[end], servers[part]]) for end, part in sides))
    return dict(zip(names, components(len(names), ends[::2], ends[1::2]).tolist(), strict=True))
