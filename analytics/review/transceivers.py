"""What the transceiver in a port last said of itself."""

import re
from collections.abc import Collection

import polars as pl
from pydantic import BaseModel, ConfigDict

from fabricscope.analytics.review.places import End
from fabricscope.analytics.views.period import Period
from fabricscope.model.text import sql_literal

_READINGS = ("rx_power_dbm", "tx_power_dbm", "temperature_c", "serial")
_AFFIX = re.compile(r"(?i)[-_@ ]*(transceiver|xcvr|optics?)[-_@ ]*")
_BREAKOUT = re.compile(r"(?<=\d)[/s:]\d+$")


class Transceiver(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    device: str
    port: str
    ts_ns: int
    serial: str | None
    rx_power_dbm: float | None
    """Of its weakest lane."""
    tx_power_dbm: float | None
    temperature_c: float | None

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
    found, by_device = {}, rows.partition_by("device", as_dict=True)
    for device, port in ends:
        own = _of_port(by_device.get((device,), rows.clear()), port)
        if own.height:
            last = pl.col("temperature_c", "serial").last(ignore_nulls=True)
            said = own.select(pl.max("ts_ns"), pl.min("rx_power_dbm", "tx_power_dbm"), last).row(0, named=True)
            found[device, port] = Transceiver(device=device, port=port, **said)
    return found


def _of_port(rows: pl.DataFrame, port: str) -> pl.DataFrame:
    """A switch may say which component sits in the port. Otherwise it is the one that is named after it."""
    named = {_AFFIX.sub("", name): name for name in rows["component"].drop_nulls()}
    said = rows.filter(port=port)["component"].drop_nulls().to_list()
    component = said[-1] if said else named.get(port) or named.get(_BREAKOUT.sub("", port))
    own = (pl.col("port") == port) | (pl.col("component") == pl.lit(component, pl.String))
    return rows.filter(own, pl.any_horizontal(pl.col(_READINGS).is_not_null()))
