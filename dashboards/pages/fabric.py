"""Where in the fabric: a map and heat maps, drilling down to one queue."""

from collections.abc import Iterable
from typing import Any

import polars as pl
import streamlit as st

from fabricscope.analytics.views import fabric_map, incidents, signals
from fabricscope.analytics.views.fabric_map import FabricMap
from fabricscope.analytics.views.signals import SIGNALS, Place, Signal
from fabricscope.dashboards import maps, markup
from fabricscope.dashboards.charts import AMBER, BLUE, Panel, TimeAxis
from fabricscope.dashboards.spelling import spell
from fabricscope.dashboards.visit import Visit, chart, pick, select, switch
from fabricscope.model.tables import ROLES
from fabricscope.model.topology import natural_key

_AMOUNTS = ("load", "throughput", "port_throughput", "ecn", "ecn_rate", "buffer")
_BELOW_DEVICE = ("port", "queue")
_QUEUE_PANELS = ("paused", "pausing", "buffer", "ecn", "load")
# These are drawn first if there were any, and otherwise only named.
_FAULTS = {
    "down": "time down",
    "flaps": "link changes",
    "drops": "drops",
    "ingress_drops": "ingress drops",
    "discards": "discards",
    "errors": "frame errors",
    "uncorrected": "FEC failures",
}


def show(visit: Visit) -> None:
    period = visit.period
    present = {key: signal.label for key, signal in SIGNALS.items() if signal.present(period)}
    devices = fabric_map.ordered_devices(period.topology)
    if not present and devices.is_empty():
        st.html(
            markup.empty("No switch counters or topology in this range.", "The Pipeline page shows what has arrived.")
        )
        return
    controls = st.container(horizontal=True)
    with controls:
        offered = present or {"pause": SIGNALS["pause"].label}
        signal = SIGNALS[pick("Signal", "signal", offered, width=200, disabled="port" in st.query_params)]
    device = st.query_params.get("device")
    cells = pl.DataFrame() if device else signals.heat(period, signal)
    devices = fabric_map.with_reporting(devices, pl.Series([device]) if device else cells["name"])
    with controls:
        devices = _narrowed(devices, keep=device)
        pick("Device", "device", _or_all(sorted(devices["device"], key=natural_key)), clears=_BELOW_DEVICE, width=200)
        place = _port_and_queue(visit, device) if device else Place()
    if place.port:
        _queue(visit, place)
    elif device:
        _device(visit, signal, device, signals.heat(period, signal, place))
    else:
        _whole(visit, signal, devices, cells)


def _or_all(names: Iterable[str]) -> dict[str, str]:
    return {"": "All"} | {name: name for name in names}


def _narrowed(devices: pl.DataFrame, keep: str | None) -> pl.DataFrame:
    planes = sorted(devices["plane"].drop_nulls().unique(), key=natural_key)
    below = ("device", "group", *_BELOW_DEVICE)
    wanted = pl.lit(True)
    if planes and (plane := pick("Plane", "plane", _or_all(planes), clears=below, any_value=True, width=120)):
        # A host with a link into every plane belongs to none.
        wanted &= (pl.col("plane") == plane).fill_null(True)
    if tier := pick("Tier", "tier", _or_all(one for one in ROLES if one in devices["role"]), clears=below, width=120):
        wanted &= pl.col("role") == tier
    return devices.filter(wanted | (pl.col("device") == keep if keep else False))


def _port_and_queue(visit: Visit, device: str) -> Place:
    asked = st.query_params.get("port")
    peers = fabric_map.peers_of(visit.period.topology, device)
    reporting = [] if asked in peers else signals.ports_of(visit.period, device)
    ports = sorted({*reporting, *peers, *([asked] if asked else [])}, key=natural_key)
    port = pick(
        "Port", "port", {"": "All"} | {name: _port_label(name, peers) for name in ports}, clears=("queue",), width=220
    )
    if not port:
        return Place(device)
    queues = signals.queues_of(visit.period, Place(device, port))
    if not queues and port in peers:
        queues = signals.queues_of(visit.period, Place(*peers[port]))
    if (number := st.query_params.get("queue", "")).isdecimal() and len(number) < 10 and int(number) not in queues:
        queues = [*queues, int(number)]
    queue = pick("Queue", "queue", {str(one): str(one) for one in queues}, pin=True, width=100) if queues else None
    return Place(device, port, None if queue is None else int(queue))


def _port_label(port: str, peers: dict[str, tuple[str, str]]) -> str:
    return f"{port} to {peers[port][0]}" if port in peers else port


