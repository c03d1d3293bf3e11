"""The times in logs, which may lack a year or a zone, or count from the host's start."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cached_property
from typing import NamedTuple

import polars as pl

from fabricscope.ingest.validation.cells import EARLIEST_DATE_NS
from fabricscope.model.units import DAY, SECOND

PREFIX_CHARS = 160
_START_CHARS, _TRIES = 40, 3
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?"
_ZONE = r"(?P<zone>Z\b|[+-]\d\d:?\d\d\b|UTC\b|GMT\b)"
_LAYOUTS = [
    re.compile(layout, re.ASCII)
    for layout in (
        rf"(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]{_CLOCK}(?: ?{_ZONE})?",
        rf"(?:\b(?P<year>20\d\d) )?\b(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK}"
        rf"(?: {_ZONE}| [A-Z]{{3,4}}(?= 20\d\d\b))?(?: (?P<last_year>20\d\d)(?![\w.-]))?",
        rf"\b[IWEF](?P<month>\d\d?)(?P<day>\d\d) {_CLOCK}",
        rf"(?<![\d/-])(?P<month>\d\d)-(?P<day>\d\d) {_CLOCK}",
    )
]
_EPOCH = re.compile(r"\[?(1\d{9})(?:\.(\d{1,9}))?[\] ]", re.ASCII)
_UPTIME = re.compile(r"\[ *(\d{1,9})\.(\d{6})\]|^\d+,\d+,(\d{1,9})(\d{6}),", re.ASCII)


class Stamp(NamedTuple):
    """A day and a time of it, as they were written."""

    year: int | None
    month: int
    day: int
    clock: tuple[int, int, int]
    fraction_ns: int
    zone: tzinfo | None

    def ns(self, zone: tzinfo, near_ns: int = 0, not_after: bool = False) -> int | None:
        """Without a year it takes the one that is nearest to `near_ns`, or else the last before it."""
        if self.year:
            return self._in(self.year, zone)
        year = datetime.fromtimestamp(near_ns // SECOND, UTC).year
        times = [ns for each in range(year - 1, year + 2) if (ns := self._in(each, zone))]
        # A day's allowance is for a zone that is not known.
        times = [ns for ns in times if not (not_after and ns > near_ns + DAY)]
        return min(times, key=lambda ns: abs(ns - near_ns), default=None)

    def _in(self, year: int, zone: tzinfo) -> int | None:
        try:
            moment = datetime(year, self.month, self.day, *self.clock, tzinfo=self.zone or zone)
        except ValueError:
            return None
        ns = int(moment.timestamp()) * SECOND + self.fraction_ns
        return ns if ns >= EARLIEST_DATE_NS else None


class NearbyStamps:
    """The times on the lines of one block, for the lines that have none."""

    def __init__(self, lines: pl.Series) -> None:
        self._lines = lines

    def before(self, at: int) -> Stamp | None:
        stop = bisect_left(self._stamped, at)
        return self._first(reversed(self._stamped[max(0, stop - _TRIES) : stop]))

    def after(self, at: int) -> Stamp | None:
        start = bisect_right(self._stamped, at)
        return self._first(self._stamped[start : start + _TRIES])

    def with_year(self) -> Stamp | None:
        """Only at the start of a line: further on it may be any date that a program printed."""
        dated = self._lines.str.head(_START_CHARS).str.contains(r"20\d\d[-/]\d\d[-/]\d\d[T _]\d\d:")
        return self._first(dated.arg_true()[:_TRIES].to_list())

    @cached_property
    def _stamped(self) -> list[int]:
        return self._lines.str.contains(r"[0-9][T _][0-9]{2}:[0-9]{2}:[0-9]{2}").arg_true().to_list()

    def _first(self, places: Iterable[int]) -> Stamp | None:
        return next(filter(None, (stamp_in(self._lines[at][:PREFIX_CHARS]) for at in places)), None)


def stamp_in(text: str) -> Stamp | None:
    """Of several, as when a collector has added its own, the first of the fullest layout."""
    if epoch := _EPOCH.match(text):
        return stamp_at(int(epoch[1]) * SECOND + _fraction_ns(epoch[2]))
    found = next(filter(None, (layout.search(text) for layout in _LAYOUTS)), None) if ":" in text else None
    if found is None:
        return None
    parts = found.groupdict()
    year, month = parts.get("year") or parts.get("last_year"), parts["month"]
    return Stamp(
        int(year) if year else None,
        _MONTHS.index(month) + 1 if month in _MONTHS else int(month),
        int(parts["day"]),
        (int(parts["hour"]), int(parts["minute"]), int(parts["second"])),
        _fraction_ns(parts["fraction"]),
        _zone(parts.get("zone")),
    )


def stamp_at(ns: int) -> Stamp:
    moment = datetime.fromtimestamp(ns // SECOND, UTC)
    return Stamp(moment.year, moment.month, moment.day, (moment.hour, moment.minute, moment.second), ns % SECOND, UTC)


def uptime_in(text: str) -> int | None:
    """Nanoseconds since the host started, as `dmesg` and /dev/kmsg give them."""
    found = _UPTIME.search(text)
    return int(found[1] or found[3]) * SECOND + _fraction_ns(found[2] or found[4]) if found else None


def _fraction_ns(digits: str | None) -> int:
    return int((digits or "").ljust(9, "0"))


def _zone(text: str | None) -> tzinfo | None:
    if text is None or text[0] not in "+-":
        return UTC if text else None
    offset = timedelta(hours=int(text[1:3]) % 24, minutes=int(text[-2:]) % 60)
    return timezone(offset if text[0] == "+" else -offset)
