"""`mlxlink`, as text or JSON: one port's state, speed and physical error counters."""

import re
from collections.abc import Mapping
from typing import Any

from fabricscope.ingest.readers.formats.ibnetdiscover import LANE_GBPS
from fabricscope.ingest.readers.formats.terminal import FROM_HOST, Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_SECTIONS = ("Operational Info", "Physical Counters and BER Info")
_COUNTERS = ("Effective Physical Errors", "Raw Physical Errors Per Lane", "Link Down Counter")
_FIELD = re.compile(rf"{FROM_HOST}\s*(?P<name>State|Speed|Width|{'|'.join(_COUNTERS)})\s+: *(?P<value>\S.*)")
_TARGET = re.compile(r"m(?:lx|st)link\b.*? (?:-d|--device)[ =]+(?:\S*/)?([\w:.-]+)(?!\S)")
_PORT = re.compile(r" (?:-p|--port)[ =]+([\d/]+)")
# What a loop over adapters echoes before each.
_LABEL = re.compile(rf"{FROM_HOST}[^:]{{0,40}}?(?:: *)?\b(?P<adapter>mlx\d_\w+|mt\d+_pciconf[\d.]+)\W{{0,40}}")


def recognises(source: Source) -> bool:
    return source.head.lstrip()[:1] != "{" and any(title in source.head for title in (*_SECTIONS, _COUNTERS[0]))


def read(source: Source, reading: InputReading) -> None:
    transcript, labels, seen = Transcript(reading), dict[str | None, str](), dict[str | None, dict[str, str]]()
    for line in transcript.lines(source):
        if label := _LABEL.fullmatch(line):
            labels[label["host"]] = label["adapter"]
        elif match := _FIELD.fullmatch(line):
            host, name = match["host"], match["name"]
            fields = seen.setdefault(host, {})
            fields[name] = match["value"]
            target, number = _TARGET.search(transcript.command), _PORT.search(transcript.command)
            adapter = reading.detail("interface", target[1] if target else labels.get(host))
            # Over the subnet, the target is the switch.
            device = adapter if adapter.startswith(("lid-", "SW_")) else host or transcript.device()
            port = number[1] if number and not adapter.startswith("mlx") else _port_name(adapter)
            # The width follows the speed, and is nothing without it.
            known = {"Speed": fields.pop("Speed", ""), name: fields[name]} if name == "Width" else {name: fields[name]}
            with reading.rejecting(line):
                reading.counters(device, transcript.time(), {"port": port}, _values(known))


def is_json(record: dict[str, Any]) -> bool:
    output = record["result"].get("output") if isinstance(record.get("result"), dict) else None
    return isinstance(output, dict) and any(title in output for title in _SECTIONS)


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    output = record["result"]["output"]
    fields = {
        name: ",".join(map(str, value["values"])) if isinstance(value, dict) else str(value)
        for title in _SECTIONS
        for name, value in output.get(title, {}).items()
    }
    tags = {"port": _port_name(reading.detail("interface"))}
    reading.counters(reading.detail("device"), reading.time(), tags, _values(fields))


def _port_name(adapter: str) -> str:
    """As sysfs names it."""
    return f"{adapter}:1" if re.fullmatch(r"mlx\d_\w+", adapter) else adapter


def _values(fields: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {name: fields[name] for name in _COUNTERS if name in fields}
    if (lanes := values.get("Raw Physical Errors Per Lane", "N/A")) != "N/A":
        values["Raw Physical Errors Per Lane"] = sum(int(count) for count in lanes.split(","))
    if fields.get("State", "N/A") != "N/A":
        values["State"] = "up" if fields["State"] == "Active" else "down"
    speed, width = fields.get("Speed", "").removeprefix("IB-"), fields.get("Width", "").removesuffix("x")
    if speed in LANE_GBPS and width.isdecimal():
        values["Speed"] = LANE_GBPS[speed] * int(width)
    elif ethernet := re.match(r"\d+G", speed):
        values["Speed"] = ethernet[0]
    return {f"mlxlink/{name}": value for name, value in values.items()}
