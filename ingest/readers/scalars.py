"""Single values as switches and tools print them. `validation/cells.py` does the same for whole columns."""

import re
from decimal import Decimal
from functools import cache, lru_cache

import polars as pl

from fabricscope.ingest.validation import cells
from fabricscope.ingest.validation.cells import EARLIEST_DATE_NS, MISSING, NS_PER, Spelling, TimeUnit
from fabricscope.model.units import MS, SECOND, US

_NUMBER = re.compile(r"[+-]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?(?<=[\d.])([eE][+-]?\d{1,2})?", re.ASCII)
_SPEED = re.compile(r"(?:[\w-]+:)?(?:speed_)?(\d+(?:\.\d+)?) ?([mgt])(?:b|$).*")
_GBPS_PER = {"m": 0.001, "g": 1, "t": 1000}
_METRES_PER = {"m": 1, "km": 1000, "cm": 0.01, "mi": 1609.344, "ft": 0.3048, "in": 0.0254}
_UNIT_WORDS = {"meters": "m", "kilometers": "km", "centimeters": "cm", "miles": "mi", "feet": "ft", "inches": "in"}
# Link states, and the PFC watchdog's. InfiniBand numbers its states: 4 is active.
_STATES = dict.fromkeys(("up", "u", "active", "true", "stormed", "4"), True) | dict.fromkeys(
    "down d x false operational lower_layer_down not_present dormant testing init initializing armed 1 2 3".split(),  # noqa: SIM905
    False,
)


def number(value: object) -> int | Decimal | None:
    """Exact, or None where the source says that it does not know. Raises ValueError for anything else."""
    if type(value) is int:
        return value
    if not isinstance(value, str | float):
        raise ValueError("is not a number")
    text = str(value).strip()
    if text.isdecimal() and len(text) < 40:
        return int(text)
    if text.lower() in MISSING or text.startswith("N/A"):
        return None
    if len(text) > 60 or not _NUMBER.fullmatch(text) or not any(map(str.isdigit, text.partition("e")[0])):
        raise ValueError("is not a number")
    return Decimal(text.replace(",", ""))


def state(value: object) -> bool | None:
    return _STATES.get(str(value).rpartition(":")[2].strip().lower().replace("-", "_"))


def gbps(value: object) -> float | None:
    """From `SPEED_400GB`, `400G` or `400 Gb/sec (4X NDR)`; None for `SPEED_UNKNOWN` and the like."""
    match = _SPEED.fullmatch(str(value).strip().lower())
    return float(match[1]) * _GBPS_PER[match[2]] if match else None


def metres(text: str | None) -> float | None:
    """From `5m`, `3 m` or `10 Feet`."""
    match = re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*([a-z]+)", (text or "").strip().lower())
    factor = _METRES_PER.get(_UNIT_WORDS.get(match[2], match[2])) if match else None
    return float(match[1].replace(",", ".")) * factor if match and factor else None


def timestamp(value: object, unit: TimeUnit | None = None) -> int:
    """Nanoseconds since the epoch, by whichever of s, ms, us, ns and `unit` gives a plausible date. Only one can."""
    if type(value) is int and EARLIEST_DATE_NS <= value <= _latest_at_start():
        return value
    count: int | Decimal | None
    try:
        count = number(value)
    except ValueError:
        count = _iso_time(value) if isinstance(value, str) else None
    if count is not None:
        factors = (1, US, MS, SECOND, *([NS_PER[unit]] if unit in NS_PER else []))
        for factor in factors:
            if count * factor >= EARLIEST_DATE_NS and _not_too_late(int(count * factor)):
                return int(count * factor)
    spelled = repr(value)[:40] if isinstance(value, int | str) else "this"
    raise ValueError(f"{spelled} is not a plausible time; if it is in another unit, give --timestamp-unit")


@cache
def _latest_at_start() -> int:
    return cells.latest_ns()


def _not_too_late(ns: int) -> bool:
    return ns <= _latest_at_start() or ns <= cells.latest_ns()


@lru_cache(maxsize=1024)
def _iso_time(text: str) -> int | None:
    return cells.times(pl.Series([text[:60]]), Spelling("date"))[0]
