"""Where a port that a log names lies, by the topology if that has it."""

from collections.abc import Iterable
from typing import Any

from fabricscope.analytics.detectors.finding import Query, Snapshot, on_link
from fabricscope.analytics.state.topology.wiring import PortName
from fabricscope.model.incident import Root
from fabricscope.model.text import sql_literal

_NO_TOPOLOGY = "A topology, which would name the link's far end."


def on_logged_link(snapshot: Snapshot, names: list[PortName], first: PortName, on_switch: bool) -> dict[str, Any]:
    """The fields of a finding on one link, with the key and root that its counters would give it.

    `names` are all that logs call it, the best first, and `first` is the one that was heard of first.
    """
    wiring, query = snapshot.wiring, port_events(names)
    cabled = [port for name in names if (port := wiring.names.id(*name)) is not None and wiring.cabled[port]]
    if not cabled:
        fields: dict[str, Any] = {
            "root": Root(device=names[0][0], port=names[0][1]),
            "key": ("link", *first),
            "query": query,
        }
        return fields | {"ports": frozenset(names), "missing": (_NO_TOPOLOGY,), "far_end_unknown": on_switch}
    root = max(wiring.ends(cabled[0]), key=lambda end: (wiring.port_tier[end], -end))
    fields = on_link(wiring, root, query=query)
    key = fields["key"] if first in fields["ports"] else ("link", *first)
    return fields | {"ports": fields["ports"].union(names), "key": key}


def port_events(names: Iterable[PortName]) -> Query:
    listed = (
        f"(device = {sql_literal(device)} AND {sql_literal(port)} IN (port, pci))" for device, port in sorted(names)
    )
    return Query("SELECT ts_ns, device, port, kind, message\nFROM events", " OR ".join(listed))
