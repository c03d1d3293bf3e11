"""Servers as inputs of `analyze`, `inspect` and `send`."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fabricscope.ingest.readers.prometheus.assembly import assembler_of
from fabricscope.ingest.readers.prometheus.client import Server
from fabricscope.ingest.readers.prometheus.windows import Windows
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.time_range import period_of
from fabricscope.model.errors import InputError
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND, format_duration, format_time

# A `Path` keeps only one of the two slashes.
_URL = re.compile(r"(?i)(https?):/+")
_BY_DEFAULT_NS, _TO_INSPECT_NS = HOUR, 10 * MINUTE
_MOST_DAYS = 400


def url_of(path: Path) -> str | None:
    match = _URL.match(str(path))
    return f"{match[1].lower()}://{str(path)[match.end() :]}" if match else None


def read(servers: Sequence[Server], reading: InputReading, progress: Callable[[int, int | None], None]) -> None:
    """All of it is fetched before any is diagnosed, so a server that fails halfway leaves no half a result."""
    reading.recognised("Prometheus server")
    low_ns, high_ns = _period(reading)
    windows, assembler = Windows(reading), assembler_of(reading.session)
    for server in servers:
        windows.discover(server, low_ns, high_ns)
    for window in windows.read(servers, low_ns - 1, high_ns):
        assembler.add(window.matrices, reading)
        progress((window.end_ns - low_ns) // SECOND, (high_ns - low_ns) // SECOND)
    reading.flush()
    if not reading.report.rows.total() and not assembler.catalog.pods:
        what = "no sample of a metric" if any(windows.metrics.values()) else "no metric"
        reading.note(
            f"From {format_time(low_ns)} to {format_time(high_ns)} it has {what} that fabricscope knows. "
            "Check --from and --to, and see readers.paths in the config."
        )
    elif reading.settings.from_time is None:
        reading.note(f"Without --from, the {format_duration(high_ns - low_ns)} up to {format_time(high_ns)} were read.")


def _period(reading: InputReading) -> tuple[int, int]:
    low_ns, high_ns = period_of(reading.settings)
    now_ns = time.time_ns() // SECOND * SECOND
    high_ns = min(high_ns or now_ns, now_ns + HOUR)
    if low_ns is None:
        return high_ns - (_TO_INSPECT_NS if reading.session.assume else _BY_DEFAULT_NS), high_ns
    if high_ns - low_ns > _MOST_DAYS * DAY:
        raise InputError(f"--from is more than {_MOST_DAYS} days before --to; ask a server for less at a time")
    return low_ns, high_ns
