"""What gnmic and Telegraf have in common: gNMI leaves, whose lists may have positions in place of keys."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.formats import lldp, sonic_counters, transceivers
from fabricscope.ingest.readers.json_text import too_deep
from fabricscope.ingest.readers.metrics.paths import plain, split_path
from fabricscope.ingest.readers.reading import InputReading

# gnmic writes `queue.0/name`, and Telegraf `queue/0/name`.
_POSITION = re.compile(r"([\w:-]+)[./]\d+(?=/)")
_LIST_KEYS = ("name", "index", "id", "interface_id", "priority", "queue_name", "queue_number")
_PLAIN, _LISTED, _SONIC, _LLDP, _LANZ, _TRANSCEIVER = range(6)


def notification(
    reading: InputReading, source: object, stamp: object, tags: dict[str, Any], values: dict[str, Any]
) -> None:
    """Leaves by path, with the keys of their lists as tags."""
    device = reading.detail("device", without_port(source) if isinstance(source, str) else None)
    ts_ns = reading.time(stamp)
    if not any(map(_kind, values)):
        reading.counters(device, ts_ns, tags, values)
        return
    kinds: dict[int, dict[str, Any]] = {}
    for path, value in values.items():
        kinds.setdefault(_kind(path), {})[path] = value
    sonic_counters.read_leaves(reading, device, ts_ns, kinds.pop(_SONIC, {}))
    if _LANZ in kinds:
        reading.session.collector(_Lanz).add(reading, device, ts_ns, kinds.pop(_LANZ))
    for keys, leaves in _keyed({path: value for part in kinds.values() for path, value in part.items()}):
        neighbour = {path: leaves.pop(path) for path in list(leaves) if _kind(path) == _LLDP}
        if neighbour:
            reading.session.collector(lldp.Neighbours).add(reading, device, tags | keys, neighbour)
        if optics := {path: leaves.pop(path) for path in list(leaves) if _kind(path) == _TRANSCEIVER}:
            transceivers.read_leaves(reading, device, ts_ns, tags | keys, optics)
        reading.counters(device, ts_ns, tags | keys, leaves)


def flatten(reading: InputReading, path: str, value: Any, depth: int = 0) -> dict[str, Any]:
    """A JSON value as leaves, spelled as gnmic's events are."""
    if depth > reading.settings.limits.nesting:
        raise too_deep(reading)
    if isinstance(value, dict):
        children = [(f"{path}/{name}", child) for name, child in value.items()]
    elif isinstance(value, list) and value and isinstance(value[0], dict | list):
        children = [(f"{path}.{position}", child) for position, child in enumerate(value)]
    else:
        return {path: value}
    return {key: leaf for name, child in children for key, leaf in flatten(reading, name, child, depth + 1).items()}


@lru_cache(maxsize=65536)
def without_port(source: str) -> str:
    match = re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+):\d+", source)
    return (match[1] or match[2]) if match else source


@lru_cache(maxsize=65536)
def _kind(path: str) -> int:
    lower = plain(path)
    if sonic_counters.FIELD.match(path.rpartition("/")[2]) or sonic_counters.PORT_STATE.match(path):
        return _SONIC
    if "congestionrecord" in lower or "configrecord/segmentsize" in lower:
        return _LANZ
    if _POSITION.search(path):
        return _LISTED
    if transceivers.column_of(path):
        return _TRANSCEIVER
    return _LLDP if lldp.is_leaf(lower) else _PLAIN


def _keyed(values: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The leaves of each list entry, with the keys found among its own leaves. Position 0 need not be queue 0."""
    entries: dict[tuple[str, ...], dict[str, Any]] = {}
    keys: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        positions = list(_POSITION.finditer(path))
        entries.setdefault(tuple(path[: match.end()] for match in positions), {})[_POSITION.sub(r"\1", path)] = value
        if positions:
            below = [plain(name) for name, _ in split_path(path[positions[-1].end() :])]
            if below and below[-1] in _LIST_KEYS and below[:-1] in ([], ["state"], ["config"]):
                name = plain(positions[-1][1].rpartition(":")[2])
                keys.setdefault(path[: positions[-1].end()], {})[f"{name}_{below[-1]}"] = value
    for lists, leaves in entries.items():
        yield {tag: value for entry in lists for tag, value in keys.get(entry, {}).items()}, leaves


class _Lanz:
    """Arista's queue lengths, in segments whose size comes in a record of its own, before or after."""

    def __init__(self) -> None:
        self._segment_bytes: dict[str, int] = {}
        self._waiting: list[tuple[InputReading, str, int, dict[str, Any], int]] = []

    def add(self, reading: InputReading, device: str, ts_ns: int, leaves: Mapping[str, Any]) -> None:
        record = {path.rpartition("/")[2].lower(): value for path, value in leaves.items()}
        if "segmentsize" in record:
            self._segment_bytes[device] = int(record["segmentsize"])
        elif "queuesize" in record and record.get("intfname"):
            at_ns = scalars.timestamp(record["timestamp"]) if record.get("timestamp") else ts_ns
            tags = {"port": str(record["intfname"]), "queue": int(record["trafficclass"])}
            self._waiting.append((reading, device, at_ns, tags, int(record["queuesize"])))

    def finish(self) -> None:
        waiting, self._waiting = self._waiting, []
        for reading, device, ts_ns, tags, segments in waiting:
            if device not in self._segment_bytes:
                reading.skip("LANZ records without the segment size; subscribe to LANZ/config too")
                continue
            with reading.rejecting(tags):
                reading.counters(device, ts_ns, tags, {"lanz/queue_bytes": segments * self._segment_bytes[device]})
                reading.flush()
