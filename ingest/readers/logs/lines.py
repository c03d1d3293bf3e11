"""Reads a log in one pass. Only what a pattern matches is kept, since logs hold secrets."""

import re
from typing import Any

import polars as pl

from fabricscope.ingest.readers.formats import terminal
from fabricscope.ingest.readers.logs import envelopes, origin
from fabricscope.ingest.readers.logs.columns import as_columns
from fabricscope.ingest.readers.logs.envelopes import Envelope
from fabricscope.ingest.readers.logs.events import Event, Logs
from fabricscope.ingest.readers.logs.patterns import Patterns, last_lines, patterns_for
from fabricscope.ingest.readers.logs.stamps import PREFIX_CHARS, NearbyStamps, Stamp, stamp_at, stamp_in, uptime_in
from fabricscope.ingest.readers.reading import InputReading, safe_text
from fabricscope.ingest.readers.settings import LogPattern
from fabricscope.ingest.readers.source import Source

NAME = "log"
UNKNOWN = "lines that match no pattern"

_LINES_LOOKED_BACK, _LINES_RECOGNISED_BY, _PROMPT_CHARS = 1000, 400, 400
_DATE_CHARS = 40
_MOST_HANDLES, _LINES_WITH_RANKS = 1_000_000, 50_000
_LIKE_A_LOG = re.compile(r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-][\d:]+)?[ \]]|^\[ *\d+\.\d{6}\]|\[rank\d+\]")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a]|\A\s*(?:\{|\[\s*[{\"])")
_IN_JSON = re.compile(r'\s*(?:[{"]|\[\s*[{"])')


def has_events(source: Source, reading: InputReading) -> bool:
    """Whether a line at its start matches a pattern. A row of `events` does not count."""
    patterns = _patterns(reading)
    found = pl.concat(one["line"] for one in patterns.candidates(_numbered(source.head, 0)))
    texts = ((one.text if (one := envelopes.opened(line)) else line) for line in found)
    return any(any(patterns.matches(text)) for text in texts if not _IN_JSON.match(text))


def looks_like_a_log(source: Source) -> bool:
    """For one that may have no line of interest, or only at its end."""
    lines = [line[:PREFIX_CHARS] for line in source.head.split("\n", _LINES_RECOGNISED_BY)[:-1]]
    marked = sum(bool(_LIKE_A_LOG.search(line)) for line in lines if not _IN_JSON.match(line))
    if source.path.suffix in (".log", ".out", ".err") and not _NOT_TEXT.search(source.head):
        return True
    return 10 * marked >= len(lines) > 0 or envelopes.opened(source.head.partition("\n")[0]) is not None


def starts_with_python(text: str) -> bool:
    """Trainers print their figures as a dict, which is no JSON."""
    return text.startswith("{'")


def read(source: Source, reading: InputReading) -> None:
    log = Log(reading)
    for block in source.blocks():
        log.read_block(block)
    log.end()
    if log.matched or (not reading.report.formats and looks_like_a_log(source)):
        reading.recognised(NAME)
        reading.report.is_log = True
        reading.skip(UNKNOWN, max(0, log.lines - log.matched))
        if not log.matched:
            reading.note("It was read as a log, and has no line about a fault, a step or a job's ranks.")


class Streams:
    """The logs that come in messages, by their partitions."""

    def __init__(self) -> None:
        self._logs: dict[InputReading, Log] = {}

    def finish(self) -> None:
        """Their events are stored whenever a partition is flushed."""

    def of(self, reading: InputReading) -> "Log":
        return self._logs.get(reading) or self._logs.setdefault(reading, Log(reading))


def read_streamed(line: str, reading: InputReading) -> bool:
    """Whether the partition has shown itself to carry a log, by this line or an earlier one."""
    known = reading.session.collector(Streams).of(reading).read_line(Envelope(line))
    if known or starts_with_python(line) or _LIKE_A_LOG.search(line[:PREFIX_CHARS]):
        reading.recognised(NAME)
        reading.report.is_log = True
    reading.skip(UNKNOWN, not known and reading.report.is_log)
    return reading.report.is_log


def read_record(record: dict[str, Any], reading: InputReading) -> None:
    reading.report.is_log = True
    reading.skip(UNKNOWN, not reading.session.collector(Streams).of(reading).read_line(envelopes.contents(record)))


