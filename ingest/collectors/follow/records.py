"""Turns the chunks of one growing file into rows, whether it is a table in CSV, a collector's records or a log."""

import re
from dataclasses import replace

from fabricscope.ingest.collectors.follow.chunks import Chunk
from fabricscope.ingest.readers import registry
from fabricscope.ingest.readers.formats import delimited
from fabricscope.ingest.readers.formats.delimited import Header
from fabricscope.ingest.readers.logs import lines
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source, is_compressed
from fabricscope.model.errors import InputError

_RECORD = re.compile(r"[{\[]\n(?:[ \t].*\n)*+[}\]].*\n?|.*\n|.+")
_HEADER_WITHIN = 100


class Records:
    def __init__(self, reading: InputReading, header: Header | None) -> None:
        self.reading, self.header = reading, header
        self._log: lines.Log | None = None
        self._are_messages = False

    def read(self, chunk: Chunk) -> None:
        """Raises `InputError` if the file is of a kind that cannot be followed. Bad lines go to `rejects`."""
        reading = self.reading
        assert reading.path is not None
        source = Source(reading.path, reading.settings.limits, data=chunk.data)
        if chunk.line == 1 and not reading.report.rows:
            is_binary = is_compressed(chunk.data) or b"\0" in chunk.data[:100]
            if kind := "a compressed or binary file" if is_binary else registry.read_only_whole(source, reading):
                raise InputError(f"{reading.report.source}: {kind} cannot be followed; send it without --follow")
        try:
            self._read(source, chunk.line)
        except InputError as error:
            reading.position = chunk.line
            reading.reject(str(error))
        reading.flush()

    def _read(self, source: Source, line: int) -> None:
        reading = self.reading
        if line == 1 and self.header:  # what goes on after a rotation may have no header of its own
            self.header = replace(self.header, line=0)
        may_have_header = line == 1 or (line < _HEADER_WITHIN and not self.header and not reading.report.rows)
        if may_have_header and delimited.recognises(source, reading.table):
            header = delimited.header_of(source, reading)
            self.header = header and replace(header, line=header.line + line - 1)
        if self.header:
            reading.recognised("CSV")
            delimited.read(source, reading, self.header, line)
            return
        text = source.text()
        self._are_messages = self._are_messages or registry.holds_messages(source, reading)
        if self._are_messages:
            for record in _RECORD.findall(text):
                reading.position, line = line, line + record.count("\n")
                registry.read_message(record.encode(errors="replace"), reading)
            return
        reading.report.is_log, self._log = True, self._log or lines.Log(reading)
        self._log.lines = line - 1
        self._log.read_block(text)
        self._log.end()
