"""Named counters from any tool, gathered into rows of `queues`, `ports` and `priorities`."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Protocol

import polars as pl

from fabricmodel.schema import Batch
from fabricmodel.tables import TABLES
from fabricmodel.units import HOUR, MINUTE
from ingest.readers import scalars
from ingest.readers.paths import PathMap, Target
from ingest.readers.settings import ReaderSettings
from ingest.readers.source import LimitError
from ingest.validate import NAME_BYTES

_MOST_CACHED = 50_000
_LARGEST = 2**63 - 1
_MULTICAST_FROM = 8
_QUEUE_NAME = re.compile(
    r"(?:.*\d[-:_]|.*:)??(?:(?P<multicast>mc|multicast)|uc|unicast|all|q|queue|txq|tc|pg|pfc|prio|priority)?"
    r"[-_ ]?(?P<number>[0-9]{1,3})",
    re.IGNORECASE,
)
_OLD_STAMPS = (
    "Some counters carry the time of their last change. If unchanged ones are not sent again, set "
    "readers.unchanged_after to the sample interval, or a burst will be spread over the silence before it."
)
_COLLISION = (
    "Some counters have two values for one time; the later one stands. Give each snapshot its own time, "
    'and in Telegraf set json_timestamp_units = "1ns".'
)

# Port and queue as they were spelled, and the column.
_Place = tuple[str, str | int | None, str]


class Listener(Protocol):
    def reject(self, reason: str, payload: object = None) -> None: ...
    def unmapped(self, name: str) -> None: ...
    def note(self, text: str) -> None: ...


@dataclass(slots=True)
class _Series:
    key: tuple[str, str] | tuple[str, str, int]
    target: Target
    ts_ns: int = 0
    value: Any = None
    filled_ns: int = 0
    heard_ns: int = 0
    """The device's clock when this value last came."""
    repeats: int = 0


@dataclass(slots=True)
class _Device:
    series: dict[_Place, _Series] = field(default_factory=dict)
    clock_ns: int = 0
    leaps: deque[int] = field(default_factory=lambda: deque(maxlen=8))
    swept_ns: int = 0
    disordered_until_ns: int = -1

    def advance(self, ts_ns: int) -> None:
        """A leap needs a second timestamp near it, so that one absurd timestamp moves nothing."""
        if ts_ns - self.clock_ns <= HOUR or any(0 < abs(ts_ns - leap) <= HOUR for leap in self.leaps):
            self.clock_ns = ts_ns
        elif ts_ns not in self.leaps:
            self.leaps.append(ts_ns)


