"""Telegraf's JSON and line protocol, from its gNMI, ethtool and infiniband inputs."""

import re
from functools import lru_cache
from typing import Any

from fabricscope.ingest.readers.formats import gnmi
from fabricscope.ingest.readers.metrics.paths import plain, split_path
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_NAME = r"(?:[^\\, =]|\\.)++"
_VALUE = r'(?:"(?:[^"\\]|\\.)*+"|[^", ]++)'
_LINE = re.compile(
    rf"((?:[^\\, #]|\\.)++)((?:,{_NAME}=(?:[^\\, ]|\\.)*+)*+) +({_NAME}={_VALUE}(?:,{_NAME}={_VALUE})*+)(?: +(-?\d+))?"
)
_TAG = re.compile(rf",({_NAME})=((?:[^\\, ]|\\.)*+)")
_FIELD = re.compile(rf"({_NAME})=({_VALUE})")
# `telegraf --test` puts `> ` before each metric, among its own log's lines and the shell's.
_OWN_LOG = re.compile(r"(?:\d{4}\S+ (?:\S+ )?)?[DIWE]! |\* Plugin: |(?:\S+@[^$#]*)?[$#] ")
_FLAGS = {"t": True, "true": True, "f": False, "false": False}


def is_metric(record: dict[str, Any]) -> bool:
    return isinstance(record.get("fields"), dict) or isinstance(record.get("metrics"), list)


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    for metric in record.get("metrics", [record]):
        with reading.rejecting(metric):
            _metric(reading, metric.get("name"), metric.get("tags") or {}, metric["fields"], metric.get("timestamp"))


def is_line_protocol(source: Source) -> bool:
    lines = list(filter(None, map(_without_chatter, source.head.split("\n", 200)[:200])))[:20]
    return (
        2 * sum(bool((match := _LINE.fullmatch(line)) and (match[2] or match[4])) for line in lines) >= len(lines) > 0
    )


def is_line(line: str) -> bool:
    """With tags or a time, which `export NAME=value` in a log lacks."""
    return bool((match := _LINE.fullmatch(line.strip())) and (match[2] or match[4]))


def read_lines(source: Source, reading: InputReading) -> None:
    for reading.position, line in source.lines():
        read_line(line, reading)


def read_line(line: str, reading: InputReading) -> None:
    if line := _without_chatter(line):
        with reading.rejecting(line):
            name, tags, fields, stamp = parse_line(line)
            # The timestamp comes last, so among lines that have one, a line without was cut short.
            if stamp is None and reading.path and reading.position > 1 and "time" not in reading.given:
                raise ValueError("the line has no timestamp")
            _metric(reading, name, tags, fields, stamp)


def _without_chatter(line: str) -> str:
    line = line.strip()
    return "" if line.startswith("#") or _OWN_LOG.match(line) else line.removeprefix("> ")


def parse_line(line: str) -> tuple[str, dict[str, str], dict[str, Any], int | None]:
    """Measurement, tags, fields and timestamp."""
    match = _LINE.fullmatch(line)
    if match is None:
        raise ValueError("neither JSON nor line protocol")
    tags = {_unescaped(key): _unescaped(value) for key, value in _TAG.findall(match[2])}
    fields = {_unescaped(key): _field(value) for key, value in _FIELD.findall(match[3])}
    return _unescaped(match[1]), tags, fields, int(match[4]) if match[4] else None


def _unescaped(text: str) -> str:
    return re.sub(r'\\([, ="\\])', r"\1", text) if "\\" in text else text


def _field(text: str) -> str | bool:
    if text[0] == '"':
        return _unescaped(text[1:-1])
    return text[:-1] if text[-1] in "iu" else _FLAGS.get(text.lower(), text)


def _metric(reading: InputReading, name: object, tags: dict[str, Any], fields: dict[str, Any], stamp: object) -> None:
    if "source" not in tags and name in ("ethtool", "infiniband"):
        # Only these inputs describe the machine that Telegraf runs on. For gNMI, `host` is the collector.
        port, space = (
            (tags["interface"], "ethtool") if name == "ethtool" else (f"{tags['device']}:{tags['port']}", "rdma")
        )
        values = {f"{space}/{key}": value for key, value in fields.items()}
        reading.counters(reading.detail("device", tags.get("host")), reading.time(stamp), {"port": port}, values)
    elif fields.get("operation") == "delete":
        reading.skip("deletes and empty notifications")
    elif tags.keys() <= {"host"} and "device" not in reading.given:
        for key in fields:
            reading.unmapped(key)
    else:
        if "name" not in tags and isinstance(fields.get("name"), str):
            tags = tags | {"name": fields["name"].strip('"')}
        prefix = tags.get("path") or ""
        values = {full_path(prefix, key): value for key, value in fields.items()}
        gnmi.notification(reading, tags.get("source"), stamp, tags, values)


@lru_cache(maxsize=65536)
def full_path(prefix: str, field: str) -> str:
    """The `path` tag and the field's name may overlap, or leave a gap."""
    above = [name for name, _ in split_path(prefix)]
    below = [plain(name) for name, _ in split_path(field)]
    start = next(at for at in range(len(above) + 1) if list(map(plain, above[at:])) == below[: len(above) - at])
    return "/".join([*([""] if above else []), *above[:start], field.lstrip("/")])
