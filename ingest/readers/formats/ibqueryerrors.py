"""`ibqueryerrors`: the error counters of a whole InfiniBand subnet, under the names that `ibnetdiscover` gives."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from fabricscope.ingest.readers.formats.ibnetdiscover import node_names
from fabricscope.ingest.readers.formats.terminal import Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_NODE = re.compile(r'(?:Errors|Data Counters) for (?:0x(?P<guid>[0-9a-f]+) )?"(?P<description>.*)"')
_PORT = re.compile(r"GUID 0x(?P<guid>[0-9a-f]{1,16}) port (?P<port>\d{1,3}|ALL):(?P<counters>.*)")
_COUNTER = re.compile(r"\[(\w+) == (\d+)(?: \([^)\]]*\))?\]")
_SUMMARY = re.compile(r"## Summary: (\d+) nodes checked")
# It prints these only when they are not zero.
_ERRORS = {"SymbolErrorCounter", "LinkDownedCounter", "PortRcvErrors", "PortXmitDiscards"}

_Port = tuple[str, str]


@dataclass
class _Sweep:
    """One run of the command."""

    reading: InputReading
    ts_ns: int
    command: str
    ports: dict[_Port, dict[str, str]] = field(default_factory=dict)
    """By node GUID and port."""
    nodes_checked: str | None = None
    suppressed: set[str] = field(default_factory=set)


def recognises(source: Source) -> bool:
    return bool(_SUMMARY.search(source.head) or (_NODE.search(source.head) and _PORT.search(source.head)))


def read(source: Source, reading: InputReading) -> None:
    transcript, subnet = Transcript(reading), reading.session.collector(_Subnet)
    sweep, node = None, None
    for line in transcript.lines(source):
        port, summary = _PORT.search(line), _SUMMARY.search(line)
        if port or summary:
            if sweep is None or sweep.nodes_checked or sweep.ts_ns != transcript.time():
                subnet.sweeps.append(sweep := _Sweep(reading, transcript.time(), transcript.command))
            if summary:
                sweep.nodes_checked, node = summary[1], None
            elif port and node and port["port"] not in ("ALL", "0"):
                # An adapter's GUID is not printed, and those of its ports count up.
                guid = int(node["guid"], 16) if node["guid"] else int(port["guid"], 16) - int(port["port"]) + 1
                subnet.descriptions[f"{guid:016x}"] = " ".join(node["description"].split())
                if port["counters"].endswith("]"):
                    sweep.ports[f"{guid:016x}", port["port"]] = dict(_COUNTER.findall(port["counters"]))
                else:
                    reading.reject("the line is cut short", line)
                    sweep.suppressed |= _ERRORS
        elif sweep and "## Suppressed:" in line:
            sweep.suppressed.update(line.split())
        else:
            node = _NODE.search(line) or node
    if sweep and not sweep.ports:
        reading.note("ibqueryerrors found no port with errors.")


class _Subnet:
    """A port is listed only once it has errors, so what one sweep leaves out is known from the others."""

    def __init__(self) -> None:
        self.sweeps: list[_Sweep] = []
        self.descriptions: dict[str, str] = {}

    def finish(self) -> None:
        names, sweeps, self.sweeps = node_names(self.descriptions), self.sweeps, []
        listed: dict[tuple[str, str | None], dict[_Port, set[str]]] = defaultdict(lambda: defaultdict(set))
        for sweep in sweeps:
            for port, values in sweep.ports.items():
                listed[sweep.command, sweep.nodes_checked][port] |= values.keys() & _ERRORS
        for sweep in sorted(sweeps, key=lambda sweep: sweep.ts_ns):
            # Only a sweep that reached its summary, by the same command over as many nodes, vouches for a zero.
            alike = listed[sweep.command, sweep.nodes_checked]
            for (guid, number), errors in alike.items():
                values = dict.fromkeys(errors - sweep.suppressed if sweep.nodes_checked else (), "0")
                values |= sweep.ports.get((guid, number), {})
                with sweep.reading.rejecting(names[guid]):
                    named = {f"ib/{name}": value for name, value in values.items()}
                    sweep.reading.counters(names[guid], sweep.ts_ns, {"port": number}, named)
            sweep.reading.flush()
