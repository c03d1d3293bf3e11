"""gnmic's `event` and `json` output."""

from typing import Any

from fabricscope.ingest.readers.formats import gnmi
from fabricscope.ingest.readers.metrics.paths import split_path
from fabricscope.ingest.readers.reading import InputReading


def is_event(record: dict[str, Any]) -> bool:
    return isinstance(record.get("values"), dict) or (
        "tags" in record and "fields" not in record and "timestamp" in record
    )


def joined(records: list[Any]) -> list[Any]:
    """Runs of events about one thing at one time, as one event each. Most switches send a leaf at a time."""
    events: list[Any] = []
    last, leaves = None, dict[str, Any]()
    for record in records:
        if type(record) is not dict or type(values := record.get("values")) is not dict:
            last = None
        elif (about := (record.get("timestamp"), record.get("tags"))) == last:
            leaves.update(values)
            continue
        else:
            last, leaves = about, values
        events.append(record)
    return events


def read_event(event: dict[str, Any], reading: InputReading) -> None:
    values, tags = event.get("values"), event.get("tags") or {}
    if values:
        gnmi.notification(reading, tags.get("source"), event.get("timestamp"), tags, values)
    else:
        reading.skip("deletes and empty notifications")


def is_notification(record: dict[str, Any]) -> bool:
    return "updates" in record or "sync-response" in record or ("deletes" in record and "tags" not in record)


def read_notification(notification: dict[str, Any], reading: InputReading) -> None:
    if not notification.get("updates"):
        reading.skip("deletes and empty notifications")
        return
    # Updates that share their keys are one sample.
    samples: dict[tuple[tuple[str, str], ...], dict[str, Any]] = {}
    for update in notification["updates"]:
        elements = split_path(f"{notification.get('prefix') or ''}/{update.get('Path') or update.get('path') or ''}")
        tags = tuple((f"{name}_{key}", value) for name, keys in elements for key, value in keys.items())
        path = "".join(f"/{name}" for name, _ in elements)
        for value in (update.get("values") or {}).values():
            samples.setdefault(tags, {}).update(gnmi.flatten(reading, path, value))
    for tags, values in samples.items():
        gnmi.notification(reading, notification.get("source"), notification.get("timestamp"), dict(tags), values)
