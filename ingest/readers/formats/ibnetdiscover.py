"""`ibnetdiscover`, in its topology form and with `--ports`."""

import re
from collections import Counter
from dataclasses import dataclass, field

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.tables import DEVICES, LINKS

_NODE = re.compile(r'(Switch|Ca|Rt)\s+\d+\s+"\w-(\w+)"(?:\s+#\s*"(.*)")?')
_PORT = re.compile(r'\[(\d+)\]\S*(?: \d+\])?\s+"(\w)-(\w+)"\[(\d+)\][^#]*(?:#[^"]*(?:"(.*)")?(.*))?')
_END = r"(CA|SW|RT) +\d+ +(\d+) +0x(\w+)"
_PORT_LINE = re.compile(rf"{_END} +(\S+ +\S+)(?: +- +{_END} +\( *'(.*)' - '(.*)' *\))?")
_RATE = re.compile(r"(\d+)x *([A-Z]+(?:10)?)")
# Nominal Gb/s of one lane.
LANE_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}

End = tuple[str, str]


@dataclass
class Subnet:
    """By GUID, since descriptions repeat."""

    descriptions: dict[str, str] = field(default_factory=dict)
    switches: set[str] = field(default_factory=set)
    links: dict[tuple[End, End], float | None] = field(default_factory=dict)

    def node(self, guid: str, description: str | None, switch: bool) -> None:
        self.descriptions[guid] = " ".join((description or self.descriptions.get(guid, "")).split())
        if switch:
            self.switches.add(guid)

    def link(self, a: End, b: End, rate: str) -> None:
        """Every link is listed from both ends."""
        match = _RATE.search(rate)
        if (b, a) not in self.links:
            self.links[a, b] = int(match[1]) * LANE_GBPS[match[2]] if match and match[2] in LANE_GBPS else None


def recognises(source: Source) -> bool:
    return any(_NODE.match(line) or _PORT_LINE.match(line) for line in source.head.split("\n", 100)[:100])


def parse(source: Source, reading: InputReading) -> Subnet:
    fabric, guid = Subnet(), None
    for reading.position, line in source.lines():
        if node := _NODE.match(line):
            guid = node[2]
            fabric.node(guid, node[3], node[1] != "Ca")
        elif guid and (port := _PORT.match(line)):
            fabric.node(port[3], port[5], port[2] != "H")
            fabric.link((guid, port[1]), (port[3], port[4]), port[6] or "")
        elif (both := _PORT_LINE.match(line)) and both[5]:
            fabric.node(both[3], both[8], both[1] != "CA")
            fabric.node(both[7], both[9], both[5] != "CA")
            fabric.link((both[3], both[2]), (both[7], both[6]), both[4])
        elif both:
            reading.skip("ports with no peer")
        elif not line.strip():
            guid = None
        elif not re.match(r"#|\w+=|(Non-)?Chassis|Hostname", line):
            reading.reject("not a line of ibnetdiscover", line)
    return fabric


def read(source: Source, reading: InputReading) -> None:
    add_rows(parse(source, reading), reading)


def add_rows(fabric: Subnet, reading: InputReading) -> None:
    inside = {guid for guid, text in fabric.descriptions.items() if "aggregation node" in text.lower()}
    names, neighbours = node_names(fabric.descriptions), dict[str, set[str]]()
    for ((a, a_port), (b, b_port)), speed in fabric.links.items():
        if {a, b} & inside:
            reading.skip("links to aggregation nodes, which are inside switches")
            continue
        reading.row(LINKS, a_device=names[a], a_port=a_port, b_device=names[b], b_port=b_port, speed_gbps=speed)
        neighbours.setdefault(a, set()).add(b)
        neighbours.setdefault(b, set()).add(a)
    leaves = {guid for guid in fabric.switches if neighbours.get(guid, set()) - fabric.switches}
    # A management server on a spine does not make it a leaf.
    leaves -= {guid for guid in leaves if re.search("(?i)spine|core", names[guid])}
    for guid, peers in neighbours.items():
        if guid in fabric.switches:
            reading.row(
                DEVICES, device=names[guid], role="leaf" if guid in leaves else "spine" if peers & leaves else "core"
            )
        else:
            server = re.fullmatch(r"(\S+) (HCA-\d+|\w+_\d+|[0-9a-f]{16})", names[guid])
            reading.row(DEVICES, device=names[guid], role="host", node=server and server[1])


def node_names(descriptions: dict[str, str]) -> dict[str, str]:
    """By GUID. A switch describes itself as `MF0;name:model/U1`. A name that repeats gets its GUID."""
    short = {guid: re.sub(r"^MF\d+;(.+):[^:]+/U1$", r"\1", text) for guid, text in descriptions.items()}
    uses = Counter(short.values())
    return {guid: name if name and uses[name] == 1 else f"{name} {guid}".strip() for guid, name in short.items()}
