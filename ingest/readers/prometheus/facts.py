"""What the labels of some metrics say about the cluster: the names behind addresses, and the cabling."""

import re
from collections.abc import Sequence

from fabricscope.ingest.readers.formats import ibnetdiscover, lldp
from fabricscope.ingest.readers.formats.gnmi import without_port
from fabricscope.ingest.readers.prometheus.exporters import HOST_LABELS, Labels
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.settings import Aliases

# A metric, the label with an address, and the label with the name of what is at that address.
_NAMES = {
    "node_uname_info": ("instance", "nodename"),
    "sysName": ("instance", "sysName"),
    "kube_node_info": ("internal_ip", "node"),
}
_INFINIBAND = re.compile(r"infiniband_(switch|hca)_(uplink_)?info")
_NEIGHBOUR = re.compile(r"\w*lldp\w*_neighbor_(?:state_)?(system_name|port_id|port_description)")
_ADDRESS = re.compile(r"[\d.]+|.*:.*|localhost|0x[0-9a-f]+")

STAND_IN = "__device__"
"""A label for the device of a page that names none."""


def is_fact(metric: str) -> bool:
    return metric in _NAMES or bool(_INFINIBAND.fullmatch(metric) or _NEIGHBOUR.fullmatch(metric))


class Facts:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._names: dict[str, str] = {}
        self._netdevs: dict[tuple[str, str], str] = {}
        self._subnet = ibnetdiscover.Subnet()
        self._asked: set[str] = set()
        self.revised = False
        """A device that has been asked about has got another name since."""

    def learn(self, series: Sequence[Labels], reading: InputReading) -> None:
        """From series that are new. Those that give names come first, as the others use them."""
        for labels in series:
            if (pair := _NAMES.get(labels["__name__"])) and all(map(labels.get, pair)):
                self._call(labels[pair[0]], labels[pair[1]])
        if cabling := [labels for labels in series if _INFINIBAND.fullmatch(labels["__name__"])]:
            self._cable(cabling, reading)
        for labels in series:
            if "netdev" in labels and all(map(labels.get, ("netdev", "device", "port"))):
                self._pair(labels, reading)
            elif "lldp" in labels["__name__"] and (leaf := _NEIGHBOUR.fullmatch(labels["__name__"])):
                with reading.rejecting(labels):
                    neighbours, switch = reading.session.collector(lldp.Neighbours), self.device(labels["source"])
                    neighbours.add(reading, switch, labels, {leaf[1]: labels[leaf[1]]})

    def device(self, given: str) -> str:
        """Without the exporter's port, and by name if it is an address whose name is known."""
        host = without_port(given)
        self._asked.update((given, host))
        return host if host in self._aliases.devices else self._names.get(given) or self._names.get(host, host)

    def port(self, device: str, port: str) -> str:
        """On RoCE an adapter's port is known by its network interface, as in `ethtool` and LLDP."""
        return self._netdevs.get((device, port), port)

    def _call(self, address: str, name: str) -> None:
        if _ADDRESS.fullmatch(host := without_port(address)):
            self.revised |= any(each in self._asked and self._names.get(each) != name for each in (address, host))
            self._names[address] = self._names[host] = name

    def _pair(self, labels: Labels, reading: InputReading) -> None:
        if host := next(filter(None, map(labels.get, (*HOST_LABELS, STAND_IN))), None):
            device, adapter = self.device(host), f"{labels['device']}:{labels['port']}"
            self._netdevs[device, adapter] = labels["netdev"]
            reading.session.port_synonyms[device, labels["netdev"]] = adapter

    def _cable(self, series: Sequence[Labels], reading: InputReading) -> None:
        """infiniband_exporter runs `ibnetdiscover`, so its devices get the names that the saved output would give."""
        subnet = self._subnet
        for labels in series:
            with reading.rejecting(labels):
                kind = labels["__name__"].split("_")[1]
                subnet.node(guid := labels["guid"].removeprefix("0x"), labels.get(kind), kind == "switch")
                if "uplink_guid" in labels:
                    peer = labels["uplink_guid"].removeprefix("0x")
                    subnet.node(peer, labels.get("uplink"), labels.get("uplink_type") != "CA")
                    subnet.link((guid, labels["port"]), (peer, labels["uplink_port"]), "")
        for guid, name in ibnetdiscover.node_names(subnet.descriptions).items():
            self._call(f"0x{guid}", name)
        ibnetdiscover.add_rows(subnet, reading)
