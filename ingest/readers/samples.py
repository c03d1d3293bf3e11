"""Named counters from any tool, gathered into rows of `queues`, `ports` and `priorities`."""

import re
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import polars as pl

from fabricmodel.schema import Batch
from fabricmodel.tables import TABLES
from fabricmodel.units import HOUR, MINUTE
from ingest.readers.conversion import LARGEST, SATURATED, converted, whole_factor
from ingest.readers.paths import PathMap, Target
from ingest.readers.settings import ReaderSettings
from ingest.readers.source import LimitError
from ingest.validate import NAME_BYTES

_MOST_CACHED = 50_000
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
    heard_by: Listener | None = None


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


class Route(NamedTuple):
    """Where each value of a sample goes. All that are mapped share one row."""

    device: _Device
    table: str
    key: tuple[Any, ...]
    steps: tuple[tuple[str, Target | None, _Series | None, int, str], ...]
    """The path, its target and series, `whole_factor`, and the column."""


class Samples:
    """Remembers each series between calls, since its leaves come in separate messages."""

    def __init__(self, settings: ReaderSettings) -> None:
        self._settings = settings
        self._paths = PathMap(settings.paths)
        self._targets: dict[tuple[str, ...], dict[str, Target | None]] = {}
        self._cached = 0
        self._devices: dict[str, _Device] = {}
        self.series = 0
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
            place = _place(target, tags)
            series = device.series.get(place) or self._new_series(to, device, name, target, place)
            if series is not None and (value := _value(to, path, given, target, series)) is not None:
                if target.rule.add:
                    sums[id(series)] = series, min(LARGEST, sums.get(id(series), (series, 0))[1] + value)
                else:
                    self._offer(to, device, series, target, ts_ns, value)
        for series, value in sums.values():
            self._record(to, device, series, ts_ns, value)
        if self._settings.unchanged_after:
            self._fill_silence(device, self._settings.unchanged_after)

    def route(self, name: str, tags: Mapping[str, Any], paths: list[str]) -> Route | None:
        """For a sample that `add` has had, unless it needs more than `add_routed` does."""
        device, targets = self._devices.get(name), self._targets.get(tuple(tags), {})
        if device is None or len(set(paths)) < len(paths) or not targets.keys() >= set(paths):
            return None
        steps, rows = list[Any](), set()
        for path in map(sys.intern, paths):
            if (target := targets[path]) is None:
                steps.append((path, None, None, 0, ""))
                continue
            series = device.series.get(_place(target, tags))
            if series is None or target.rule.add:
                return None
            rows.add((target.table.name, series.key))
            steps.append((path, target, series, whole_factor(target), target.column.name))
        table, key = next(iter(rows), ("", ()))
        return Route(device, table, key, tuple(steps)) if len(rows) <= 1 else None

    def add_routed(self, to: Listener, route: Route, ts_ns: int, values: list[Any]) -> None:
        """As `add`. The usual case, a newer whole number from the same counter, is `_record` written out."""
        device, table, key, steps = route
        if ts_ns > device.clock_ns:
            device.advance(ts_ns)
        clock_ns, row = device.clock_ns, {}
        for (path, target, series, factor, column), given in zip(steps, values, strict=True):
            if series is None or target is None:
                to.unmapped(path)
            elif (
                factor
                and type(given) is int
                and series.ts_ns < ts_ns <= clock_ns
                and series.value is not None
                and series.target is target
                and given != SATURATED
                and 0 <= (value := given * factor) < LARGEST
            ):
                series.ts_ns, series.value, series.repeats = ts_ns, value, 0
                series.heard_ns, series.heard_by = clock_ns, to
                row[column] = value
            else:
                self._put_row(table, (ts_ns, *key), row)
                row = {}
                if (other := _value(to, path, given, target, series)) is not None:
                    self._offer(to, device, series, target, ts_ns, other)
        self._put_row(table, (ts_ns, *key), row)
        if self._settings.unchanged_after:
            self._fill_silence(device, self._settings.unchanged_after)

    def forget(self, source: Listener) -> None:
        """Somebody else reads that source now. Its counters have not fallen silent, so they must not be filled in."""
        for device in self._devices.values():
            for series in device.series.values():
                if series.heard_by is source:
                    series.ts_ns, series.value, series.repeats, series.heard_by = 0, None, 0, None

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
        if self.series >= self._settings.limits.series:
            raise LimitError(f"there are more than {self.series:,} series", "series")
        self.series += 1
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

    def _offer(self, to: Listener, device: _Device, series: _Series, target: Target, ts_ns: int, value: Any) -> None:
        if target.rank <= series.target.rank or series.value is None:
            if target.rank != series.target.rank:
                self._change_source(series, target)
            self._record(to, device, series, ts_ns, value)

    def _change_source(self, series: _Series, target: Target) -> None:
        """A better counter has turned up. The step from the other to it would look like an increase."""
        rows, key = self._rows[target.table.name], (series.ts_ns, *series.key)
        if key in rows:
            rows[key].pop(target.column.name, None)
            if not rows[key]:
                del rows[key]
        series.target, series.ts_ns, series.value = target, 0, None

    def _record(self, to: Listener, device: _Device, series: _Series, ts_ns: int, value: Any) -> None:
        series.heard_by = to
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

    def _put_row(self, table: str, key: tuple[Any, ...], values: dict[str, Any]) -> None:
        if values:
            self._rows[table].setdefault(key, values).update(values)
            self.waiting += len(values)


def _place(target: Target, tags: Mapping[str, Any]) -> _Place:
    return tags[target.port_tag], tags[target.queue_tag] if target.queue_tag else target.queue, target.rule.column


def _value(to: Listener, path: str, given: Any, target: Target, series: _Series) -> Any:
    try:
        return converted(given, target, series.value)
    except ValueError as error:
        to.reject(f"{target.column.name} {error}", {"series": series.key, path: given})
        return None


def _name(value: object, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(text.encode()) <= NAME_BYTES:
        raise ValueError(f"the {what} has no usable name")
    return text
