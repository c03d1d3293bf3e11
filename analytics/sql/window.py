"""The stretch of event time that a page or a named query looks at."""

from collections.abc import Iterable
from dataclasses import dataclass

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.table_files import EXPIRED
from fabricscope.model.derived_tables import ROLLUPS, TAILS
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Table
from fabricscope.model.tables import COLLECTIVES, TABLES
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND, format_time, parse_duration, parse_time

TIMED = tuple(table for table in TABLES.values() if table.time)
SUMMARIES = {table: rollup.name for table, rollup in ROLLUPS.items()} | {COLLECTIVES.name: TAILS.name}
"""By table: the one that is left once its rows have expired."""

# Bucket widths that people would choose themselves.
_ROUND_WIDTHS = (
    *(step * 10**power for power in range(9) for step in (1, 2, 5)),
    *(step * unit for unit in (SECOND, MINUTE) for step in (1, 2, 5, 10, 15, 30)),
    *(step * HOUR for step in (1, 2, 3, 6, 12)),
)
LATEST_NS = 2**63 - 1


@dataclass(frozen=True)
class Window:
    """Both ends are inside it."""

    start_ns: int
    end_ns: int
    everything: bool = False
    """It is the whole store, so that rows without a time belong to it too."""

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    def on(self, column: str) -> str:
        """A SQL condition, in constants so that it prunes files."""
        return "true" if self.everything else f"{column} BETWEEN {self.start_ns} AND {self.end_ns}"

    def bucket_ns(self, points: int, at_least_ns: int = 1) -> int:
        """A round width that cuts it into no more than about that many points."""
        wanted = max(self.length_ns / points, at_least_ns)
        return next((width for width in _ROUND_WIDTHS if width >= wanted), (int(wanted // DAY) + 1) * DAY)


def extent(store: Store, tables: Iterable[Table] = TIMED) -> Window:
    """From the first sample or roll-up to the last sample. A store without times has an extent of no length, at 0."""
    ranges = [found for table in tables if (found := store.time_range(table.name))] or [(0, 0)]
    for table, summary in SUMMARIES.items():
        if store.tables[table].committed(EXPIRED) and (rolled := store.time_range(summary)):
            ranges.append((rolled[0], rolled[0]))
    return Window(min(first for first, _ in ranges), max(last for _, last in ranges), everything=True)


def extent_with(store: Store, incidents: Iterable[Incident]) -> Window:
    """The same, widened to incidents whose samples are gone."""
    whole = extent(store)
    known = [whole.start_ns, whole.end_ns, *(ns for one in incidents for ns in (one.start_ns, one.last_seen_ns))]
    times = [ns for ns in known if ns > 0] or [0]
    return Window(min(times), max(times), everything=True)


def choose(whole: Window, last: str | None = None, start: str | None = None, end: str | None = None) -> Window:
    """The range that a user wrote. `last` counts back from `end`, or else from the newest sample."""
    if last and start:
        raise InputError("a time range takes a length or a start, not both")
    end_ns = instant(end) if end else whole.end_ns
    if last:
        start_ns = max(end_ns - parse_duration(last), min(whole.start_ns, end_ns))
    else:
        start_ns = instant(start) if start else min(whole.start_ns, end_ns)
    if start_ns > end_ns:
        limit = "its end" if end else "the newest sample"
        raise InputError(f"the time range starts at {format_time(start_ns)}, after {limit} at {format_time(end_ns)}")
    return whole if (start_ns, end_ns) == (whole.start_ns, whole.end_ns) else Window(start_ns, end_ns)


def instant(text: str) -> int:
    """ISO 8601, or nanoseconds since the epoch as the tables have them."""
    text = text.strip().removesuffix("UTC")
    ns = int(text) if text.isascii() and text.isdigit() and 16 <= len(text) <= 19 else parse_time(text)
    if not 0 <= ns <= LATEST_NS:
        raise InputError(f"{text!r} is out of range: times lie between the years 1970 and 2262")
    return ns
