"""What a reader reports to: rows, counters, rejects and notes of one file or topic partition."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Protocol, TypeVar

import polars as pl

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.metrics.samples import Samples
from fabricscope.ingest.readers.report import Report
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.validation.cells import Spelling, TimeUnit, tidied, unit_of_times
from fabricscope.ingest.validation.rows import PAYLOAD_CHARS, Positions, conform, rejects_frame
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import EPOCH, REJECTS, TABLES

# What data of the wrong shape raises inside a reader.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)

_FLUSH_VALUES = 500_000
_MOST_NAMES = 5_000
_SERIALS = count(1)
_STAMP_IN_NAME = re.compile(
    r"(?<!\d)(?:(20\d\d)-?(\d\d)-?(\d\d)[T_ -]?(\d\d)[:._-]?(\d\d)[:._-]?(\d\d)(\.\d+)?([+-]\d\d:?\d\d)?"
    r"|(1\d{9}(?:\d{3}){0,3}))(?!\d)"
)
_EXAMPLES = {"device": "leaf1", "interface": "eth0", "time": "2026-01-31T22:00:00Z"}


class MissingDetailError(InputError):
    """The file does not say which device, interface or time it is about."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"it does not say which {detail} it is from: give --{detail} {_EXAMPLES[detail]} "
            f"(once, or once for each path), or --path-pattern if the file's path holds it"
        )


class Collector(Protocol):
    """Holds what only makes sense beside other files or messages, such as one rank's trace."""

    def finish(self) -> None: ...


C = TypeVar("C", bound=Collector)
T = TypeVar("T")


