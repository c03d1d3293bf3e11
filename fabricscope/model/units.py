"""Durations, sizes and times as people write and read them."""

import re
from datetime import UTC, datetime
from decimal import Decimal

from fabricscope.model.errors import InputError

US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_NS_PER_UNIT = {"ns": 1, "us": US, "µs": US, "ms": MS, "s": SECOND, "m": MINUTE, "min": MINUTE, "h": HOUR, "d": DAY}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ns|us|µs|ms|min|s|m|h|d)\s*")


def parse_duration(text: str) -> int:
    """Nanoseconds in a duration such as `100us`, `1.5s` or `1h30m`."""
    spelled = text.strip().lower()
    if spelled == "0":
        return 0
    if not spelled or _DURATION_PART.sub("", spelled):
        raise InputError(f"{text!r} is not a duration: write a number and a unit (ns, us, ms, s, m, h, d), such as 5s")
    ns = int(sum(Decimal(number) * _NS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(spelled)))
    if ns >= 2**62:
        raise InputError(f"{text!r} is too long a duration: the limit is about 140 years")
    return ns


def parse_time(text: str) -> int:
    """Nanoseconds since the epoch in an ISO 8601 time. Without an offset it is UTC."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a time: write it as 2026-01-31T22:00:00Z") from None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since.days * DAY + since.seconds * SECOND + since.microseconds * US


def _scaled(value: float, units: list[tuple[float, str]]) -> str:
    size, name = next((unit for unit in units if abs(value) >= unit[0] * 0.9995), units[-1])
    scaled = value / size
    return f"{scaled:,.0f} {name}" if abs(scaled) >= 100 else f"{scaled:.3g} {name}"


def format_duration(ns: float) -> str:
    """Three digits and the unit that fits: `1.25 ms`."""
    units: list[tuple[float, str]] = [(DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s"), (MS, "ms"), (US, "us")]
    return _scaled(ns, [*units, (1, "ns")])


def format_gpu_time(hours: float) -> str:
    """In GPU-hours, GPU-minutes or GPU-seconds."""
    if 0 < hours * 3600 < 1:
        return "under 1 GPU-second"
    return _scaled(
        hours, [(1, "GPU-hours"), (1 / 60, "GPU-minutes"), (1 / 3600, "GPU-seconds")] if hours else [(1, "GPU-hours")]
    )


def format_number(value: float, digits: int = 3) -> str:
    """That many digits, or all of those before the point, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{Decimal(f'{value:.{digits}g}'):f}"


def format_bytes(count: float) -> str:
    """Three digits in decimal units: `6.86 MB`."""
    return _scaled(count, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def format_time(ns: int, to_ns: int = US) -> str:
    """UTC, rounded down to a multiple of `to_ns`, with as many decimals as it then has."""
    seconds, rest = divmod(ns - ns % to_ns, SECOND)
    decimals = f".{rest // US:06d}".rstrip("0").rstrip(".")
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}{decimals} UTC"
