"""Measurements as people read them."""

from fabricscope.analytics.sql.window import Window
from fabricscope.model.units import SECOND, format_bytes, format_duration, format_time

TIMES = "\N{MULTIPLICATION SIGN}"


def spell(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    match unit:
        case "fraction":
            return "<0.01%" if 0 < value < 1e-4 else f"{_digits(100 * value)}%"
        case "ns":
            return format_duration(value)
        case "B":
            return format_bytes(value)
        case "x":
            return f"{value:.2f}{TIMES}" if value < 10 else f"{value:,.0f}{TIMES}"
        case "state":
            return "up" if value == 0 else "down" if value == 1 else f"down in {_digits(100 * value)}%"
        case "count":
            return _digits(value)
        case "per s":
            return f"{_digits(value)}/s"
        case _:
            return f"{_digits(value)} {unit}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{float(f'{value:.3g}'):.10f}".rstrip("0").rstrip(".")


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def clock(ns: int, scale_ns: int) -> str:
    """The time of day, with decimals only when what is being described is that short."""
    return moment(ns, scale_ns)[11:].removesuffix(" UTC")


def moment(ns: int, scale_ns: int) -> str:
    return format_time(ns if scale_ns < 5 * SECOND else ns - ns % SECOND)


def span(window: Window) -> str:
    start, end = (moment(ns, window.length_ns) for ns in (window.start_ns, window.end_ns))
    return f"{start.removesuffix(' UTC')} to {end[11:] if start[:10] == end[:10] else end}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
