"""/sys/class/infiniband, live or copied."""

import time
from pathlib import Path

from fabricscope.ingest.readers.reading import InputReading


def ports_in(folder: Path) -> list[Path]:
    """Of the class folder, or of one adapter's."""
    found = [*folder.glob("ports/[0-9]*"), *folder.glob("*/ports/[0-9]*")]
    return sorted(port for port in found if (port / "counters").is_dir() or (port / "hw_counters").is_dir())


def read(folder: Path, reading: InputReading) -> None:
    live = folder.resolve().is_relative_to("/sys")
    for port in ports_in(folder):
        values = {}
        for file in (
            port / "state",
            port / "rate",
            *sorted(port.glob("counters/*")),
            *sorted(port.glob("hw_counters/*")),
        ):
            try:
                if file.is_file():
                    with file.open(errors="replace") as text:
                        values[f"rdma/{file.name}"] = text.read(100).strip()
            except OSError:
                reading.skip("files that the driver would not give")
        ts_ns = time.time_ns() if live else reading.time()
        tags = {"port": f"{port.resolve().parent.parent.name}:{port.name}"}
        with reading.rejecting(str(port)):
            reading.counters(reading.detail("device"), ts_ns, tags, values)
