"""What is remembered of each counter and device between samples, and the rules for a new value."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from fabricscope.ingest.readers.metrics.instances import Instances
from fabricscope.model.units import HOUR, MINUTE

_OLD_STAMPS = (
    "Some counters carry the time of their last change. If unchanged ones are not sent again, set "
    "readers.unchanged_after to the sample interval, or a burst will be spread over the silence before it."
)
_COLLISION = (
    "Some counters have two values for one time; the later one stands. Give each snapshot its own time, "
    'and in Telegraf set json_timestamp_units = "1ns".'
)

# Port and queue as they were spelled, and the column.
Place = tuple[str, str | int | None, str]


@dataclass(slots=True)
class Series:
    number: int
    rank: int
    """Of the rule that feeds it."""
    value: int | None = None
    ts_ns: int = 0
    filled_ns: int = 0
    heard_ns: int = 0
    """The device's clock when this value last came."""
    repeats: int = 0
    heard_by: int = 0
    instances: Instances | None = None

    def clear(self) -> None:
        self.value, self.ts_ns, self.repeats = None, 0, 0


@dataclass(slots=True)
class Device:
    interval_ns: int
    """`readers.unchanged_after`, or 0."""
    series: dict[Place, Series] = field(default_factory=dict)
    clock_ns: int = 0
    _swept_ns: int = 0
    _disordered_until_ns: int = -1
    _leaps: deque[int] = field(default_factory=lambda: deque(maxlen=8))

    def advance(self, ts_ns: int) -> None:
        """A leap needs a second timestamp near it, so that one absurd timestamp moves nothing."""
        if ts_ns - self.clock_ns <= HOUR or any(0 < abs(ts_ns - leap) <= HOUR for leap in self._leaps):
            self.clock_ns = ts_ns
        elif ts_ns not in self._leaps:
            self._leaps.append(ts_ns)

    def record(self, series: Series, ts_ns: int, value: int) -> tuple[int, str | None]:
        """The time to store the value under, and any note for the user."""
        clock_ns, note = self.clock_ns, None
        if ts_ns > series.ts_ns:
            if series.value is None and clock_ns - ts_ns > HOUR and not self.interval_ns:
                note = _OLD_STAMPS
            if ts_ns <= clock_ns or series.value is None:
                series.ts_ns, series.value = ts_ns, value
                series.repeats, series.heard_ns = 0, clock_ns
        elif ts_ns < series.ts_ns:
            if series.ts_ns - ts_ns > self.interval_ns:
                self._disordered_until_ns = clock_ns + 10 * MINUTE
        elif value != series.value:
            series.value, note = value, _COLLISION
        elif clock_ns > max(series.heard_ns, self._disordered_until_ns):
            # Stamped with the time of its last change, yet sent with each poll: the value holds now. One repeat
            # could be Kafka's, and among reordered messages a repeat says nothing about now.
            series.repeats, series.heard_ns = series.repeats + 1, clock_ns
            if series.repeats > 1:
                ts_ns = series.filled_ns = clock_ns
        return ts_ns, note

    def unchanged(self) -> Iterator[tuple[int, int, int]]:
        """Number, time and value of the counters that it leaves out while it is heard. A poll late, for reordering."""
        at_ns = self.clock_ns - self.interval_ns
        if at_ns - self._swept_ns < 0.9 * self.interval_ns or self.clock_ns <= self._disordered_until_ns:
            return
        self._swept_ns, silent_by_ns = at_ns, at_ns - self.interval_ns // 2
        for series in self.series.values():
            if series.value is not None and max(series.ts_ns, series.filled_ns) <= silent_by_ns:
                series.filled_ns = at_ns
                yield series.number, at_ns, series.value
