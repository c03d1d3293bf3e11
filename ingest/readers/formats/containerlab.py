"""containerlab topologies."""

import re
from typing import Any

import yaml

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.errors import InputError
from fabricscope.model.tables import DEVICES, LINKS, ROLES

_NOT_NODES = ("host", "mgmt-net", "macvlan")


def recognises(source: Source) -> bool:
    return all(
        re.search(rf"^{indent}[\"']?{key}[\"']? *:", source.head, re.MULTILINE)
        for indent, key in (("", "topology"), (r"[ \t]+", "(nodes|links)"))
    )


def read(source: Source, reading: InputReading) -> None:
    topology = _load(source.text())["topology"]
    nodes = {name: fields or {} for name, fields in (topology.get("nodes") or {}).items()}
    groups, linked = topology.get("groups") or {}, dict[str, None]()
    for link in topology.get("links") or ():
        with reading.rejecting(link):
            ends = [
                (end["node"], end["interface"]) if isinstance(end, dict) else end.split(":", 1)
                for end in link.get("endpoints") or ()
            ]
            if len(ends) != 2 or any(node in _NOT_NODES and node not in nodes for node, _ in ends):
                reading.skip("links to the host, the management network or a tunnel")
                continue
            row: dict[str, str] = {}
            for side, (node, port) in zip("ab", ends, strict=True):
                fields = nodes.get(node, {})
                inherited = (fields, groups.get(fields.get("group")) or {}, topology.get("defaults") or {})
                kind = next((each["kind"] for each in inherited if each.get("kind")), "")
                row |= {f"{side}_device": node, f"{side}_port": _own_name(kind, port)}
                linked[node] = None
            reading.row(LINKS, **row)
    reading.skip("nodes without links", len(nodes.keys() - linked.keys()))
    for node in linked:
        group = str(nodes.get(node, {}).get("group")).lower().removesuffix("s")
        reading.row(DEVICES, device=node, role=group if group in (*ROLES, "server", "superspine") else None)


def _load(text: str) -> Any:
    """With every scalar as text, so that a node called `no` or `010` keeps its name."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        hint = "; render its templates first" if "{{" in text else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"line {line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError("not valid YAML") from None


class _TextLoader(yaml.SafeLoader):
    pass


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def _own_name(kind: str, port: str) -> str:
    """SONiC's name for a port cannot be told from containerlab's by likeness, as those of other kinds can."""
    match = re.fullmatch(r"eth([1-9]\d*)", port)
    return f"Ethernet{4 * (int(match[1]) - 1)}" if match and kind in ("sonic-vs", "sonic-vm") else port
