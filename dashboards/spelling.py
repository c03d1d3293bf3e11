"""Measurements as people read them."""

from fabricscope.analytics.sql.window import Window
from fabricscope.model.units import SECOND, US, format_bytes, format_duration, format_number, format_time

TIMES = "\N{MULTIPLICATION SIGN}"


def spell(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    match unit:
        case "fraction":
            return "<0.01%" if 0 < value < 1e-4 else f"{format_number(100 * value)}%"
        case "ns":
            return format_duration(value)
        case "B":
            return format_bytes(value)
        case "x":
            return f"{value:.2f}{TIMES}" if value < 10 else f"{value:,.0f}{TIMES}"
        case "state":
            return "up" if value == 0 else "down" if value == 1 else f"down in {format_number(100 * value)}%"
        case "count":
            return format_number(value)
        case "per s":
            return f"{format_number(value)}/s"
        case _:
            return f"{format_number(value)} {unit}"


def clock(ns: int, scale_ns: int) -> str:
    """The time of day, with decimals only when what is being described is that short."""
    return moment(ns, scale_ns)[11:].removesuffix(" UTC")


def moment(ns: int, scale_ns: int) -> str:
    return format_time(ns, US if scale_ns < 5 * SECOND else SECOND)


def span(window: Window) -> str:
    start, end = (moment(ns, window.length_ns) for ns in (window.start_ns, window.end_ns))
    return f"{start.removesuffix(' UTC')} to {end[11:] if start[:10] == end[:10] else end}"
