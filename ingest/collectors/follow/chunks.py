"""Cuts what has arrived after its last whole record: a line, or an indented JSON document."""

import os
import re
import select
from pathlib import Path
from typing import NamedTuple

CHUNK_BYTES = 2**20
_OPEN_DOCUMENT = re.compile(rb"^[{\[]\r?\n(?:[ \t].*\n)*+\Z", re.MULTILINE)
STANDARD_INPUT = (Path("-"), Path("/dev/stdin"))


class Chunk(NamedTuple):
    data: bytes
    line: int
    """The number of its first."""


def whole(data: bytes, longest: int) -> bytes:
    """A record that is too long is let through, to be rejected, so that it cannot hold up the rest."""
    lines = data[: data.rfind(b"\n") + 1]
    unfinished = _OPEN_DOCUMENT.search(lines)
    records = lines[: unfinished.start()] if unfinished else lines
    return data if not records and len(data) > longest else records


class Pipe:
    def __init__(self, path: Path, longest: int) -> None:
        self._file = os.dup(0) if path in STANDARD_INPUT else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._ready = select.poll()
        self._ready.register(self._file, select.POLLIN)
        self._longest, self._rest, self._line = longest, b"", 1
        self.ended = False
        """Its writer has closed it. A named pipe may get another."""

    def read(self) -> list[Chunk]:
        parts = [self._rest]
        while sum(map(len, parts[1:])) < CHUNK_BYTES and self._ready.poll(0):
            parts.append(os.read(self._file, CHUNK_BYTES))
            self.ended = not parts[-1]
            if self.ended:
                break
        arrived = b"".join(parts)
        data = arrived if self.ended else whole(arrived, self._longest)
        line, self._rest, self._line = self._line, arrived[len(data) :], self._line + data.count(b"\n")
        return [Chunk(data, line)] if data else []

    def close(self) -> None:
        os.close(self._file)
