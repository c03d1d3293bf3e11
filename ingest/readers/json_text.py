"""JSON as it is saved: one document, one a line, or indented ones with other text between them."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import LimitError, Source
from fabricscope.model.units import format_bytes

# Fractions stay text, so that no timestamp or counter passes through a float. Profilers leave tabs in strings.
DECODER = json.JSONDecoder(parse_float=str, parse_constant=str, strict=False)
SOUND = msgspec.json.Decoder(float_hook=str)
"""For one document without a flaw, as a collector's message is. It is quicker."""
START = re.compile(r'\{\s*["}]|\[\s*[\[{\]]')

_LINE_THAT_STARTS = re.compile(r"^[{\[]", re.MULTILINE)
_TELEMETRY = re.compile(r'[\[{\s]*"(name|source|timestamp|fields|metrics|header|ts_ns|job|table)"')
_SPACE = re.compile(r"[\s,\ufeff]*")


def too_deep(reading: InputReading) -> LimitError:
    return LimitError(f"it is nested more than {reading.settings.limits.nesting} deep", "nesting")


class Documents:
    """Streams them. After a damaged one, reading goes on at the next line that starts a document."""

    def __init__(self, reading: InputReading, blocks: Iterator[str], line: int | None = 1) -> None:
        """Without a line number, as in a message, rejects keep the reading's position."""
        self._numbered = line is not None
        self._reading = reading
        self._blocks = blocks
        self._text, self._at, self._line = "", 0, line or 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Each with the number of its first line."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at == len(self._text):
                if not self._read_more():
                    return
            elif self._text[self._at] not in "{[":
                self._reading.skip("lines of text between documents")
                self._move_to(self._text.find("\n", self._at) + 1 or len(self._text))
            else:
                yield from self._next()

    def _next(self) -> Iterator[tuple[int, Any]]:
        try:
            document, end = DECODER.raw_decode(self._text, self._at)
        except RecursionError:
            raise too_deep(self._reading) from None
        except ValueError as error:
            stop = getattr(error, "pos", self._at)
            if _SPACE.match(self._text, stop).end() < len(self._text) or not self._read_more():  # type: ignore[union-attr]
                self._give_up(stop, getattr(error, "msg", "a number is too long"))
            return
        self._check_size(end - self._at)
        yield self._line, document
        self._move_to(end)

    def _give_up(self, stop: int, problem: str) -> None:
        following = _LINE_THAT_STARTS.search(self._text, self._at + 1)
        end = following.start() if following else len(self._text)
        if self._numbered:
            self._reading.position = self._line + self._text.count("\n", self._at, min(stop, end - 1))
        # Unless it starts like telemetry, only its first key is kept: it may be a switch's config, credentials and all.
        start = self._text[self._at : min(end, self._at + 1000)]
        streamed = _TELEMETRY.match(start)
        self._reading.reject(
            f"not valid JSON: {problem.removesuffix(' at')}", start if streamed else start.partition(":")[0]
        )
        self._move_to(end)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._reading.settings.limits.document_bytes):
            raise LimitError(f"a JSON document is larger than {format_bytes(limit)}", "document_bytes")

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        """Four times what is waiting, so that a long document is not parsed again for each block."""
        parts, limit = [self._text[self._at :]], self._reading.settings.limits.document_bytes
        self._check_size(len(parts[0]))
        size = 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size >= min(3 * len(parts[0]), limit):
                break
        if size:
            self._text, self._at = "".join(parts), 0
        return size > 0


def is_json(source: Source) -> bool:
    """A document starts one of the first lines; a prompt or a banner may come before it."""
    head = source.head.lstrip()
    end = sum(len(line) + 1 for line in head.split("\n", 50)[:50])
    return any(START.match(head, match.start()) for match in _LINE_THAT_STARTS.finditer(head, 0, end))


def first_documents(source: Source) -> Iterator[Any]:
    """Those that begin a line at the file's start. One that is damaged, or goes on beyond that, is None."""
    for start in islice(_LINE_THAT_STARTS.finditer(source.head), 200):
        try:
            yield from (
                DECODER.raw_decode(source.head, start.start())[:1] if START.match(source.head, start.start()) else ()
            )
        except (ValueError, RecursionError):
            yield None
