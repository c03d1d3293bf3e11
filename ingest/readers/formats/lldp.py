"""Links from LLDP: gNMI leaves, the tables of SONiC and Arista, and `lldpctl`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fabricscope.ingest.readers.formats.terminal import Transcript, ruled_tables, titles_in
from fabricscope.ingest.readers.metrics.paths import plain
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import LimitError, Source
from fabricscope.model.tables import LINKS

MANAGEMENT_PORT = re.compile(r"(?i)(mgmt|management|ma|fxp|em|re\d:mgmt)[-\d/]*")

_LEAVES = {"system_name": "name", "port_id": "id", "port_description": "description"}
_COLUMNS = {
    "localport": "local",
    "port": "local",
    "remotedevice": "name",
    "neighbor device id": "name",
    "remoteportid": "id",
    "neighbor port id": "id",
    "remoteportdescr": "description",
}
_HEADERS = ("localport remotedevice", "port neighbor device id")
_DETAIL = re.compile(r"^\s*(Interface|SysName|PortID|PortDescr): +(.*)", re.MULTILINE)
_DETAILS = {"Interface": "local", "SysName": "name", "PortID": "id", "PortDescr": "description"}
_MAC = re.compile(r"(?i)([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|([0-9a-f]{4}\.){2}[0-9a-f]{4}")


def recognises(source: Source) -> bool:
    detailed = {"Interface", "PortID"} <= {label for label, _ in _DETAIL.findall(source.head)}
    return detailed or any(titles.startswith(_HEADERS) for titles in titles_in(source))


def read(source: Source, reading: InputReading) -> None:
    transcript = Transcript(reading)
    for table in ruled_tables(transcript, source):
        for reading.position, cells in table.rows if " ".join(table.titles).startswith(_HEADERS) else ():
            _link(reading, transcript.device(), {_COLUMNS.get(title, title): cell for title, cell in cells.items()})
    transcript, switch = Transcript(reading), bool(re.search(r"Interface: +(swp|Ethernet)", source.head))
    for neighbour in _detailed(transcript, source):
        _link(reading, transcript.device(), neighbour, switch)


def is_leaf(path: str) -> bool:
    """Of a path in lower case with underscores. Telegraf may have left only its last element."""
    above, _, leaf = path.rpartition("/")
    return leaf.rpartition(":")[2] in _LEAVES and ("neighbor" in above or above in ("", "state"))


class Neighbours:
    """Gathers each neighbour's leaves, which come one to a message."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, str], dict[str, str]] = {}
        self._changed: dict[tuple[str, str, str], InputReading] = {}

    def add(self, reading: InputReading, device: str, tags: Mapping[str, Any], leaves: Mapping[str, Any]) -> None:
        key = device, str(tags.get("interface_name") or tags["name"]), str(tags.get("neighbor_id", tags.get("id")))
        if key not in self._known and len(self._known) >= reading.settings.limits.series:
            raise LimitError(f"there are more than {len(self._known):,} LLDP neighbours", "series")
        known = self._known.setdefault(key, {"local": key[1]})
        for path, value in leaves.items():
            field = _LEAVES[plain(re.split("[/:]", path)[-1])]
            if isinstance(value, str | int) and known.get(field) != str(value):
                known[field], self._changed[key] = str(value), reading

    def finish(self) -> None:
        changed, self._changed = self._changed, {}
        for key, reading in changed.items():
            _link(reading, key[0], self._known[key])
        for reading in set(changed.values()):
            reading.flush()


def _detailed(transcript: Transcript, source: Source) -> Iterator[dict[str, str]]:
    neighbour: dict[str, str] = {}
    for line in transcript.lines(source):
        match = _DETAIL.match(line)
        if neighbour and (not line or (match and match[1] == "Interface")):
            yield neighbour
            neighbour = {}
        if match and (neighbour or match[1] == "Interface"):
            text = match[2].partition(",")[0] if match[1] == "Interface" else match[2]
            neighbour[_DETAILS[match[1]]] = (
                re.sub("^(ifname|mac|local|ifalias) ", "", text) if match[1] == "PortID" else text
            )


def _link(reading: InputReading, device: str, neighbour: Mapping[str, str], switch: bool = True) -> None:
    """`eth0` is a switch's management port, but may be a server's data port."""
    local, name, port, description = (neighbour.get(key, "") for key in ("local", "name", "id", "description"))
    # A server gives its MAC as the port's id and its interface as the description. A switch's description is free text.
    if (_MAC.fullmatch(port) or port.isdigit()) and re.fullmatch(r"[A-Za-z][\w./-]*", description):
        port = description
    if not (local and name and port):
        reading.skip("neighbours without a name or port")
    elif MANAGEMENT_PORT.fullmatch(local) or MANAGEMENT_PORT.fullmatch(port) or (local == "eth0" and switch):
        reading.skip("management links")
    else:
        reading.row(LINKS, a_device=device, a_port=local, b_device=name, b_port=port)