def _whole(visit: Visit, signal: Signal, devices: pl.DataFrame, cells: pl.DataFrame) -> None:
    topology = visit.period.topology
    worst = fabric_map.worst_of(cells, signal)
    if topology.n_ports:
        roots = [one.root.device for one in visit.incidents if one.root.device and one.severity != "info"][:5]
        folded = fabric_map.fold_map(topology, devices.drop_nulls("role"), worst.rename({"name": "device"}), roots)
        how = "the total" if signal.fold == "sum" else "the worst"
        st.html(
            markup.heading(
                "Map", f"{how} in the range; hollow is not reported, ringed is an incident's root. Click to drill down."
            )
        )
        ringed = [folded.node_of[name] for name in roots if name in folded.node_of]
        chart("map", maps.topology(folded, signal.unit, _scale(signal), ringed), lambda picked: _drill(folded, picked))
        if (group := st.query_params.get("group")) in folded.node_of:
            members = folded.nodes["members"][folded.node_of[group]]
            devices = devices.filter(pl.col("device").is_in(members.implode()))
            st.button(
                markup.plain(f"Only {maps.node_name(members.to_list())} below. Show all"),
                on_click=lambda: select(group=None),
            )
    else:
        st.html(markup.empty("No topology, so no map.", "Load links with --topology to see one, and to trace pauses."))
    with st.container(horizontal=True, vertical_alignment="center"):
        title = st.container()
        ways = {"device": "By device", "role": "By tier"} | ({"plane": "By plane"} if devices["plane"].count() else {})
        by = switch("Rows", "by", ways)
    grouped = fabric_map.regroup(cells, signal, devices, by)
    rows, total = fabric_map.hottest(grouped, signal)
    title.html(markup.heading(signal.label, _heat_note(signal, len(rows), total)))
    _heat(visit, signal, grouped, {name: name for name in rows}, {"role": "tier"}.get(by, by))


def _drill(folded: FabricMap, selection: Any) -> None:
    for point in selection["points"][:1]:
        if "customdata" in point:
            members = folded.nodes["members"][int(point["customdata"][0])]
            select(**{"device" if len(members) == 1 else "group": members[0]}, by=None)


def _device(visit: Visit, signal: Signal, device: str, cells: pl.DataFrame) -> None:
    peers = fabric_map.peers_of(visit.period.topology, device)
    rows, total = fabric_map.hottest(cells, signal)
    st.html(markup.heading(f"{signal.label} on {device}", _heat_note(signal, len(rows), total)))
    _heat(visit, signal, cells, {name: _port_label(name, peers) for name in rows}, "port")
    worst = fabric_map.worst_of(cells, signal).drop_nulls("value").head(8)
    listed = [
        (name, ":".join(peers[name]) if name in peers else None, spell(value, signal.unit), spell(mean, signal.unit))
        for name, value, mean in worst.rows()
    ]
    if listed:
        st.html(
            markup.table(
                ["Port", "Far end", "Total" if signal.fold == "sum" else "Worst", "Mean of the cells"], listed, (2, 3)
            )
        )


def _heat_note(signal: Signal, shown: int, total: int) -> str:
    return f"{signal.meaning}. " + f"The worst {shown} of {total:,}. " * (shown < total) + "Click a row to drill down."


def _scale(signal: Signal) -> list[list[Any]]:
    return maps.AMOUNT if signal.key in _AMOUNTS else maps.TROUBLE


def _heat(visit: Visit, signal: Signal, cells: pl.DataFrame, rows: dict[str, str], opens: str) -> None:
    cells = (
        cells.filter(pl.col("name").is_in(list(rows))).drop_nulls("value").rename({"name": "row", "ts_ns": "column"})
    )
    if cells.is_empty():
        st.html(markup.empty("Nothing here reports this signal in this range.", "The far ends of its links may."))
        return
    time, width = TimeAxis(visit.window), visit.period.bucket_ns(signals.HEAT_COLUMNS)
    first, last = cells.select(first=pl.min("column"), last=pl.max("column")).row(0)
    columns = {end: time.place(end - width // 2) for end in range(first, max(last, first + width) + 1, width)}

    def drill(selection: Any) -> None:
        for point in selection["points"][:1]:
            select(**{opens: list(rows)[int(point["y"])]}, by=None)

    chart(
        "heat", maps.heat_map(cells, rows, columns, time.layout(), signal.unit, _scale(signal), clickable=True), drill
    )


def _queue(visit: Visit, place: Place) -> None:
    assert place.device
    far = fabric_map.peers_of(visit.period.topology, place.device).get(place.port or "")
    name = f"{place.device}:{place.port}" + ("" if place.queue is None else f", queue {place.queue}")
    with st.container(horizontal=True, vertical_alignment="center"):
        st.html(markup.heading(name, "and the far end of its link" if far else ""))
        if far:
            visit.link("fabric", f"Far end, {':'.join(far)}", device=far[0], port=far[1])
    ends = {f"{place.device}:{place.port}": place} | ({":".join(far): Place(*far, place.queue)} if far else {})
    found = incidents.at_ports(visit.incidents, [(end.device, end.port) for end in ends.values()])
    visit.list_incidents(found)
    wanted = [*(SIGNALS[key] for key in _FAULTS), *signals.best(visit.period, *_QUEUE_PANELS)]
    series = {one: rows for one, rows in signals.of_ends(visit.period, wanted, ends).items() if not rows.is_empty()}
    clean = [one for one, rows in series.items() if one.key in _FAULTS and not rows["value"].sum()]
    if clean:
        words = f"None in this range: {', '.join(_FAULTS[one.key] for one in clean)}"
        troubled = found or visit.fresh.why or any(one.key in _FAULTS and one not in clean for one in series)
        st.html(markup.tag("span", words, style="detail") if troubled else markup.status("healthy", words))
    colours = dict(zip(reversed(ends), (AMBER, BLUE)[-len(ends) :], strict=True))
    if drawn := [Panel(one.label, one.unit, rows, colours) for one, rows in series.items() if one not in clean]:
        visit.time_chart("queue", drawn, found, 120)
    elif not clean:
        st.html(markup.empty("Neither end of this link has samples in this range."))
