"""Named counters from any tool, gathered into rows of `queues`, `ports` and `priorities`."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

from fabricscope.ingest.readers.metrics.conversion import LARGEST, converted
from fabricscope.ingest.readers.metrics.instances import Instances
from fabricscope.ingest.readers.metrics.paths import PathMap, Target, queue_number
from fabricscope.ingest.readers.metrics.sample_rows import Key, SampleRows, as_integer
from fabricscope.ingest.readers.metrics.series_state import Device, Place, Series
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.readers.source import LimitError
from fabricscope.ingest.validation.rows import NAME_BYTES
from fabricscope.model.tables import GPUS

_MOST_CACHED = 50_000


Tags = Mapping[str, Any]


class Listener(Protocol):
    serial: int

    def reject(self, reason: str, payload: object = None) -> None: ...
    def unmapped(self, name: str) -> None: ...
    def note(self, text: str) -> None: ...


class Samples:
    """Remembers each series between calls, since its leaves come in separate messages."""

    def __init__(self, settings: ReaderSettings) -> None:
        self._settings, self._interval_ns = settings, settings.unchanged_after or 0
        self._paths = PathMap(settings.paths)
        self._targets: dict[tuple[str, ...], dict[str, Target | None]] = {}
        self._cached = 0
        self._devices: dict[str, Device] = {}
        self._series_count = 0
        self.rows = SampleRows()

    def add(self, to: Listener, name: str, ts_ns: int, tags: Tags, values: Mapping[str, Any]) -> None:
        """One sample of the device `name`. The tags say which port and queue."""
        # A device is kept only once it has a series, so other names cost no memory.
        device = self._devices.get(name) or Device(self._interval_ns)
        if ts_ns > device.clock_ns:
            device.advance(ts_ns)
        targets = self._targets.get(tag_names := tuple(tags))
        if targets is None:
            targets = self._targets[tag_names] = {}
        sums: dict[Place, Any] = {}
        keys: dict[tuple[Any, ...], Key] = {}
        for path, given in values.items():
            target = targets[path] if path in targets else self._learn(path, tag_names, targets)
            if target is None:
                to.unmapped(path)
                continue
            rule = target.rule
            place = tags[target.port_tag], tags[target.queue_tag] if target.queue_tag else target.queue, rule.column
            series = device.series.get(place) or self._new_series(to, device, name, target, place, keys)
            try:
                if series is None or (value := converted(given, target, series.value)) is None:
                    continue
            except ValueError as error:
                key = self.rows.key(device.series[place].number)
                to.reject(f"{target.column.name} {error}", {"series": key, path: given})
                continue
            if rule.add:
                sums[place] = min(LARGEST, sums.get(place, 0) + value)
            elif target.rank == series.rank or self._takes_over(series, target):
                if target.instance_tags:
                    self._record_instance(to, device, series, ts_ns, target, tags, as_integer(value))
                else:
                    self._record(to, device, series, ts_ns, as_integer(value))
        for place, value in sums.items():
            self._record(to, device, device.series[place], ts_ns, as_integer(value))
        for unchanged in device.unchanged() if self._interval_ns else ():
            self.rows.put(*unchanged)

    def forget(self, source: Listener) -> None:
        """Somebody else reads that source now. Its counters have not fallen silent, so they must not be filled in."""
        for device in self._devices.values():
            for series in device.series.values():
                if series.heard_by == source.serial:
                    series.clear()

    def _learn(self, path: str, tags: tuple[str, ...], targets: dict[str, Target | None]) -> Target | None:
        self._cached += 1
        if self._cached > _MOST_CACHED:
            self._targets, self._cached = {}, 0
        targets[path] = self._paths.find(path, tags) if len(path) <= NAME_BYTES else None
        return targets[path]

    def _new_series(
        self, to: Listener, device: Device, name: str, target: Target, place: Place, keys: dict[tuple[Any, ...], Key]
    ) -> Series | None:
        """`keys` holds those of this sample's other new series, which mostly share one."""
        port, queue, _ = place
        if (key := keys.get(spelling := (target.port_tag, target.queue_tag, target.queue))) is None:
            part = _name(port, target.table.keys[2])
            key = (_name(name, "device"), _gpu_number(part) if target.table.name == GPUS.name else part)
            if queue is not None or target.queue_tag:
                number = queue_number(str(queue), self._settings.aliases)
                if number is None:
                    to.unmapped(f"queue {queue} (give its number in readers.aliases.queues)")
                    return None
                key = (key[0], key[1], number)
            keys[spelling] = key
        if self._series_count >= self._settings.limits.series:
            raise LimitError(f"there are more than {self._series_count:,} series", "series")
        self.rows.add_series(target.table, key, target.column)
        series = device.series[place] = Series(self._series_count, target.rank)
        self._devices[name], self._series_count = device, self._series_count + 1
        return series

    def _takes_over(self, series: Series, target: Target) -> bool:
        """When a better counter turns up, the step from the other to it must not look like an increase."""
        if series.value is not None:
            if target.rank > series.rank:
                return False
            self.rows.withdraw(series.number, series.ts_ns)
        series.clear()
        series.rank, series.instances = target.rank, None
        return True

    def _record_instance(
        self, to: Listener, device: Device, series: Series, ts_ns: int, target: Target, tags: Tags, value: int
    ) -> None:
        instances = series.instances = series.instances or Instances(target.column.role == "counter")
        if instances.add(tuple(str(tags[tag]) for tag in target.instance_tags), ts_ns, value):
            self._record(to, device, series, instances.ts_ns, instances.value)
        else:
            series.value = instances.value
            self.rows.put(series.number, instances.ts_ns, instances.value)

    def _record(self, to: Listener, device: Device, series: Series, ts_ns: int, value: int) -> None:
        series.heard_by = to.serial
        ts_ns, note = device.record(series, ts_ns, value)
        self.rows.put(series.number, ts_ns, value)
        if note:
            to.note(note)


def _gpu_number(name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", name):
        raise ValueError("the gpu has no number")
    return int(name)


def _name(value: object, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(text.encode()) <= NAME_BYTES:
        raise ValueError(f"the {what} has no usable name")
    return text
