"""Named counters from any tool, gathered into rows of `queues`, `ports` and `priorities`."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fabricscope.ingest.readers.metrics.conversion import LARGEST, converted
from fabricscope.ingest.readers.metrics.instances import Instances
from fabricscope.ingest.readers.metrics.paths import PathMap, Target
from fabricscope.ingest.readers.metrics.sample_rows import Key, SampleRows, as_integer
from fabricscope.ingest.readers.metrics.series_state import (
    COLLISION,
    NO_SERIES,
    OLD_STAMP,
    Routed,
    State,
    compiled_recorder,
    record,
    sweep_is_due,
)
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.readers.source import LimitError
from fabricscope.ingest.validation.rows import NAME_BYTES
from fabricscope.model.tables import GPUS
from fabricscope.model.units import HOUR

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
    serial: int

    def reject(self, reason: str, payload: object = None) -> None: ...
    def unmapped(self, name: str) -> None: ...
    def note(self, text: str) -> None: ...


@dataclass(slots=True)
class _Device:
    number: int
    series: dict[_Place, int] = field(default_factory=dict)
    leaps: deque[int] = field(default_factory=lambda: deque(maxlen=8))


class Samples:
    """Remembers each series between calls, since its leaves come in separate messages."""

    def __init__(self, settings: ReaderSettings) -> None:
        self._settings, self._interval_ns = settings, settings.unchanged_after or 0
        self._paths = PathMap(settings.paths)
        self._targets: dict[tuple[str, ...], dict[str, Target | None]] = {}
        self._cached = 0
        self._state = State.empty()
        self._devices: dict[str, _Device] = {}
        self._numbered = [_Device(self._state.add_device())]
        """The last is spare. It goes to the next name that gets a series, so other names cost no memory."""
        self._instances: dict[int, Instances] = {}
        self.rows = SampleRows()

    @property
    def series(self) -> int:
        return len(self._state.rank)

    def add(self, to: Listener, name: str, ts_ns: int, tags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """One sample of the device `name`. The tags say which port and queue."""
        device, state = self._devices.get(name) or self._spare_device(), self._state
        if ts_ns > state.clock_ns[device.number]:
            self._advance(device, ts_ns)
        targets = self._targets.get(tag_names := tuple(tags))
        if targets is None:
            targets = self._targets[tag_names] = {}
        sums: dict[int, tuple[Target, Any]] = {}
        keys: dict[tuple[Any, ...], Key] = {}
        for path, given in values.items():
            target = targets[path] if path in targets else self._learn(path, tag_names, targets)
            if target is None:
                to.unmapped(path)
                continue
            if (series := device.series.get(place := _place(target, tags))) is None:
                series = self._new_series(to, device, name, target, place, keys)
            if series is None or (value := self._value(to, path, given, target, series)) is None:
                continue
            if target.rule.add:
                sums[series] = target, min(LARGEST, sums.get(series, (target, 0))[1] + value)
            elif target.rank <= state.rank[series] or not state.known[series]:
                self._use_source(series, target)
                if target.instance_tags:
                    self._record_instance(to, device, series, ts_ns, target, tags, value)
                else:
                    self._record(to, device, series, ts_ns, as_integer(value, target.column))
        for series, (target, value) in sums.items():
            self._record(to, device, series, ts_ns, as_integer(value, target.column))
        if self._interval_ns and sweep_is_due(state, device.number, self._interval_ns):
            self._fill_silence(device)

    def route(
        self, name: str, tags: Mapping[str, Any], paths: list[str]
    ) -> tuple[int, list[tuple[Target | None, int]]] | None:
        """For a sample that `add` has had: its device, and each path's target and series. None if it needs `add`."""
        device, targets = self._devices.get(name), self._targets.get(tuple(tags), {})
        if device is None or len(distinct := set(paths)) < len(paths) or not targets.keys() >= distinct:
            return None
        steps: list[tuple[Target | None, int]] = []
        for target in map(targets.__getitem__, paths):
            series = device.series.get(_place(target, tags)) if target else NO_SERIES
            if series is None or (target and (target.rule.add or target.instance_tags)):
                return None
            steps.append((target, series))
        return device.number, steps

    def add_routed(self, to: Listener, routed: Routed, start: int, stop: int) -> int:
        """As `add`, for these samples. Returns where it stopped: at `stop`, or before a message that needs `add`."""
        log, sweep = np.empty((routed.first_value[stop] - routed.first_value[start], 3), np.int64), True
        while sweep:
            start, logged, noticed, sweep = compiled_recorder()(
                self._state.views(), routed, start, stop, to.serial, self._interval_ns, log
            )
            self.rows.put_all(log[:logged])
            _note(to, noticed)
            if sweep:
                self._fill_silence(self._numbered[routed.devices[start - 1]])
        return start

    def forget(self, source: Listener) -> None:
        """Somebody else reads that source now. Its counters have not fallen silent, so they must not be filled in."""
        for series in np.flatnonzero(np.array(self._state.heard_by) == source.serial).tolist():
            self._state.clear(series)

    def _spare_device(self) -> _Device:
        device, state = self._numbered[-1], self._state
        state.clock_ns[-1] = state.swept_ns[-1] = 0
        device.leaps.clear()
        return device

    def _advance(self, device: _Device, ts_ns: int) -> None:
        """A leap needs a second timestamp near it, so that one absurd timestamp moves nothing."""
        clocks_ns = self._state.clock_ns
        if ts_ns - clocks_ns[device.number] <= HOUR or any(0 < abs(ts_ns - leap) <= HOUR for leap in device.leaps):
            clocks_ns[device.number] = ts_ns
        elif ts_ns not in device.leaps:
            device.leaps.append(ts_ns)

    def _learn(self, path: str, tags: tuple[str, ...], targets: dict[str, Target | None]) -> Target | None:
        self._cached += 1
        if self._cached > _MOST_CACHED:
            self._targets, self._cached = {}, 0
        targets[path] = self._paths.find(path, tags) if len(path) <= NAME_BYTES else None
        return targets[path]

    def _new_series(
        self, to: Listener, device: _Device, name: str, target: Target, place: _Place, keys: dict[tuple[Any, ...], Key]
    ) -> int | None:
        """`keys` holds those of this sample's other new series, which mostly share one."""
        port, queue, _ = place
        if (key := keys.get(spelling := (target.port_tag, target.queue_tag, target.queue))) is None:
            part = _name(port, target.table.keys[2])
            key = (_name(name, "device"), _gpu_number(part) if target.table.name == GPUS.name else part)
            if queue is not None or target.queue_tag:
                number = self._queue_number(str(queue))
                if number is None:
                    to.unmapped(f"queue {queue} (give its number in readers.aliases.queues)")
                    return None
                key = (key[0], key[1], number)
            keys[spelling] = key
        if self.series >= self._settings.limits.series:
            raise LimitError(f"there are more than {self.series:,} series", "series")
        if name not in self._devices:
            self._devices[name] = device
            self._numbered.append(_Device(self._state.add_device()))
        self.rows.add_series(target.table, key, target.column)
        series = device.series[place] = self._state.add_series(target.rank)
        return series

    def _queue_number(self, name: str) -> int | None:
        if name in self._settings.aliases.queues:
            return self._settings.aliases.queues[name]
        match = _QUEUE_NAME.fullmatch(name[:100])
        if match is None:
            return None
        number = int(match["number"])
        return number + _MULTICAST_FROM if match["multicast"] and number < _MULTICAST_FROM else number

    def _value(self, to: Listener, path: str, given: Any, target: Target, series: int) -> Any:
        try:
            return converted(given, target, self._state.value[series] if self._state.known[series] else None)
        except ValueError as error:
            to.reject(f"{target.column.name} {error}", {"series": self.rows.key(series), path: given})
            return None

    def _use_source(self, series: int, target: Target) -> None:
        """When a better counter turns up, the step from the other to it must not look like an increase."""
        if target.rank == self._state.rank[series]:
            return
        if self._state.known[series]:
            self.rows.withdraw(series, self._state.ts_ns[series])
        self._state.clear(series)
        self._instances.pop(series, None)
        self._state.rank[series] = target.rank

    def _record_instance(
        self,
        to: Listener,
        device: _Device,
        series: int,
        ts_ns: int,
        target: Target,
        tags: Mapping[str, Any],
        value: Any,
    ) -> None:
        instances = self._instances.setdefault(series, Instances(target.column.role == "counter"))
        if instances.add(
            tuple(str(tags[tag]) for tag in target.instance_tags), ts_ns, as_integer(value, target.column)
        ):
            self._record(to, device, series, instances.ts_ns, instances.value)
        else:
            self._state.value[series] = instances.value
            self.rows.put(series, instances.ts_ns, instances.value)

    def _record(self, to: Listener, device: _Device, series: int, ts_ns: int, value: int) -> None:
        self._state.heard_by[series] = to.serial
        ts_ns, noticed = record(self._state, device.number, series, ts_ns, value, self._interval_ns)
        self.rows.put(series, ts_ns, value)
        if noticed:
            _note(to, noticed)

    def _fill_silence(self, device: _Device) -> None:
        """While the device is heard, a counter that it leaves out has not changed. It lags a poll, for reordering."""
        state = self._state
        at_ns = state.swept_ns[device.number] = state.clock_ns[device.number] - self._interval_ns
        silent_by_ns = at_ns - self._interval_ns // 2
        for series in device.series.values():
            if state.known[series] and max(state.ts_ns[series], state.filled_ns[series]) <= silent_by_ns:
                state.filled_ns[series] = at_ns
                self.rows.put(series, at_ns, state.value[series])


def _note(to: Listener, noticed: int) -> None:
    for flag, text in ((OLD_STAMP, _OLD_STAMPS), (COLLISION, _COLLISION)):
        if noticed & flag:
            to.note(text)


def _place(target: Target, tags: Mapping[str, Any]) -> _Place:
    return tags[target.port_tag], tags[target.queue_tag] if target.queue_tag else target.queue, target.rule.column


def _gpu_number(name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", name):
        raise ValueError("the gpu has no number")
    return int(name)


def _name(value: object, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(text.encode()) <= NAME_BYTES:
        raise ValueError(f"the {what} has no usable name")
    return text
