"""What the transceiver in a port last said of itself."""

import re
from collections.abc import Collection
from typing import Any

from fabricscope.analytics.review.places import End
from fabricscope.analytics.views.period import Period
from fabricscope.model.incident import Record
from fabricscope.model.text import sql_literal

_READINGS = ("rx_power_dbm", "tx_power_dbm", "temperature_c", "serial")
_AFFIX = re.compile(r"(?i)[-_@ ]*(transceiver|xcvr|optics?)[-_@ ]*")
_BREAKOUT = re.compile(r"(?<=\d)[/s:]\d+$")


class Transceiver(Record):
    device: str
    port: str
    ts_ns: int
    serial: str | None = None
    rx_power_dbm: float | None = None
    """Of its weakest lane."""
    tx_power_dbm: float | None = None
    temperature_c: float | None = None

    def __str__(self) -> str:
        figures = (
            ("receives {:.1f} dBm", self.rx_power_dbm),
            ("sends {:.1f} dBm", self.tx_power_dbm),
            ("{:.0f} °C", self.temperature_c),
            ("serial {}", self.serial),
        )
        return f"{self.device}:{self.port} " + ", ".join(
            text.format(value) for text, value in figures if value is not None
        )


def transceivers_at(period: Period, ends: Collection[End]) -> dict[End, Transceiver]:
    """The newest value of each reading in the period. They come one to a row, and apart for each lane."""
    devices = ", ".join(map(sql_literal, sorted({device for device, _ in ends}))) or "NULL"
    newest = ", ".join(f"arg_max({name}, ts_ns) AS {name}" for name in _READINGS)
    rows = period.query(
        f"""SELECT device, port, component, max(ts_ns) AS ts_ns, {newest}
            FROM transceivers WHERE device IN ({devices}) GROUP BY device, port, component, lane ORDER BY ts_ns"""
    )
    found, by_device = {}, rows.rows_by_key("device", named=True)
    for device, port in ends:
        if own := _of_port(by_device.get(device, []), port):
            said = {name: [row[name] for row in own if row[name] is not None] for name in _READINGS}
            values = {name: min(known) if "power" in name else known[-1] for name, known in said.items() if known}
            found[device, port] = Transceiver(device=device, port=port, ts_ns=own[-1]["ts_ns"], **values)
    return found


def _of_port(rows: list[dict[str, Any]], port: str) -> list[dict[str, Any]]:
    """A switch may say which component sits in the port. Otherwise it is the one that is named after it."""
    named = {_AFFIX.sub("", name): name for name in {row["component"] for row in rows} if name}
    said = [row["component"] for row in rows if row["port"] == port and row["component"]]
    component = said[-1] if said else named.get(port) or named.get(_BREAKOUT.sub("", port))
    own = (row for row in rows if row["port"] == port or (component and row["component"] == component))
    return [row for row in own if any(row[name] is not None for name in _READINGS)]
