"""One growing file, followed by its name through rotation and truncation.

A place in it is an offset with a digest of the bytes around its start and before that offset. So the place is found
again in whichever file has those bytes now: the same one, a renamed one, or the copy made before a truncation.
"""

import glob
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
            os.utime(self._file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        self._first = self._at(0, 64)
        """What tells the file from its successor until some of it has been read."""

    @property
    def is_over(self) -> bool:
        return not self.is_current and time.monotonic() - self._grew_at >= LINGER_S

    @property
    def may_be_cut(self) -> bool:
        """While nothing has been read of it, any change may hide a truncation."""
        if self.place.offset:
            return not self.holds(self.place)
        status = os.fstat(self._file.fileno())
        return status.st_size > 0 or status.st_mtime_ns != self.place.modified_ns

    def is_start_of(self, other: "_Part") -> bool:
        size = os.fstat(self._file.fileno()).st_size
        return self._digest(size) == other._digest(size)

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
        is_same = (
            self.holds(place)
            if place.offset
            else not self.is_current or (self._first and self._at(0, len(self._first)) == self._first)
        )
        if not data or self._at(end - 1, 1) != data[-1:] or not is_same:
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
        if (current and current.place.inode) != _inode(self._path) or (current and current.may_be_cut):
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
        found = self._open_since(since_ns := min((place.modified_ns for place in places), default=None))
        if places and not any(part.holds(places[-1]) for part in found):  # it may have been rotated just then
            for part in found:
                part.close()
            found = self._open_since(since_ns)
        rotated_ns = max((part.place.modified_ns for part in found if not part.is_current), default=0)
        before, resumed, copies = {part.place: part for part in self._parts}, list[_Part](), list[_Part]()
        for place in places:
            holders = [part for part in reversed(found) if part not in resumed and part.holds(place)]
            holder = next(
                (part for part in holders if part.place.inode == place.inode), holders[0] if holders else None
            )
            copies += [part for part in holders if not part.is_current]
            if holder:
                holder.place = place.model_copy(update={"inode": holder.place.inode}) if place.offset else holder.place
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
        copies += [part for part in found if not part.is_current and any(map(part.is_start_of, resumed))]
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
        self._parts, self._newest_ns = kept, max(self._newest_ns, rotated_ns)

    def _open_since(self, since_ns: int | None) -> list[_Part]:
        """Its rotations that were written to since then, oldest first, and then the file itself."""
        current, found = [], []
        with suppress(FileNotFoundError):
            current.append(_Part(self._path, True))
        for path in () if since_ns is None else _rotations(self._path):
            # It may be compressed at any moment, and goes when that is done.
            for name in (path, Path(f"{path}.gz")):
                with suppress(FileNotFoundError, IsADirectoryError):
                    found += [_Part(name, False)] if name.stat().st_mtime_ns >= (since_ns or 0) else []
                    break
        found.sort(key=lambda part: part.place.modified_ns)
        if found and current and found[-1].is_start_of(current[0]):  # a copy whose original is not truncated yet
            found.pop().close()
        return found + current


def _rotations(path: Path) -> set[Path]:
    """By their names before any compression."""
    beside = (each for each in path.parent.glob(f"{glob.escape(path.name)}?*") if path in rotated_from(each))
    return {each.with_name(each.name.removesuffix(".gz")) for each in beside}


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
