"""What is known of devices' clocks: the offsets found, and rows at their true times."""

import logging
from collections.abc import Callable
from functools import partial

import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.counters.stream import TableStream
from fabricscope.ingest.event_time.times import AHEAD, as_stamped, at_true_times
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import RATES_OF
from fabricscope.model.text import listed
from fabricscope.model.topology import Topology
from fabricscope.model.units import MINUTE, format_duration

log = logging.getLogger(__name__)

# Once a clock is right again, its rows are still kept apart until it has passed its wrong times, and one poll more.
_SETTLING_NS = 5 * MINUTE
_MOST_NOTICES = 3


class Offset(BaseModel, frozen=True):
    ahead_ns: int
    """Negative if the clock is behind."""
    until_ns: int | None = None
    """Set once the clock is right again: its rows have an offset of 0 until then."""


class _Saved(BaseModel):
    devices: dict[str, Offset] = {}


class Offsets:
    """Of one source."""

    def __init__(self, saved: _Saved | None = None, save: Callable[[BaseModel], None] | None = None) -> None:
        self.devices, self._save = saved.devices if saved else {}, save
        self.greatest: dict[str, int] = {}
        """The most that each clock has been off since this start."""

    @classmethod
    def kept_in(cls, store: Store, source: str) -> "Offsets":
        """A change is saved before any row that it applies to, so a successor gives rows the same times."""
        name = f"clocks-{source}"
        return cls(store.load(name, _Saved), partial(store.save, name))

    @property
    def current(self) -> dict[str, int]:
        return {name: one.ahead_ns for name, one in self.devices.items() if one.until_ns is None}

    def of(self, device: str, at_ns: int) -> int | None:
        if (known := self.devices.get(device)) is None or known.until_ns is None:
            return known.ahead_ns if known else None
        if at_ns <= known.until_ns:
            return 0
        del self.devices[device]
        return None

    def nearest(self, device: str, ahead_ns: int) -> int:
        """0 or the last offset that the device had, whichever is nearer."""
        last_ns = self.devices[device].ahead_ns if device in self.devices else 0
        return min(0, last_ns, key=lambda one: abs(one - ahead_ns))

    def put(self, device: str, ahead_ns: int, at_ns: int) -> int:
        if ahead_ns == (before_ns := self.of(device, 0) or 0):
            return ahead_ns
        if ahead_ns:
            self.devices[device] = Offset(ahead_ns=ahead_ns)
            self.greatest[device] = max(ahead_ns, self.greatest.get(device, 0), key=abs)
        else:
            self.devices[device] = Offset(ahead_ns=before_ns, until_ns=at_ns + max(before_ns, 0) + _SETTLING_NS)
        if self._save:
            self._save(_Saved(devices=self.devices))
            log.warning("%s", clock_notice(device, ahead_ns) if ahead_ns else f"The clock of {device} is right again.")
        return ahead_ns


def clock_notice(device: str, ahead_ns: int) -> str:
    way, moved = ("ahead of", "earlier") if ahead_ns > 0 else ("behind", "later")
    return (
        f"The clock of {device} was found {format_duration(abs(ahead_ns))} {way} the others. Its rows are diagnosed as "
        f"that much {moved}, and stored as they came. Check its NTP or PTP."
    )


def clock_notices(offsets: dict[str, int]) -> list[str]:
    if len(offsets) <= _MOST_NOTICES:
        return [clock_notice(name, ahead_ns) for name, ahead_ns in sorted(offsets.items())]
    most_ns = max(map(abs, offsets.values()))
    return [
        f"The clocks of {len(offsets):,} devices ({listed(sorted(offsets))}) were found up to "
        f"{format_duration(most_ns)} off the others. Their rows are diagnosed at the others' time, and stored as they "
        "came. Check NTP or PTP on both sides."
    ]


class Retimer:
    """Gives the rows of wrong clocks their true times, and rates by those, since a step would spoil any others."""

    def __init__(self, stream: TableStream) -> None:
        self._stream, self._table = stream, stream.table
        self._of_true_times: TableStream | None = None
        self._topology: Topology | None = None

    def take(self, rows: pl.DataFrame, topology: Topology) -> pl.DataFrame:
        """As `TableStream.take`, which stores them with their times as they came."""
        if AHEAD not in rows.columns:
            return self._stream.take(rows)
        if self._table.name not in RATES_OF:
            return at_true_times(self._table, self._stream.take(rows)).drop(AHEAD, strict=False)
        self._of_true_times = self._of_true_times or TableStream(self._table, topology, None)
        if topology is not self._topology:
            self._of_true_times.use(topology)
            self._topology = topology
        sound, moved = rows.filter(pl.col(AHEAD).is_null()), rows.drop_nulls(AHEAD)
        parts = [self._stream.take(sound)] if sound.height else []
        if moved.height:
            parts.append(self._of_true_times.take(at_true_times(self._table, moved)))
            self._stream.keep_with_rates(as_stamped(self._table, parts[-1]))
        return pl.concat(parts).drop(AHEAD)
