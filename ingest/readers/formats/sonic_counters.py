"""SONiC's COUNTERS_DB and port states: dumps of the database, and replies of its gNMI server."""

import re
from collections.abc import Mapping
from typing import Any

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.reading import InputReading

FIELD = re.compile(r"(SAI|EST_PORT_STAT|PFC_WD)_")
PORT_STATE = re.compile(r"/?PORT_TABLE/")

_NAME_MAPS = ("COUNTERS_PORT_NAME_MAP", "COUNTERS_QUEUE_NAME_MAP", "COUNTERS_PG_NAME_MAP")
_WATERMARKS = ("PERIODIC_WATERMARKS", "USER_WATERMARKS", "PERSISTENT_WATERMARKS")
# From the right, since an alias can hold slashes: COUNTERS/Ethernet*/Queues/Ethernet68/1:3/SAI_QUEUE_STAT_BYTES.
_ABOVE_PORT = re.compile(r".*(?:\*|(?:^|/)(?:COUNTERS|PORT_TABLE|Queues|Pfcwd|PriorityGroups|\w+_WATERMARKS))(?:/|$)")
_PORT_AND_QUEUE = re.compile(r"(.*?)(?::(\d+))?(:periodic)?")


def hashes(dump: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Fields by key, from a flat dump or from `sonic-db-dump`, which wraps them."""
    return {
        key: entry["value"] if isinstance(entry.get("value"), dict) else entry
        for key, entry in dump.items()
        if isinstance(entry, dict)
    }


def is_dump(record: dict[str, Any]) -> bool:
    return any(name in record for name in _NAME_MAPS) or any(key.startswith("COUNTERS:oid:") for key in record)


def read_dump(dump: dict[str, Any], reading: InputReading) -> None:
    tables = hashes(dump)
    if not any(name in tables for name in _NAME_MAPS):
        raise ValueError("the dump has no COUNTERS_PORT_NAME_MAP to name its objects; dump the whole database")
    device, ts_ns, silent = reading.detail("device"), _dumped_at(dump) or reading.time(), []
    # Object ids change when the switch restarts, so only this dump's own maps can name them.
    for name_map in _NAME_MAPS:
        for name, oid in tables.get(name_map, {}).items():
            port, colon, queue = name.rpartition(":")
            tags = {"port": port, "queue": queue} if colon else {"port": name}
            values = {f"sonic/{field}": value for field, value in tables.get(f"COUNTERS:{oid}", {}).items()}
            for kind in _WATERMARKS:
                values |= {f"sonic/{kind}/{field}": value for field, value in tables.get(f"{kind}:{oid}", {}).items()}
            if not values:
                silent.append(name)
            with reading.rejecting(name):
                reading.counters(device, ts_ns, tags, {k: v for k, v in values.items() if not k.endswith("_last")})
    if silent:
        reading.note(
            f"{len(silent)} ports, queues or priority groups have no counters in this dump, such as {silent[0]}."
        )


def is_reply(record: dict[str, Any]) -> bool:
    first = next(iter(record.values()), None)
    return any(FIELD.match(key) for key in (first if isinstance(first, dict) else record))


def read_reply(reply: dict[str, Any], reading: InputReading) -> None:
    """The bare value of a gNMI reply: one port's fields, or fields by port or queue."""
    leaves: dict[str, Any] = {}
    for name, value in reply.items():
        leaves |= (
            {f"{name}/{field}": leaf for field, leaf in value.items()} if isinstance(value, dict) else {name: value}
        )
    read_leaves(reading, reading.detail("device"), reading.time(), leaves)


def read_leaves(reading: InputReading, device: str, ts_ns: int, leaves: Mapping[str, Any]) -> None:
    """Paths that end in a field, with the port and queue just before it."""
    objects: dict[str, dict[str, Any]] = {}
    for path, value in leaves.items():
        above, _, field = path.rpartition("/")
        if not field.endswith("_last"):
            objects.setdefault(above, {})[field] = value
    for above, fields in objects.items():
        port, queue, periodic = _PORT_AND_QUEUE.fullmatch(_ABOVE_PORT.sub("", above).strip("/")).groups()  # type: ignore[union-attr]
        kind = _WATERMARKS[0] if periodic else next((kind for kind in _WATERMARKS if kind in above), None)
        tags = {"port": reading.detail("interface", port)} | ({"queue": queue} if queue else {})
        prefix = f"sonic/{kind}" if kind else "sonic"
        reading.counters(device, ts_ns, tags, {f"{prefix}/{field}": value for field, value in fields.items()})


def _dumped_at(dump: Mapping[str, Any]) -> int | None:
    """`sonic-db-dump` writes the time of the dump as the expiry of keys that never expire."""
    entry: dict[str, Any] = next((dump[name] for name in _NAME_MAPS if name in dump), {})
    return scalars.timestamp(entry["expireat"]) if "expireat" in entry else None
