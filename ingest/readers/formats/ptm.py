"""Cumulus PTM's topology.dot."""

import re

from fabricscope.ingest.readers.formats.lldp import MANAGEMENT_PORT
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.tables import DEVICES, LINKS, ROLES

_ID = r'("[^"\n]*+"|(?:[\w./]|-(?![->]))++)'
_CABLE = re.compile(rf"(?<![\w./-]){_ID} *: *{_ID}\s*-[->]\s*{_ID} *: *{_ID}")
_NODE = re.compile(rf'\s*{_ID}\s*\[[^\]]*?\bfunction *= *"?([\w-]+)')
_COMMENT = re.compile(r'("[^"\n]*")|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*', re.DOTALL)


def recognises(source: Source) -> bool:
    return re.search(r"(?im)^ *(strict +)?(di)?graph\b[^{\n]*\s*\{", source.head) is not None


def read(source: Source, reading: InputReading) -> None:
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), source.text())
    functions, cables = dict[str, str](), list[tuple[int, list[str]]]()
    for reading.position, line in enumerate(text.split("\n"), 1):
        found = [[name.strip('"') for name in match] for match in _CABLE.findall(line)]
        cables += [(reading.position, ends) for ends in found]
        if not found and (node := _NODE.match(line)):
            functions[node[1].strip('"')] = node[2].lower()
        elif not found and "--" in re.sub('"[^"]*"', "", line):
            reading.reject('a cable must read "device":"port" -- "device":"port"', line)
    ends = [end for _, names in cables for end in (names[:2], names[2:])]
    switches = {device for device, port in ends if port.startswith("swp")}

    def manages(device: str, port: str) -> bool:
        out_of_band = functions.get(device, device).startswith("oob")
        return out_of_band or bool(MANAGEMENT_PORT.fullmatch(port)) or (port == "eth0" and device in switches)

    linked = set()
    for reading.position, (a_device, a_port, b_device, b_port) in cables:
        if manages(a_device, a_port) or manages(b_device, b_port):
            reading.skip("management links")
        else:
            reading.row(LINKS, a_device=a_device, a_port=a_port, b_device=b_device, b_port=b_port)
            linked |= {a_device, b_device}
    for device, function in functions.items():
        if device in linked and function in (*ROLES, "superspine"):
            reading.row(DEVICES, device=device, role=function)
