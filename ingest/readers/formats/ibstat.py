"""`ibstat` and `ibstatus`: the state and rate of a host's RDMA ports."""

import re

from fabricscope.ingest.readers.formats.terminal import FROM_HOST, Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_ADAPTER = re.compile(r"(?:CA:?|Infiniband device) '(?P<adapter>[\w.-]+)'(?: port (?P<port>\d+) status:)?")
_LINE = re.compile(
    rf"{FROM_HOST}\s*(?:{_ADAPTER.pattern}|Port (?P<next_port>\d+):|(?P<name>[Ss]tate|[Rr]ate):\s+(?P<value>\S.*))"
)


def recognises(source: Source) -> bool:
    return bool(_ADAPTER.search(source.head) and re.search(r"\s(?:[Ss]tate|[Rr]ate):\s", source.head))


def read(source: Source, reading: InputReading) -> None:
    transcript, adapters, ports = Transcript(reading), dict[str | None, str](), dict[str | None, str]()
    for line in transcript.lines(source):
        match = _LINE.fullmatch(line)
        if match is None:
            continue
        host = match["host"]
        if match["adapter"]:
            adapters[host], ports[host] = match["adapter"], match["port"] or "1"
        elif match["next_port"]:
            ports[host] = match["next_port"]
        elif host in adapters and host in ports:
            name, value = match["name"].lower(), match["value"]
            # ibstat gives no unit, and may name the encoding: `40 (FDR10)`.
            values = {f"rdma/{name}": value.split()[0] if name == "rate" else value}
            tags = {"port": f"{adapters[host]}:{ports[host]}"}
            with reading.rejecting(line):
                reading.counters(host or transcript.device(), transcript.time(), tags, values)
            if name == "rate":
                # The port's last line that matters. A `State:` after it is another tool's.
                del ports[host]
