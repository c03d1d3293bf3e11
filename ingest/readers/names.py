"""One port has several names. This gives the data the ones that the topology uses."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import filterfalse, repeat

import polars as pl

from fabricscope.ingest.readers.settings import Aliases
from fabricscope.model.schema import Batch
from fabricscope.model.tables import LINKS, TABLES
from fabricscope.model.topology import NIC_NAME, without_domain

# The columns that name a device, each with the one that names its port.
_ENDS = {"device": "port", "host": "port", "a_device": "a_port", "b_device": "b_port", "src": None, "dst": None}
_ETHERNET = re.compile(r"(?:e|et|eth|ethernet)-?(\d+(?:[-_/]\d+)*)")
_PCI_FUNCTION = re.compile(r"(?:en|roce|rdma|ib)((?:P\d+)?p\d+s\d+(?:f\d+)?)(?:np\d+|:1)?")
_FIRST_PORT = re.compile(r"(mlx\d_\w+|bnxt_re\d+)[:/]1")
_NIC = re.compile(NIC_NAME)

End = tuple[str, str | None]
ByPort = Mapping[tuple[str, str], str]


class Names:
    def __init__(self, aliases: Aliases, learned: ByPort | None = None, synonyms: ByPort | None = None) -> None:
        """`learned` are aliases that the inputs gave. A synonym is used only if the topology has it."""
        self._aliases = aliases
        self._learned = {} if learned is None else learned
        self._synonyms = {} if synonyms is None else synonyms
        self._ports: dict[str, set[str]] = {}
        self._nics: dict[str, set[str]] = {}
        """By server, where each of its NICs is a device of its own."""
        self._by_short_name: dict[str, set[str]] = {}
        self._changed: dict[End, End] = {}
        self._unchanged: set[End] = set()
        self.matched: dict[str, str] = {}
        """Names that were matched to the topology by their likeness."""

    def know(self, links: pl.DataFrame, devices: pl.DataFrame | None = None) -> None:
        """From now on, a name that the topology lacks takes its one look-alike there."""
        self._ports, self._by_short_name = defaultdict(set), defaultdict(set)
        self._changed, self._unchanged = {}, set()
        for end in "ab":
            for device, port in links.select(f"{end}_device", f"{end}_port").iter_rows():
                self._ports[device].add(port)
        servers = {} if devices is None else dict(devices.drop_nulls("node").select("device", "node").iter_rows())
        self._nics = defaultdict(set)
        for device, ports in self._ports.items():
            if node := servers.get(device) or (len(ports) <= 2 and (named := _NIC.fullmatch(device)) and named[1]):
                self._nics[node].add(device)
        for device in (*self._ports, *self._nics):
            self._by_short_name[_short(device)].add(device)

    def apply(self, batch: Batch) -> Batch:
        if not (self._ports or self._learned or self._aliases.devices or self._aliases.ports):
            return batch
        return {name: self._rename(frame) if name in TABLES else frame for name, frame in batch.items()}

    def device(self, name: str) -> str:
        return self._resolve((name, None))[0]

    def among_themselves(self, links: pl.DataFrame) -> pl.DataFrame:
        """LLDP has each switch under its short name at its own ports, and under its full name at its neighbours'."""
        links = self.apply({LINKS.name: links})[LINKS.name]
        devices = set(links["a_device"]) | set(links["b_device"])
        full = {name: short for name in devices if (short := without_domain(name)) != name and short in devices}
        return links.with_columns(pl.col("a_device", "b_device").replace(full)) if full else links

    def _rename(self, frame: pl.DataFrame) -> pl.DataFrame:
        for device, port in _ENDS.items():
            if device not in frame.columns:
                continue
            keys = [device, port] if port and port in frame.columns else [device]
            distinct = frame.select(keys).unique().drop_nulls(device)
            ports = distinct[keys[1]].to_list() if len(keys) > 1 else repeat(None)
            ends = filterfalse(self._unchanged.__contains__, zip(distinct[device].to_list(), ports, strict=False))
            changes = [(*end, *new) for end in ends if (new := self._resolve(end)) != end]
            if changes:
                schema = dict.fromkeys((device, port or "port", "new_device", "new_port"), pl.String)
                joined = frame.join(
                    pl.DataFrame(changes, schema, orient="row"), keys, "left", nulls_equal=True, maintain_order="left"
                )
                renamed = (pl.coalesce(new, key).alias(key) for key, new in zip(keys, list(schema)[2:], strict=False))
                frame = joined.with_columns(renamed).select(frame.columns)
        return frame

    def _resolve(self, end: End) -> End:
        if (new := self._changed.get(end)) is None:
            if len(self._changed) + len(self._unchanged) > 1_000_000:
                self._changed.clear()
                self._unchanged.clear()
            if (new := self._look_up(*end)) == end:
                self._unchanged.add(end)
            else:
                self._changed[end] = new
        return new

    def _look_up(self, given: str, port: str | None) -> End:
        device = self._aliases.devices.get(given) or self._similar_device(given)
        if port is None:
            return device, None
        spellings = (f"{device}:{port}", f"{given}:{port}", port)
        alias = next((self._aliases.ports[key] for key in spellings if key in self._aliases.ports), None)
        if (port := alias or port) in self._ports.get(device, ()):
            return device, port
        if not alias and (device, port) in self._learned:
            return device, self._learned[device, port]
        for spelling in filter(None, (port, self._synonyms.get((given, port)))):
            if len(ends := self._on_nics(device, spelling)) == 1:
                return ends[0]
            alike = [known for known in self._ports.get(device, ()) if _port_shape(known) == _port_shape(spelling)]
            if len(alike) == 1:
                return device, self._match(port, alike)
        return device, port

    def _on_nics(self, server: str, port: str) -> list[End]:
        """ibnetdiscover has `host mlx5_0` with port 1, where the host's own counters have `mlx5_0:1`."""
        adapter, _, number = port.rpartition(":") if ":" in port else (port, "", "")
        found: list[End] = []
        for nic in self._nics.get(server, ()):
            own = self._ports[nic]
            if _port_shape(nic[len(server) + 1 :]) == _port_shape(adapter):
                found += [(nic, known) for known in own if known == number or (len(own) == 1 and number in ("", "1"))]
            else:
                found += [(nic, known) for known in own if _port_shape(known) == _port_shape(port)]
        return found

    def _similar_device(self, name: str) -> str:
        if name in self._ports or name in self._nics:
            return name
        short = _short(name)
        # containerlab calls its containers clab-<lab>-<node>, and both parts can hold hyphens.
        parts = short.split("-") if short.startswith("clab-") else []
        spellings = [short, *("-".join(parts[start:]) for start in range(2, len(parts)))]
        alike = next((self._by_short_name[each] for each in spellings if each in self._by_short_name), set())
        # Two full names that differ are two devices.
        return self._match(
            name, [known for known in alike if known.lower() == name.lower() or "." not in known or "." not in name]
        )

    def _match(self, name: str, alike: list[str]) -> str:
        if len(alike) != 1:
            return name
        self.matched[name] = alike[0]
        return alike[0]


def _short(name: str) -> str:
    return without_domain(name).lower()


def _port_shape(port: str) -> str:
    """`e1-1`, `eth1_1`, `Et1/1` and `ethernet-1/1` are alike. `eth0` is a management port, and not `Ethernet0`.

    So are `mlx5_0` and its first port, and the names that udev gives one PCI function: `rocep26s0` and `enp26s0np0`.
    """
    if function := _PCI_FUNCTION.fullmatch(port):
        return f"pci {function[1]}"
    if adapter := _FIRST_PORT.fullmatch(port):
        return adapter[1]
    match = _ETHERNET.fullmatch(port.lower())
    return "e" + re.sub("[-_]", "/", match[1]) if match and port != "eth0" else port.lower()
