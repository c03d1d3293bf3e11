"""Slurm's `topology.conf` and `topology.yaml`, and `scontrol show topology`.

They name no ports, so they give no links: only each device's tier, and the switches above it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.schedulers.host_lists import expand
from fabricscope.ingest.readers.source import Source
from fabricscope.model.settings import parse_yaml
from fabricscope.model.tables import DEVICES

_CONF = re.compile(r"(?im)^\s*(SwitchName|BlockName)=")
_YAML = re.compile(r"(?m)^-? +topology: *\S")


class _Group(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    switches: tuple[str, ...] = ()
    is_switch: bool = True


def recognises(source: Source) -> bool:
    return bool(_CONF.search(source.head) or (_YAML.search(source.head) and re.search(r" (tree|block):", source.head)))


def read(source: Source, reading: InputReading) -> None:
    groups = list((_in_conf if _CONF.search(source.head) else _in_yaml)(source, reading))
    leaves = {group.name for group in groups if group.is_switch and not group.switches}
    spines = {group.name for group in groups if leaves.intersection(group.switches)}
    roles = dict.fromkeys(spines, "spine") | dict.fromkeys(leaves, "leaf")
    parents: dict[tuple[str, str], list[str]] = {}
    for group in groups:
        # `scontrol` lists all the nodes beneath an upper switch too.
        for device in group.switches or group.nodes:
            role = roles.get(device, "core") if group.switches else "host"
            parents.setdefault((device, role), []).append(group.name)
    for (device, role), above in parents.items():
        reading.row(DEVICES, device=device, role=role, parent=",".join(above))


def _in_conf(source: Source, reading: InputReading) -> Iterator[_Group]:
    begun = ""
    for reading.position, text in source.lines():
        line, begun = begun + text.partition("#")[0].strip(), ""
        if line.endswith("\\"):
            begun = line[:-1]
        elif _CONF.match(line):
            with reading.rejecting(line):
                keys = {key.lower(): value.strip('"') for key, value in re.findall(r"(\w+)=(\S*)", line)}
                name = keys.get("switchname") or keys["blockname"]
                yield _Group(name, _names(keys.get("nodes")), _names(keys.get("switches")), "switchname" in keys)


def _in_yaml(source: Source, reading: InputReading) -> Iterator[_Group]:
    """Of several topologies, a tree says most about the fabric."""
    usable = [each for each in parse_yaml(source.text(), "it") if "tree" in each or "block" in each]
    chosen = max(usable, key=lambda each: ("tree" in each, bool(each.get("cluster_default"))))
    reading.skip("other topologies", len(usable) - 1)
    for switch in chosen.get("tree", {}).get("switches", ()):
        yield _Group(str(switch["switch"]), _names(switch.get("nodes")), _names(switch.get("children")))
    for block in chosen.get("block", {}).get("blocks", ()):
        yield _Group(str(block["block"]), _names(block.get("nodes")), is_switch=False)


def _names(hosts: object) -> tuple[str, ...]:
    return expand(str(hosts)) if hosts and hosts != "(null)" else ()
