"""`mlxlink`, as text or JSON: one port's state, speed, physical error counters and transceiver."""

import re
from collections.abc import Mapping
from typing import Any

from fabricscope.ingest.readers.formats.ibnetdiscover import LANE_GBPS
from fabricscope.ingest.readers.formats.terminal import FROM_HOST, Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.tables import TRANSCEIVERS

_SECTIONS = ("Operational Info", "Physical Counters and BER Info", "Module Info")
_MODULE = {
    "Rx Power Current [dBm]": "rx_power_dbm",
    "Tx Power Current [dBm]": "tx_power_dbm",
    "Temperature [C]": "temperature_c",
    "Vendor Serial Number": "serial",
}
_COUNTERS = ("Effective Physical Errors", "Raw Physical Errors Per Lane", "Link Down Counter")
_NAMES = "|".join(map(re.escape, (*_COUNTERS, *_MODULE)))
_FIELD = re.compile(rf"{FROM_HOST}\s*(?P<name>State|Speed|Width|{_NAMES})\s+: *(?P<value>\S.*)")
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
                _report(reading, device, port, transcript.time(), known)


def is_json(record: dict[str, Any]) -> bool:
    output = record["result"].get("output") if isinstance(record.get("result"), dict) else None
    return isinstance(output, dict) and any(title in output for title in _SECTIONS)


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    output = record["result"]["output"]
    fields = {
        name: ",".join(map(str, value.get("values", ()))) if isinstance(value, dict) else str(value)
        for title in _SECTIONS
        for name, value in output.get(title, {}).items()
    }
    _report(reading, reading.detail("device"), _port_name(reading.detail("interface")), reading.time(), fields)


def _report(reading: InputReading, device: str, port: str, ts_ns: int, fields: Mapping[str, str]) -> None:
    if values := _values(fields):
        reading.counters(device, ts_ns, {"port": port}, values)
    module: dict[str, str | float] = {}
    for name in fields.keys() & _MODULE.keys():
        # A figure for each lane, and then the module's own limits: `0.8,-14.2 [-11.1..4.0]`.
        text = fields[name].partition("[")[0].strip()
        if known := [lane for lane in text.split(",") if lane not in ("", "N/A")]:
            module[_MODULE[name]] = text if _MODULE[name] == "serial" else min(map(float, known))
    if module:
        reading.row(TRANSCEIVERS, ts_ns=ts_ns, device=device, port=port, **module)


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
