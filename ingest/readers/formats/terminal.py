"""Saved terminal output: the prompts and dates around a command's own lines, and tables ruled with dashes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

RULE = re.compile(r"^ *-{2,}( +-{2,})+ *$", re.MULTILINE)
# What pdsh and clush put before each line.
FROM_HOST = r"(?:(?P<host>[\w.-]+): )?"

PROMPT = re.compile(
    r"(?:\([\w.-]+\) )?\[?[\w.-]+@(?P<host>[\w.-]+)[^$#]{0,200}[$#] ?(?P<command>.*)"
    r"|(?P<switch>[\w.-]+)[#>] ?(?P<show>sh.*)"
)
_STAMP = re.compile(r"1\d{9}(\.\d+|\d{3}|\d{6}|\d{9})?|20\d\d-\d\d-\d\d[T ]\d\d:.{2,30}")
_DATES = (
    "%a %b %d %H:%M:%S UTC %Y",
    "%a %d %b %Y %I:%M:%S %p UTC",
    "%a %b %d %I:%M:%S %p UTC %Y",
    "%a %d %b %H:%M:%S UTC %Y",
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass
class Transcript:
    """Follows the prompts and the output of `date`, so that one file can hold many devices and times."""

    reading: InputReading
    host: str | None = None
    prompt: str = ""
    """The whole line, which may show the working folder."""
    command: str = ""
    ts_ns: int | None = None

    def lines(self, source: Source) -> Iterator[str]:
        """A prompt or a date comes as an empty line, before it takes effect: it ends what came before."""
        for self.reading.position, raw in source.lines():
            line = _COLOUR.sub("", raw).expandtabs().rstrip()
            prompt, stamp = PROMPT.fullmatch(line), date_of(line.strip())
            yield "" if prompt or stamp else line
            if prompt:
                self.prompt = line
                self.host, self.command = prompt["host"] or prompt["switch"], prompt["command"] or prompt["show"] or ""
            self.ts_ns = stamp or self.ts_ns
        yield ""

    def device(self) -> str:
        return self.reading.detail("device", self.host)

    def time(self) -> int:
        return self.ts_ns or self.reading.time()


@dataclass
class RuledTable:
    above: str
    """The last text before the header, which may be its title."""
    titles: list[str]
    rows: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    """Line numbers, and cells by lower-case title."""


def ruled_tables(transcript: Transcript, source: Source) -> Iterator[RuledTable]:
    """Cells can hold blanks or nothing, so they are cut where the dashes are."""
    table, recent, cuts, end = None, ["", ""], list[tuple[int, int | None]](), 0
    for line in transcript.lines(source):
        if RULE.fullmatch(line):
            if table:
                table.rows = table.rows[:-1]
                yield table
            spans = [match.span() for match in re.finditer("-+", line)]
            edges = [start - 1 for start, _ in spans[1:]]
            cuts = list(zip([0, *edges], [*edges, None], strict=True))
            table, end = RuledTable(recent[0], [recent[1][a:b].strip().lower() for a, b in cuts]), spans[-1][1]
            right_aligned = len(recent[1]) == end
        elif table and (not line.strip("- ") or line.startswith(("Total entries", "For namespace", "Last cached"))):
            yield table
            table = None
        elif table:
            cells = [line[a:b].strip() for a, b in cuts]
            torn = any(b and len(line) > b and " " not in line[b - 1 : b + 1] for _, b in cuts)
            if torn or (right_aligned and len(line) < end and cells[-1][-1:].isdigit()):
                words = re.split(r"\s{2,}", line.strip())
                cells = words if torn and len(words) == len(cuts) else []
            if cells:
                table.rows.append((transcript.reading.position, dict(zip(table.titles, cells, strict=True))))
            else:
                transcript.reading.reject("the row does not line up with its header", line)
        if line and not RULE.fullmatch(line):
            recent = [recent[1], line]
        if line.startswith("Last cached time"):
            transcript.reading.note(
                "These counters were cleared on the switch, so they are differences from a saved copy, and read 0 "
                "after a restart. Prefer a COUNTERS_DB dump or gNMI."
            )


def titles_in(source: Source) -> list[str]:
    """The lines above rules at the start of the file, in lower case and with single blanks."""
    lines = _COLOUR.sub("", source.head).split("\n")
    return [" ".join(above.lower().split()) for above, line in pairwise(lines) if RULE.fullmatch(line)]


def date_of(line: str) -> int | None:
    try:
        if _STAMP.fullmatch(line):
            return scalars.timestamp(line)
    except ValueError:
        return None
    for layout in _DATES if "UTC" in line and len(line) < 40 else ():
        try:
            return scalars.timestamp(int(datetime.strptime(line, layout).replace(tzinfo=UTC).timestamp()))
        except ValueError:
            continue
    return None
