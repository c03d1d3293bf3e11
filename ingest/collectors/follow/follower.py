"""Finds the files and pipes to follow, and reads a little of each in turn, so that they keep in step."""

import logging
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from fabricscope.ingest.collectors.follow.chunks import STANDARD_INPUT, Pipe
from fabricscope.ingest.collectors.follow.files import GrowingFile, rotated_from
from fabricscope.ingest.collectors.follow.positions import Position, Positions
from fabricscope.ingest.collectors.follow.records import Records
from fabricscope.ingest.readers.folders import details_given, details_in, table_named, walk
from fabricscope.ingest.readers.prometheus.servers import url_of
from fabricscope.ingest.readers.reading import InputReading, Session, safe_text
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, concat

LOOK_EVERY_S = 1.0
_MOST_BYTES_A_POLL = 32 * 2**20
_PIPE_BYTES = 2**16

log = logging.getLogger(__name__)


class _Followed(NamedTuple):
    source: GrowingFile | Pipe
    records: Records


def check_paths(paths: Sequence[Path], settings: ReaderSettings) -> None:
    """A job may not have made its file or folder yet, but the folder above must be there."""
    details_given(settings, 0, len(paths))
    for path in paths:
        if url_of(path):
            raise InputError("--follow takes files, folders and pipes; `run --prometheus URL` follows a server")
        if not path.parent.is_dir():
            raise InputError(f"{path}: no such file or folder")
        if not path.exists() and path not in STANDARD_INPUT:
            log.warning("%s is not there yet; waiting for it", path)


class Follower:
    def __init__(self, paths: Sequence[Path], settings: ReaderSettings, positions: Positions) -> None:
        self._paths, self._settings, self._positions = paths, settings, positions
        self._emitted: list[Batch] = []
        self._followed: dict[Path, _Followed] = {}
        self._passed_over: set[Path] = set()
        self._say_once = lru_cache(100_000)(partial(log.warning, "%s"))
        self._looked_at = float("-inf")
        self.is_behind = False
        """The last poll read so much that more may be waiting."""

    @property
    def ended(self) -> bool:
        """Only pipes end."""
        return all(path in self._followed and self._followed[path].source.ended for path in self._paths)

    def poll(self, look: bool = False) -> Batch:
        """The rows of what has arrived. With `look`, in files that have only just appeared too."""
        if look or time.monotonic() - self._looked_at >= LOOK_EVERY_S:
            self._look()
        size = 0
        for path in list(self._followed):
            if size < _MOST_BYTES_A_POLL:
                self._followed[path] = self._followed.pop(path)  # to the back of the queue
                size += self._read(path)
        self.is_behind, rows = size >= _PIPE_BYTES // 2, concat(self._emitted)
        self._emitted.clear()
        return rows

    def confirm(self) -> None:
        """All rows so far have been delivered."""
        for path, (source, records) in list(self._followed.items()):
            if isinstance(source, GrowingFile):
                self._positions.save(path, Position(places=source.places, header=records.header))
                if not source.places:
                    del self._followed[path]

    def close(self) -> None:
        for followed in self._followed.values():
            followed.source.close()

    def _read(self, path: Path) -> int:
        source, records = self._followed[path]
        try:
            chunks = source.read()
            for chunk in chunks:
                records.read(chunk)
        except OSError as error:
            self._say_once(f"{path}: {error.strerror}; still trying")
            return 0
        except InputError as error:
            if path in self._paths:
                raise
            self._say_once(f"passed over {error}")
            self._pass_over(path)
            return 0
        report = records.reading.report
        for note in [*report.notes, *[f"rejected line {report.first_reject}"] * bool(report.rejected)]:
            self._say_once(f"{report.source}: {note}")
        return sum(len(chunk.data) for chunk in chunks)

    def _look(self) -> None:
        is_first, self._looked_at = self._looked_at < 0, time.monotonic()
        found = {each: number for number, path in enumerate(self._paths) for each in self._within(path)}
        self._passed_over &= found.keys()
        files = [one.source for one in self._followed.values() if isinstance(one.source, GrowingFile)]
        inodes = {place.inode for file in files for place in file.places}
        for path, number in found.items():
            # A rotation is read through the name that it had.
            if any(name in found or name in self._followed for name in rotated_from(path)):
                self._pass_over(path)
            elif path not in self._followed and path not in self._passed_over:
                try:
                    if path.is_file() and path.stat().st_ino in inodes and self._is_beside_others(path):
                        self._pass_over(path)
                    else:
                        self._followed[path] = self._open(path, number)
                except OSError as error:
                    if is_first and path in self._paths:
                        raise InputError(f"{path}: {error.strerror}") from None
                    self._say_once(f"{path}: {error.strerror}; still trying")

    def _is_beside_others(self, path: Path) -> bool:
        """Inodes of different file systems may be equal."""
        return any(other.parent == path.parent for other in self._followed)

    def _within(self, path: Path) -> list[Path]:
        try:
            if path.is_dir():
                return [each for each in walk(path) if not each.is_dir()]
            return [path] if path in STANDARD_INPUT or path.exists() else []
        except OSError as error:
            self._say_once(f"{path}: {error.strerror}; still trying")
            return []

    def _open(self, path: Path, number: int) -> _Followed:
        settings = self._settings
        given = details_given(settings, number, len(self._paths)) | details_in(path, settings)
        # A session each, so that what it remembers goes when the file does.
        reading = InputReading(
            Session(settings, self._emitted.append, streaming=True), safe_text(str(path)), path, given
        )
        reading.table = table_named(path)
        if path in STANDARD_INPUT or not path.is_file():
            return _Followed(Pipe(path, settings.limits.message_bytes), Records(reading, None))
        saved = self._positions.load(path)
        return _Followed(GrowingFile(path, settings.limits.message_bytes, saved.places), Records(reading, saved.header))

    def _pass_over(self, path: Path) -> None:
        self._passed_over.add(path)
        if followed := self._followed.pop(path, None):
            followed.source.close()