class Samples:
    """Remembers each series between calls, since its leaves come in separate messages."""

    def __init__(self, settings: ReaderSettings) -> None:
        self._settings = settings
        self._paths = PathMap(settings.paths)
        self._targets: dict[tuple[str, ...], dict[str, Target | None]] = {}
        self._cached = 0
        self._devices: dict[str, _Device] = {}
        self._n_series = 0
        self._rows: dict[str, dict[tuple[Any, ...], dict[str, Any]]] = {name: {} for name in TABLES}
        self.waiting = 0
        """Values added since the last `take`."""

    def add(self, to: Listener, name: str, ts_ns: int, tags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """One sample of the device `name`. The tags say which port and queue."""
        device = self._devices.get(name) or _Device()
        if ts_ns > device.clock_ns:
            device.advance(ts_ns)
        targets = self._targets.get(tag_names := tuple(tags))
        if targets is None:
            targets = self._targets[tag_names] = {}
        sums: dict[int, tuple[_Series, int]] = {}
        for path, given in values.items():
            target = targets[path] if path in targets else self._learn(path, tag_names, targets)
            if target is None:
                to.unmapped(path)
                continue
            queue = tags[target.queue_tag] if target.queue_tag else target.queue
            place = tags[target.port_tag], queue, target.rule.column
            series = device.series.get(place) or self._new_series(to, device, name, target, place)
            if series is not None and (value := _value(to, path, given, target, series)) is not None:
                if target.rule.add:
                    sums[id(series)] = series, min(_LARGEST, sums.get(id(series), (series, 0))[1] + value)
                elif target.rank <= series.target.rank or series.value is None:
                    if target.rank != series.target.rank:
                        self._change_source(series, target)
                    self._record(to, device, series, ts_ns, value)
        for series, value in sums.values():
            self._record(to, device, series, ts_ns, value)
        if self._settings.unchanged_after:
            self._fill_silence(device, self._settings.unchanged_after)

    def take(self) -> Batch:
        batch = {}
        for name, rows in self._rows.items():
            if rows:
                table, filled = TABLES[name], list(rows.values())
                columns: dict[str, Any] = dict(zip(table.keys, zip(*rows, strict=True), strict=True))
                columns |= {column: [row.get(column) for row in filled] for column in set().union(*filled)}
                batch[name] = table.complete(pl.DataFrame(columns, {key: table.schema[key] for key in columns}))
                rows.clear()
        self.waiting = 0
        return batch

    def _learn(self, path: str, tags: tuple[str, ...], targets: dict[str, Target | None]) -> Target | None:
        self._cached += 1
        if self._cached > _MOST_CACHED:
            self._targets, self._cached = {}, 0
        targets[path] = self._paths.find(path, tags) if len(path) <= NAME_BYTES else None
        return targets[path]

    def _new_series(self, to: Listener, device: _Device, name: str, target: Target, place: _Place) -> _Series | None:
        port, queue, _ = place
        key: tuple[str, str] | tuple[str, str, int] = (_name(name, "device"), _name(port, "port"))
        if queue is not None or target.queue_tag:
            number = self._queue_number(str(queue))
            if number is None:
                to.unmapped(f"queue {queue} (give its number in readers.aliases.queues)")
                return None
            key = (key[0], key[1], number)
        if self._n_series >= self._settings.limits.series:
            raise LimitError(f"there are more than {self._n_series:,} series", "series")
        self._n_series += 1
        self._devices[name] = device
        series = device.series[place] = _Series(key, target)
        return series

    def _queue_number(self, name: str) -> int | None:
        if name in self._settings.aliases.queues:
            return self._settings.aliases.queues[name]
        match = _QUEUE_NAME.fullmatch(name[:100])
        if match is None:
            return None
        number = int(match["number"])
        return number + _MULTICAST_FROM if match["multicast"] and number < _MULTICAST_FROM else number

    def _change_source(self, series: _Series, target: Target) -> None:
        """A better counter has turned up. The step from the other to it would look like an increase."""
        rows, key = self._rows[target.table.name], (series.ts_ns, *series.key)
        if key in rows:
            rows[key].pop(target.column.name, None)
            if not rows[key]:
                del rows[key]
        series.target, series.ts_ns, series.value = target, 0, None

    def _record(self, to: Listener, device: _Device, series: _Series, ts_ns: int, value: Any) -> None:
        if ts_ns > series.ts_ns:
            if series.value is None and device.clock_ns - ts_ns > HOUR and not self._settings.unchanged_after:
                to.note(_OLD_STAMPS)
            if ts_ns <= device.clock_ns or series.value is None:
                series.ts_ns, series.value, series.repeats, series.heard_ns = ts_ns, value, 0, device.clock_ns
        elif ts_ns < series.ts_ns:
            if series.ts_ns - ts_ns > (self._settings.unchanged_after or 0):
                device.disordered_until_ns = device.clock_ns + 10 * MINUTE
        elif value != series.value:
            series.value = value
            to.note(_COLLISION)
        elif device.clock_ns > max(series.heard_ns, device.disordered_until_ns):
            # Stamped with the time of its last change, yet sent with each poll: the value holds now. One repeat
            # could be Kafka's, and among reordered messages a repeat says nothing about now.
            series.repeats, series.heard_ns = series.repeats + 1, device.clock_ns
            if series.repeats > 1:
                ts_ns = series.filled_ns = device.clock_ns
        self._put(series, ts_ns, value)

    def _fill_silence(self, device: _Device, interval_ns: int) -> None:
        """While the device is heard, a counter that it leaves out has not changed. It lags a poll, for reordering."""
        at_ns = device.clock_ns - interval_ns
        if at_ns - device.swept_ns < 0.9 * interval_ns or device.clock_ns <= device.disordered_until_ns:
            return
        device.swept_ns = at_ns
        for series in device.series.values():
            if series.value is not None and max(series.ts_ns, series.filled_ns) <= at_ns - interval_ns // 2:
                series.filled_ns = at_ns
                self._put(series, at_ns, series.value)

    def _put(self, series: _Series, ts_ns: int, value: Any) -> None:
        rows, key = self._rows[series.target.table.name], (ts_ns, *series.key)
        row = rows.get(key)
        if row is None:
            row = rows[key] = {}
        row[series.target.column.name] = value
        self.waiting += 1


def _name(value: object, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(text.encode()) <= NAME_BYTES:
        raise ValueError(f"the {what} has no usable name")
    return text


def _value(to: Listener, path: str, given: Any, target: Target, series: _Series) -> Any:
    """In the column's unit, or None if there is no reading."""
    rule = target.rule
    if type(given) is str and given.isdecimal() and len(given) < 19:
        given = int(given)
    if target.column.role == "counter" and type(given) is int and 0 < given < 2**62 and given != 2**32 - 1:
        if rule.scale == 1:
            return given
    elif isinstance(target.column.dtype, pl.Boolean):
        return scalars.state(given)
    elif target.column.unit == "Gb/s" and isinstance(given, str) and re.search("(?i)[a-df-z]", given):
        return scalars.gbps(given)
    try:
        return _measured(scalars.number(given), target, series)
    except ValueError as error:
        to.reject(f"{target.column.name} {error}", {"series": series.key, path: given})
        return None


def _measured(number: int | Decimal | None, target: Target, series: _Series) -> int | float | None:
    scale = target.rule.scale
    if number is None or (number == 0 and target.rule.skip_zero):
        return None
    if number < 0:
        raise ValueError("is negative")
    exact = number * (int(scale) if scale == int(scale) else Decimal(str(scale)))
    if exact >= _LARGEST:
        raise ValueError("is 2^63 - 1 or more")
    if isinstance(target.column.dtype, pl.Float64):
        return float(exact)
    value = round(exact)
    # InfiniBand's narrow counters stick at their maximum, so a flat maximum is no reading.
    return None if number == 2**32 - 1 and value == series.value and target.column.role == "counter" else value