class Session:
    """What the readers of one run share."""

    def __init__(self, settings: ReaderSettings, emit: Callable[[Batch], None], streaming: bool = False) -> None:
        self.settings = settings
        self.emit = emit
        self.streaming = streaming
        self.assume = False
        """Stand in for missing details, with a note, to show what a file holds."""
        self.notes: list[str] = []
        self.port_aliases: dict[tuple[str, str], str] = {}
        self.port_synonyms: dict[tuple[str, str], str] = {}
        """A port's other name, for a topology that uses it."""
        self._shared: dict[Any, Any] = {}
        self._collectors: dict[type, Any] = {}

    @cached_property
    def samples(self) -> Samples:
        return Samples(self.settings)

    def shared(self, make: Callable[["Session"], T]) -> T:
        """What a reader remembers between its inputs."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def collector(self, kind: type[C]) -> C:
        if kind not in self._collectors:
            self._collectors[kind] = kind()
        return self._collectors[kind]

    def finish(self) -> None:
        for collector in list(self._collectors.values()):
            collector.finish()


class InputReading:
    def __init__(
        self, session: Session, source: str, path: Path | None = None, given: Mapping[str, str] | None = None
    ) -> None:
        self.session = session
        self.settings = session.settings
        self.path = path
        self.serial = next(_SERIALS)
        self.report = Report(source)
        self.position = 1
        """The line or offset being read."""
        self.table: Table | None = None
        """The table that the file's name or the caller says it holds."""
        self.given = dict(given or {})
        self.before_flush: list[Callable[[], None]] = []
        """For a reader that holds rows of its own."""
        self._unit: TimeUnit | None = None
        self._rejects: list[tuple[int, str, str | None]] = []
        self._rows: dict[tuple[str, bool], tuple[list[Mapping[str, Any]], list[int]]] = {}
        self._sampled = False

    def recognised(self, name: str) -> None:
        if name not in self.report.formats:
            self.report.formats.append(name)

    def add(self, table: Table, frame: pl.DataFrame, positions: Positions, spelling: Spelling | None = None) -> None:
        self._emit(conform(table, frame, self.report.source, positions, spelling))

    def row(self, table: Table, as_written: bool = False, /, **values: Any) -> None:
        """One row, validated with the others at the next flush. Times are in ns, unless `as_written` by the user."""
        rows, positions = self._rows.setdefault((table.name, as_written), ([], []))
        rows.append(values)
        positions.append(self.position)
        if len(rows) * len(values) > _FLUSH_VALUES:
            self.flush()

    def counters(self, device: str, ts_ns: int, tags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """One sample of counters under their own names, for the path rules to place."""
        samples, self._sampled = self.session.samples, True
        samples.add(self, device, ts_ns, tags, values)
        if len(samples.rows) > _FLUSH_VALUES:
            self.flush()

    def reject(self, reason: str, payload: object = None) -> None:
        payload = None if self.report.is_log else payload  # logs hold secrets
        text = payload if payload is None or isinstance(payload, str) else _brief.repr(payload)
        self._rejects.append((self.position, safe_text(reason), text and safe_text(text[:PAYLOAD_CHARS])))
        if len(self._rejects) > _FLUSH_VALUES // 10:
            self.flush()

    @contextmanager
    def rejecting(self, payload: object) -> Iterator[None]:
        """A record of the wrong shape goes to `rejects`, and the rest carries on."""
        try:
            yield
        except MALFORMED as error:
            self.reject(explain(error), payload)
        except InputError as error:
            # It would end a file, but nothing may end a stream.
            if not self.session.streaming:
                raise
            self.reject(str(error), payload)

    def skip(self, reason: str, count: int = 1) -> None:
        if count:
            self.report.skipped[reason] += count

    def unmapped(self, name: str, times: int = 1) -> None:
        names = self.report.unmapped
        names[name if name in names or len(names) < _MOST_NAMES else "(others)"] += times

    def note(self, text: str) -> None:
        if text not in self.report.notes and len(self.report.notes) < 100:
            self.report.notes.append(text)

    def flush(self) -> None:
        for store in self.before_flush:
            store()
        if self._sampled:
            self._sampled = False
            self._emit(self.session.samples.rows.take())
        pending, self._rows = self._rows, {}
        for (table_name, as_written), (rows, positions) in pending.items():
            table = TABLES[table_name]
            present = {table.keys[0]}.union(*rows)
            columns = {name: [_cell(row.get(name)) for row in rows] for name in table.schema if name in present}
            frame = tidied(pl.DataFrame(columns, dict.fromkeys(columns, pl.String)), table.schema)
            self.add(table, frame, positions, self.spelling(table, frame) if as_written else None)
        if self._rejects:
            where, reasons, payloads = zip(*self._rejects, strict=True)
            self._rejects = []
            self._emit({REJECTS.name: rejects_frame(self.report.source, where, reasons, payloads)})

    def spelling(self, table: Table, frame: pl.DataFrame) -> Spelling:
        """How this source writes the table's times, judged once, by its first rows."""
        names = [column.name for column in table.columns if column.unit == EPOCH and column.name in frame.columns]
        times = [name for name in names if frame[name].count()]
        if self._unit is None and times:
            given = "date" if self.session.streaming else self.settings.timestamp_unit
            self._unit = given or unit_of_times(frame[times[0]])
        return Spelling(self._unit or "ns")

    def detail(self, name: str, found: str | None = None) -> str:
        """The `device` or `interface`: as found in the file, or else as the user gave it."""
        known = found or self.given.get(name)
        if known:
            return known
        if not (self.session.assume and self.path):
            raise MissingDetailError(name)
        self.note(f"It does not say which {name} it is from: analyze and send need --{name} or --path-pattern.")
        return f"unknown-{name}"

    def time(self, found: object = None) -> int:
        """When a sample was taken: as found in the file, or as the user gave it, or from the file's path."""
        if found is not None:
            return scalars.timestamp(found, self.settings.timestamp_unit)
        given = self.given.get("time")
        if given == "modified" and self.path:
            return self.path.stat().st_mtime_ns
        try:
            if given:
                return _stamp_in(given, whole=True) or scalars.timestamp(given)
        except ValueError:
            raise InputError(f"{given!r} is not a time: write {_EXAMPLES['time']}, an epoch, or 'modified'") from None
        if stamp := self.time_in_path():
            return stamp
        self.detail("time")
        return self.path.stat().st_mtime_ns if self.path else 0

    def time_in_path(self) -> int | None:
        return next(filter(None, map(_stamp_in, reversed(self.path.parts[-3:]))), None) if self.path else None

    def job(self) -> str:
        """Traces do not name their job, so by default their folder does."""
        folder = self.path.resolve().parent.name if self.path else ""
        return self.given.get("job") or self.settings.job or folder or "job"

    def _emit(self, batch: Batch) -> None:
        self.report.count(batch)
        self.session.emit({name: frame for name, frame in batch.items() if frame.height})


def explain(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it lacks {_brief.repr(error.args[0])}"
    return str(error)[:200] if type(error) is ValueError else "a field has the wrong type or shape"


def safe_text(text: str) -> str:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _cell(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value and safe_text(value.strip())
    return str(value) if isinstance(value, int | float) else _brief.repr(value)


def _stamp_in(name: str, whole: bool = False) -> int | None:
    match = (_STAMP_IN_NAME.fullmatch if whole else _STAMP_IN_NAME.search)(name.removesuffix("Z"))
    try:
        return match and scalars.timestamp(match[9] or "{}-{}-{}T{}:{}:{}{}{}".format(*match.groups("")[:8]))
    except ValueError:
        return None


# Bounded in depth and length, whatever it is given.
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxdict, _brief.maxstring = 3, 16, 120