class Log:
    """One file or partition, with what its earlier lines said of the later ones."""

    def __init__(self, reading: InputReading) -> None:
        self._reading, self._patterns = reading, _patterns(reading)
        self._logs = reading.session.collector(Logs)
        self._pending = self._logs.of(reading)
        self.lines = self.matched = 0
        self._stamp: Stamp | None = None
        self._nearby: NearbyStamps | None = None
        self._host: str | None = None
        """Of the last prompt."""
        self._details: dict[str, Any] = {}
        self._communicators: dict[tuple[Any, ...], str] = {}
        self._held: list[pl.DataFrame] = []
        self._held_limit = 0
        path = reading.path
        self._of_file = {"rank": origin.rank_of(path), "attempt": origin.attempt_of(path)} if path else {}

    def read_block(self, block: str) -> None:
        """Whole lines."""
        lines = _numbered(block, self.lines)
        found, last = self._patterns.candidates(lines)
        self._nearby = NearbyStamps(lines["line"])
        if not self.lines and self._reading.path:
            self._pending.highest_rank = _highest_rank(lines["line"], self._of_file["rank"])
        self._pending.dated = self._pending.dated or self._nearby.with_year()
        for number, line, words in found.iter_rows():
            self._reading.position = number
            if not self.read_line(envelopes.opened(line) or Envelope(line), words):
                self._follow_terminal(line)
        self._nearby, self.lines = None, self.lines + lines.height
        self._follow(NearbyStamps(lines["line"].tail(_LINES_LOOKED_BACK)).before(_LINES_LOOKED_BACK))
        self._hold(last)

    def end(self) -> None:
        held, self._held = last_lines(pl.concat(self._held)).select("number", "line").rows() if self._held else [], []
        for self._reading.position, line in held:
            self.read_line(envelopes.opened(line) or Envelope(line))

    def read_line(self, line: Envelope, words: list[str] | None = None) -> bool:
        """Whether it matched."""
        matched = False
        for pattern, before, fields in self._patterns.matches(line.text, words):
            matched, stamp = True, line.stamp or stamp_in(before)
            self._follow(stamp)
            if pattern.kind == "detail":
                self._details |= fields
                continue
            fields, self._details = self._details | fields if pattern.kind == "exit" else fields, {}
            event = Event(self._reading.position, self._row(pattern, fields, line), pattern.about == "job", stamp)
            if stamp is None:
                event.uptime_ns, event.before = uptime_in(before), self._stamp
                if self._nearby:
                    at = self._reading.position - self.lines - 1
                    event.before, event.after = self._nearby.before(at) or self._stamp, self._nearby.after(at)
            self._logs.add(self._pending, event)
        self.matched += matched
        return matched

    def _hold(self, lines: pl.DataFrame) -> None:
        self._held.append(lines)
        self.matched += lines.height
        if sum(map(len, self._held)) > self._held_limit:
            # Through Arrow, since each line would otherwise keep its whole block in memory.
            kept = last_lines(pl.concat(self._held)).to_arrow(compat_level=pl.CompatLevel.oldest())
            self._held, self._held_limit = [pl.DataFrame(kept)], 2 * kept.num_rows

    def _follow(self, stamp: Stamp | None) -> None:
        self._stamp = stamp or self._stamp
        if stamp and stamp.year:
            self._pending.dated = stamp

    def _follow_terminal(self, line: str) -> None:
        if prompt := terminal.PROMPT.fullmatch(line[:_PROMPT_CHARS]):
            self._host = prompt["host"] or self._host
        elif len(line) < _DATE_CHARS and (date_ns := terminal.date_of(line.strip())):
            self._follow(stamp_at(date_ns))

    def _row(self, pattern: LogPattern, fields: dict[str, Any], line: Envelope) -> dict[str, Any]:
        row = {"kind": pattern.kind, "source": pattern.source} | (self._of_file if pattern.about == "job" else {})
        wrapped = {"job": line.job} if line.job and pattern.about == "job" else {}
        row |= as_columns(wrapped | {"device": line.device or self._reading.given.get("device")} | fields)
        if pattern.about == "device" and not row["device"]:
            row["device"] = self._host or self._guessed_host()
        if handle := fields.get("handle"):
            row["communicator"] = self._communicator(row, handle)
        return row

    def _guessed_host(self) -> str:
        host = safe_text(origin.host_of(path)) if (path := self._reading.path) and path.is_file() else "unknown-device"
        self._reading.note(f"It does not say which device it is from, so that is called {host}. --device names it.")
        return host

    def _communicator(self, row: dict[str, Any], handle: str) -> str:
        """A call names its communicator by an address in its own process. Ranks make theirs in the same order."""
        if len(self._communicators) > _MOST_HANDLES:
            self._communicators.clear()
        known, process = self._communicators, (row["device"], row.get("pid"))
        if row["kind"] == "joined" or (*process, handle) not in known:
            size = row.get("n_ranks")
            nth = known[*process, size] = str(int(known.get((*process, size), 0)) + 1)
            known[*process, handle] = row.get("communicator") or f"{size} ranks #{nth}"
        return known[*process, handle]


def _highest_rank(lines: pl.Series, of_file: int | None) -> int | None:
    """A rank that falls silent is known only by what it wrote before."""
    ranks = lines.head(_LINES_WITH_RANKS).str.extract(r"\[rank(\d{1,6})\]").cast(pl.Int64, strict=False).drop_nulls()
    return max(ranks.unique(), default=of_file)


def _patterns(reading: InputReading) -> Patterns:
    return patterns_for(reading.settings.log_patterns, reading.settings.log_prefixes)


def _numbered(block: str, before: int) -> pl.DataFrame:
    """The empty line in front keeps any text from being taken for compressed data."""
    return pl.read_lines(b"\n" + block.encode(errors="replace"), name="line").with_row_index("number", before)[1:]
