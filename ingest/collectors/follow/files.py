"""One growing file, followed by its name through rotation and truncation.

A place in it is an offset with a digest of the bytes around its start and before that offset. So the place is found
again in whichever file has those bytes now: the same one, a renamed one, or the copy made before a truncation.
"""

import gzip
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from fabricscope.ingest.collectors.follow.chunks import CHUNK_BYTES, Chunk, whole

# A program writes on to a renamed file until it is told to open the new one.
LINGER_S = 30.0
_COMPARED_BYTES = 1024
_SUFFIX = re.compile(r"[.-]\d[\d_-]*(?:\.gz)?")

log = logging.getLogger(__name__)


class Place(BaseModel, frozen=True):
    inode: int
    offset: int = 0
    line: int = 1
    digest: str = ""
    modified_ns: int = 0


def rotated_from(path: Path) -> list[Path]:
    """The names that it may have had, as `kern.log` for `kern.log.1` and `kern.log-20260131.gz`."""
    name = path.name
    return [path.with_name(name[:at]) for at in range(1, len(name)) if _SUFFIX.fullmatch(name, at)]


class _Part:
    """An open file that has, or once had, the followed name."""

    def __init__(self, path: Path, is_current: bool) -> None:
        self.is_current, self._grew_at = is_current, time.monotonic()
        self._file: IO[bytes] = path.open("rb", buffering=0)
        status = os.fstat(self._file.fileno())
        self.place = Place(inode=status.st_ino, modified_ns=status.st_mtime_ns)
        if path.suffix == ".gz" and not is_current:
            with self._file as packed, suppress(EOFError, gzip.BadGzipFile, zlib.error):
                self._file = tempfile.TemporaryFile(prefix="fabricscope-", buffering=0)  # noqa: SIM115
                shutil.copyfileobj(gzip.GzipFile(fileobj=packed), self._file)

    @property
    def is_over(self) -> bool:
        return not self.is_current and time.monotonic() - self._grew_at >= LINGER_S

    def retire(self) -> None:
        if self.is_current:
            self.is_current, self._grew_at = False, time.monotonic()

    def holds(self, place: Place) -> bool:
        return self._digest(place.offset) == place.digest if place.offset else place.inode == self.place.inode

    def read(self, longest: int) -> Chunk | None:
        place, modified_ns = self.place, os.fstat(self._file.fileno()).st_mtime_ns
        start = place.offset
        # A program that does not append leaves a run of zeros where its file was truncated.
        while place.line == 1 and (arrived := self._at(start, CHUNK_BYTES)).startswith(b"\0"):
            start += len(arrived) - len(arrived.lstrip(b"\0"))
        arrived = self._at(start, CHUNK_BYTES)
        if not (data := whole(arrived, longest)) and len(arrived) == CHUNK_BYTES:
            data = whole(arrived := self._at(start, longest + 1), longest)
        data = data or (arrived if self.is_over else b"")
        end = start + len(data)
        # It may be truncated at any moment, and what was read must then not count.
        digest = self._digest(end) if data else ""
        if not data or self._at(end - 1, 1) != data[-1:] or not self.holds(place):
            return None
        line, self._grew_at = place.line + data.count(b"\n"), time.monotonic()
        self.place = Place(inode=place.inode, offset=end, line=line, digest=digest, modified_ns=modified_ns)
        return Chunk(data, place.line)

    def close(self) -> None:
        self._file.close()

    def _at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _digest(self, offset: int) -> str:
        size = min(offset, _COMPARED_BYTES)
        return hashlib.sha256(self._at(0, size) + self._at(offset - size, size)).hexdigest()


class GrowingFile:
    ended = False

    def __init__(self, path: Path, longest: int, places: list[Place]) -> None:
        """`places` are those of an earlier run. Without any it starts at the top, and leaves older rotations out."""
        self._path, self._longest = path, longest
        self._parts: list[_Part] = []
        self._newest_ns = max((place.modified_ns for place in places), default=0)
        self._reopen(places)

    @property
    def places(self) -> list[Place]:
        """Empty once the file is gone and has been read."""
        return [part.place for part in self._parts]

    def read(self) -> list[Chunk]:
        """Older files first, and about a chunk's worth in all."""
        current = next((part for part in self._parts if part.is_current), None)
        if (current and current.place.inode) != _inode(self._path) or (current and not current.holds(current.place)):
            self._reopen(self.places)
        chunks = []
        for part in list(self._parts):
            if chunk := part.read(self._longest):
                self._newest_ns = max(self._newest_ns, part.place.modified_ns)
                chunks.append(chunk)
                if len(chunk.data) > CHUNK_BYTES // 2:
                    break
            elif part.is_over:
                part.close()
                self._parts.remove(part)
        return chunks

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _reopen(self, places: list[Place]) -> None:
        found = self._open_since(min((place.modified_ns for place in places), default=None))
        before, resumed, copies = {part.place: part for part in self._parts}, list[_Part](), list[_Part]()
        for place in places:
            holders = [part for part in reversed(found) if part not in resumed and part.holds(place)]
            holder = next(
                (part for part in holders if part.place.inode == place.inode), holders[0] if holders else None
            )
            copies += [part for part in holders if not part.is_current]
            if holder:
                holder.place = place.model_copy(update={"inode": holder.place.inode})
                resumed.append(holder)
            elif (old := before.get(place)) and old.holds(place):  # moved elsewhere, or deleted
                old.retire()
                resumed.append(old)
            elif place is places[-1]:
                log.warning(
                    "%s was cut or replaced and left no copy, so any lines after %d are lost",
                    self._path,
                    place.line - 1,
                )
        unread = [
            part
            for part in found
            if part not in resumed
            and part not in copies
            and (part.is_current or part.place.modified_ns > self._newest_ns)
        ]
        kept = sorted(resumed + unread, key=lambda part: part.is_current)
        for part in {*self._parts, *found}.difference(kept):
            part.close()
        self._parts = kept

    def _open_since(self, since_ns: int | None) -> list[_Part]:
        """Its rotations that were written to since then, oldest first, and then the file itself."""
        found = []
        with suppress(FileNotFoundError):
            for path in () if since_ns is None else self._path.parent.iterdir():
                is_being_packed = path.suffix == ".gz" and path.with_suffix("").exists()
                if path.name.startswith(self._path.name) and self._path in rotated_from(path) and not is_being_packed:
                    with suppress(FileNotFoundError, IsADirectoryError):
                        found += [_Part(path, False)] if path.stat().st_mtime_ns >= (since_ns or 0) else []
        found.sort(key=lambda part: part.place.modified_ns)
        with suppress(FileNotFoundError):
            found.append(_Part(self._path, True))
        return found


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
