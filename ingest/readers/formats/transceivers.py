"""Optical power, temperature and serial numbers from gNMI: OpenConfig's components, and SR Linux's interfaces."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fabricscope.ingest.readers.metrics.paths import plain, split_path
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.tables import TRANSCEIVERS

# Telegraf leaves out the part of a path that was subscribed to.
_OPTIC, _COMPONENT = r"(.*(transceiver|(?<!optical_)channel)/)?(state/)?", r"(.*(component|transceiver)/)?(state/)?"
_LEAVES = {
    "rx_power_dbm": re.compile(rf"{_OPTIC}input_power/(instant|latest_value)"),
    "tx_power_dbm": re.compile(rf"{_OPTIC}output_power/(instant|latest_value)"),
    "temperature_c": re.compile(rf"{_COMPONENT}temperature/(instant|latest_value)"),
    "serial": re.compile(r"(.*(component|transceiver)/)?(state/)?serial_no|.*transceiver/serial_number"),
    "component": re.compile(r"(.*interface/)?state/transceiver"),
}


@lru_cache(maxsize=4096)
def column_of(path: str) -> str | None:
    names = "/".join(plain(name) for name, _ in split_path(path))
    return next((column for column, leaf in _LEAVES.items() if leaf.fullmatch(names)), None)


def read_leaves(
    reading: InputReading, device: str, ts_ns: int, tags: Mapping[str, Any], leaves: Mapping[str, Any]
) -> None:
    values = {str(column_of(path)): value for path, value in leaves.items()}
    keys = {plain(name): value for name, value in tags.items()}
    place = {"port": keys.get("interface_name"), "component": keys.get("component_name")}
    if not any(place.values()):
        place["port" if "component" in values else "component"] = keys.get("name")
    if any(place.values()):
        lane = keys.get("channel_index", keys.get("index"))
        reading.row(TRANSCEIVERS, ts_ns=ts_ns, device=device, lane=lane, **place | values)
    else:
        reading.skip("transceivers' readings that name no component or port")
