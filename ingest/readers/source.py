"""A file's bytes and text, whatever its compression, encoding and line endings, within the limits."""

import codecs
import importlib
import io
import json
import lzma
import re
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import IO

from fabricscope.ingest.readers.settings import MB, Limits
from fabricscope.model.errors import InputError
from fabricscope.model.units import format_bytes

_HEAD_BYTES = 256 * 1024
_BLOCK_BYTES = 8 * MB
_ALWAYS_ALLOWED = 32 * MB
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma", b"\x28\xb5\x2f\xfd": "zstandard"}


def is_compressed(start: bytes) -> bool:
    return start.startswith(tuple(_COMPRESSIONS))


class LimitError(InputError):
    """Input beyond a stated limit."""

    def __init__(self, what: str, limit: str) -> None:
        super().__init__(f"{what}; if it is sound, raise readers.limits.{limit} in the config")


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 were nearly always saved by Windows."""
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252", errors="replace"), error.end


codecs.register_error("fabricscope-windows", _as_windows_text)


class Source:
    def __init__(
        self,
        path: Path,
        limits: Limits,
        reached: Callable[[int], None] = lambda position: None,
        data: bytes | None = None,
    ) -> None:
        """`reached` is told how far into the file the reading has come. `data` is a part of it, read already."""
        self.path = path
        self._reached = reached
        self.limits = limits
        self.cut_short = False
        """The compressed stream broke off. What came before it was read."""
        self._compressed = False
        # A pipe can be read only once, and recognising a format needs a second look.
        self._piped = io.BytesIO(data) if data is not None else None if path.is_file() else self._drain()

    @cached_property
    def head_bytes(self) -> bytes:
        """Compressed data is followed further, which is quick, so that a bomb is refused before any parsing."""
        head, total = b"", 0
        for chunk in self._chunks(_HEAD_BYTES):
            head, total = (head + chunk if len(head) < _HEAD_BYTES else head), total + len(chunk)
            if total >= (2 * _ALWAYS_ALLOWED if self._compressed else _HEAD_BYTES):
                break
        return head

    @cached_property
    def head(self) -> str:
        """The start of the text, to recognise it by."""
        return self._decoder().decode(self.head_bytes, final=len(self.head_bytes) < _HEAD_BYTES)

    def data(self) -> bytes:
        whole = bytearray()
        for chunk in self._chunks(_BLOCK_BYTES):
            whole += chunk
            if len(whole) > self.limits.document_bytes:
                raise LimitError(f"it holds more than {format_bytes(self.limits.document_bytes)}", "document_bytes")
        return bytes(whole)

    def text(self) -> str:
        return self._decoder().decode(self.data(), final=True)

    def blocks(self, whole_documents: bool = False) -> Iterator[str]:
        """Runs of whole lines. JSON may keep a whole document on one line."""
        limit = "document_bytes" if whole_documents else "message_bytes"
        longest, decoder = getattr(self.limits, limit), self._decoder()
        parts, waiting, size = list[str](), 0, 0
        for chunk in self._chunks(min(_BLOCK_BYTES, longest)):
            text = decoder.decode(chunk)
            end = text.rfind("\n") + 1
            if waiting + (text.find("\n") if end else len(text)) > longest:
                raise LimitError(f"a line is longer than {format_bytes(longest)}", limit)
            waiting = len(text) - end if end else waiting + len(text)
            size += len(text)
            if end and size >= _BLOCK_BYTES:
                yield "".join([*parts, text[:end]])
                parts, size = [text[end:]], 0
            else:
                parts.append(text)
        rest = "".join([*parts, decoder.decode(b"", final=True)])
        if self.cut_short and not whole_documents:
            rest = rest[: rest.rfind("\n") + 1]
        if rest:
            yield rest

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1."""
        return enumerate((line for block in self.blocks() for line in block.removesuffix("\n").split("\n")), 1)

    def _decoder(self) -> io.IncrementalNewlineDecoder:
        # A log that was rotated while in use can begin with a run of zeros.
        encoding = json.detect_encoding(re.sub(rb"^\0{4,}", b"", self.head_bytes))
        return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("fabricscope-windows"), True)

    def _drain(self) -> IO[bytes]:
        """Into a file without a name, which only this process can read."""
        copy = tempfile.TemporaryFile(prefix="fabricscope-")  # noqa: SIM115
        weakref.finalize(self, copy.close)
        with self.path.open("rb") as pipe:
            while chunk := pipe.read(MB):
                if copy.write(chunk) and copy.tell() > self.limits.pipe_bytes:
                    raise LimitError(f"it holds more than {format_bytes(self.limits.pipe_bytes)}", "pipe_bytes")
        return copy

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        if self._piped is None:
            return self.path.open("rb")
        self._piped.seek(0)
        return nullcontext(self._piped)

    def _chunks(self, size: int) -> Iterator[bytes]:
        with self._open() as file:
            magic = file.read(6)
            file.seek(0)
            library = next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None)
            if library is None:
                while chunk := file.read(size):
                    yield chunk
                    self._reached(file.tell())
                return
            module, total, self._compressed = importlib.import_module(library), 0, True
            damage = (EOFError, OSError, zlib.error, lzma.LZMAError, getattr(module, "ZstdError", OSError))
            stream = module.open(file, "rb")
            try:
                while chunk := stream.read1(size):
                    total += len(chunk)
                    if total > max(_ALWAYS_ALLOWED, file.tell() * self.limits.expansion):
                        raise LimitError(f"it expands more than {self.limits.expansion} times", "expansion")
                    yield chunk
                    self._reached(file.tell())
            except EOFError:
                self.cut_short = True
            except damage as error:
                raise InputError(f"the compressed data is damaged ({error}); copy the file again") from None
