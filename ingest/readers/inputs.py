"""Files and folders, opened as one stream of batches."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from fabricscope.ingest.readers import registry
from fabricscope.ingest.readers.folders import details_given, details_in, size_of, table_named, walk
from fabricscope.ingest.readers.formats import delimited, history, ib_sysfs, parquet
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.pieces import APART, Counted, Piece, Sifter, load_numbered, numbered, with_source
from fabricscope.ingest.readers.prometheus import servers
from fabricscope.ingest.readers.prometheus.client import Server
from fabricscope.ingest.readers.reading import InputReading, Session, safe_text
from fabricscope.ingest.readers.recorded_clocks import RecordedClocks
from fabricscope.ingest.readers.report import Report, notes_on, nothing_read, place_of_reject
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.readers.time_range import period_of
from fabricscope.ingest.validation.conflicts import cabling_conflict
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.schema import Batch, Table, concat
from fabricscope.model.tables import DEVICES, LINKS, REJECTS, TABLES
from fabricscope.model.text import plural

_MOST_REJECTS = 200_000

Progress = Callable[[int, int | None], None]


class Inputs:
    """All but Parquet and stores is read on opening, and held in a temporary file if it is large."""

    def __init__(
        self,
        settings: ReaderSettings,
        assume: bool = False,
        progress: Progress | None = None,
        clocks: RecordedClocks | None = None,
    ) -> None:
        self.static: Batch = {}
        self.total_rows: int | None = 0
        """Of the tables with a time column. With a time range, fewer may come."""
        self.reports: list[Report] = []
        self._settings = settings
        self._session = Session(settings, self._receive)
        self._session.assume = assume
        self._names = Names(settings.aliases, self._session.port_aliases, self._session.port_synonyms)
        self._merge, self._clocks = TimeMerge(), clocks
        self._static: list[Batch] = []
        self._rejects: list[pl.DataFrame] = []
        self._n_rejects = 0
        self._deferred: list[Report] = []
        self._required: list[Report] = []
        self.has_text = False
        self._period = period_of(settings)
        self._progress = progress or (lambda done, total: None)
        self._bytes_done = self._bytes_found = 0
        self._source = 0
        """The place in `reports` of the file whose rows are coming."""
        self._links: dict[str, list[pl.DataFrame]] = {}
        """By capture: a file with a table's name, or else a folder."""
        self._capture, self.sifter = "", Sifter(self._period, self._names, None)

    @property
    def notes(self) -> list[str]:
        """For people. Complete once the batches have been read."""
        return notes_on(self.reports) + self.general_notes

    @property
    def general_notes(self) -> list[str]:
        """Those that are about no one file."""
        notes = [*self._session.notes, *self.sifter.counters.notes]
        if matched := self._names.matched:
            name, known = min(matched.items())
            some = plural(len(matched), "name", "were")
            notes.append(f"{some} matched to the topology by likeness, such as {name} to {known}.")
        if self._n_rejects > _MOST_REJECTS:
            notes.append(f"Only about the first {_MOST_REJECTS:,} of {self._n_rejects:,} rejects were kept.")
        return notes

    def batches(self) -> Iterator[Batch]:
        """In rising event time, with all rows of one timestamp in one batch."""
        yield from self.begin()
        merged = self._merge.batches()
        yield from filter(None, map(self.sifter, self._clocks.in_true_order(merged) if self._clocks else merged))
        self.end()

    def settle_clocks(self) -> bool:
        """Whether the last reading showed that a clock is wrong, which the next will then allow for."""
        counts = [(report.rows.copy(), report.rejected) for report in self._deferred]
        found = self._clocks is not None and self._clocks.conclude(self._merge.batches)
        for report, (rows, rejected) in zip(self._deferred, counts, strict=True):
            report.rows, report.rejected = rows, rejected
        return found

    def begin(self) -> list[Batch]:
        """Starts a reading, and returns the rejects so far. Whoever reads the `pieces` must do as `batches` does."""
        for report in self._deferred:
            report.rows.clear()
            report.rejected = 0
        sources = None if self._session.assume else [report.source for report in self.reports]
        self.sifter = Sifter(self._period, self._names, sources)
        return [{REJECTS.name: pl.concat(self._rejects)}] if self._rejects else []

    def pieces(self) -> Iterator[Piece]:
        for first_ns, load, unread in self._merge.pieces():
            own, report = (load.load, load.report) if isinstance(load, Counted) else (load, None)
            yield Piece(first_ns, own, unread, report)

    def end(self) -> None:
        """Raises if the reading found nothing."""
        if self._period != (None, None) and not self.sifter.kept_any:
            raise InputError("no sample lies in the time range of --from and --to")
        for report in self._deferred:
            if report.rejected and not report.rows.total() and not self._session.assume:
                raise nothing_read(report)

    def open(self, paths: Sequence[Path], topology: Path | None = None, table: Table | None = None) -> None:
        if urls := list(filter(None, map(servers.url_of, paths))):
            self._read_servers(urls)
        for number, path in enumerate(paths):
            if not servers.url_of(path):
                self._read_path(path, details_given(self._settings, number, len(paths)), table)
        self._session.finish()
        static = self._take_static()
        if topology is not None:
            self._links = {}
            self._read_path(topology, details_given(self._settings, None, len(paths)), LINKS)
            self._session.finish()
            given = self._take_static()
            tiers = given.get(DEVICES.name, DEVICES.empty())["parent"].count()
            if LINKS.name not in given and not tiers and not self._session.assume:
                self._check()
                raise InputError(f"{topology}: it holds no links, so it cannot be the topology")
            replaced = given.keys() & {LINKS.name}
            static = concat([{name: frame for name, frame in static.items() if name not in replaced}, given])
        self._end_recording()
        self._check()
        links = self._names.among_themselves(static.pop(LINKS.name, LINKS.empty()))
        self._check_cabling()
        self._names.know(links, static.get(DEVICES.name))
        self.static = ({LINKS.name: links} if links.height else {}) | self._names.apply(static)
        if not self.has_text:
            # Parquet was written by a program, and looking its names up would slow the largest inputs.
            self._names.know(LINKS.empty())

    def match_names(self, links: pl.DataFrame) -> None:
        """For inputs that have no links of their own, and will be used with these."""
        if self.has_text and links.height and LINKS.name not in self.static:
            self._names.know(links)
            self.static = self._names.apply(self.static)

    def _check_cabling(self) -> None:
        if len(self._links) > 1 and not self._session.assume:
            captures = {name: self._names.among_themselves(pl.concat(rows)) for name, rows in self._links.items()}
            if conflict := cabling_conflict(captures):
                raise InputError(f"{conflict}. {APART}, or name the links that hold with --topology")

    def _end_recording(self) -> None:
        if self._clocks:
            self._merge.add(numbered(self._source, self._clocks.end()))

    def _take_static(self) -> Batch:
        static, self._static = concat(self._static), []
        return static

    def _receive(self, batch: Batch) -> None:
        timed = {}
        for name, frame in batch.items():
            if name == REJECTS.name:
                if self._n_rejects < _MOST_REJECTS:
                    self._rejects.append(frame)
                self._n_rejects += frame.height
            elif TABLES[name].time:
                timed[name] = frame
            else:
                self._static.append({name: frame})
                if name == LINKS.name:
                    self._links.setdefault(self._capture, []).append(frame)
        if timed:
            self.has_text = True
            self.total_rows = (self.total_rows or 0) + sum(frame.height for frame in timed.values())
            self._merge.add(
                numbered(self._source, self._clocks.correct(timed, reject=False) if self._clocks else timed)
            )

    def _read_path(self, path: Path, given: dict[str, str], table: Table | None) -> None:
        if store := history.location_of(path):
            self._read_store(store, untimed_only=table is not None)
            return
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_dir():
            self._bytes_found += size_of(path)
            self._read(path, given, table_named(path) or table, required=True)
            return
        found = list(walk(path))
        if not found:
            raise InputError(f"{path}: the folder holds no telemetry or topology files")
        self._bytes_found += sum(map(size_of, found))
        for each in found:
            named = table_named(each)
            if not (table and named and named.time):
                self._read(each, given, named, required=each == path)

    def _read_servers(self, urls: list[str]) -> None:
        """Together, as they may be replicas of each other."""
        asked = [Server(url, self._settings.prometheus) for url in dict.fromkeys(urls)]
        reading = InputReading(self._session, " and ".join(server.name for server in asked))
        self._source, self._capture = len(self.reports), reading.report.source
        self.reports.append(reading.report)
        self._required.append(reading.report)
        try:
            servers.read(asked, reading, self._progress)
        except FabricscopeError as error:
            if not self._session.assume or reading.report.rows:
                raise
            reading.note(f"Passed over: {str(error).removeprefix(f'{reading.report.source}: ')}.")

    def _read_store(self, location: str, untimed_only: bool) -> None:
        reading = InputReading(self._session, location)
        self.reports.append(reading.report)
        self._capture, number = location, partial(with_source, len(self.reports) - 1)
        counts = history.read(location, reading, None if untimed_only else self._merge, self._period, number)
        reading.report.rows.update(counts)
        self.total_rows = (self.total_rows or 0) + sum(counts.values())
        if self._period == (None, None):
            self._required.append(reading.report)
        elif not counts:
            reading.note("It has no sample in the time range of --from and --to.")

    def _read(self, path: Path, given: dict[str, str], table: Table | None, required: bool) -> None:
        """A file that was asked for, or has a table's name, must be readable. Others are passed over with a note."""
        reading = InputReading(self._session, safe_text(str(path)), path, given | details_in(path, self._settings))
        reading.table, report, kept = table, reading.report, len(self._rejects)
        self.reports.append(report)
        self._end_recording()
        self._source = len(self.reports) - 1
        self._capture = safe_text(str(path if table_named(path) else path.parent))
        try:
            self._dispatch(path, reading)
        except (InputError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error)
            if (required or table) and not self._session.assume:
                raise InputError(f"{path}{', ' if str(cause).startswith('line ') else ': '}{cause}") from None
            reading.flush()
            report.broken_off = True
            reading.note(f"{'Read only in part' if report.rows.total() else 'Passed over'}: {cause}.")
        reading.flush()
        self._bytes_done += size_of(path)
        if not report.formats and not required and not table:
            del self._rejects[kept:]
            if not report.notes:
                reading.note("Passed over: not in a format that fabricscope reads.")
        elif required or (table and report.rejected):
            self._required.append(report)

    def _dispatch(self, path: Path, reading: InputReading) -> None:
        if path.is_dir():
            reading.recognised("InfiniBand sysfs")
            ib_sysfs.read(path, reading)
            return
        source = Source(
            path, self._settings.limits, lambda at: self._progress(self._bytes_done + at, self._bytes_found or None)
        )
        if parquet.recognises(source):
            pieces = parquet.read(source, reading)
            for first_ns, count, load in pieces:
                self._merge.defer(first_ns, Counted(partial(load_numbered, self._source, load), reading.report))
                self.total_rows = (self.total_rows or 0) + count
                reading.report.rows["(unread)"] += count
            self._deferred += [reading.report] if pieces else []
            return
        if not source.head.strip():
            reading.note("Passed over: it is empty.")
            return
        registry.read_file(source, reading)
        reading.flush()
        if source.cut_short:
            reading.report.broken_off = True
            reading.note("The compressed data breaks off; what came before was read.")
        if reading.table and not (reading.report.formats or reading.report.rejected or reading.report.notes):
            raise delimited.refuse(source, reading.table)

    def _check(self) -> None:
        """Zero rows read is an error."""
        if self._session.assume:
            return
        empty = [report for report in self._required if not (report.rows.total() or report.is_log)]
        if not empty and not any(report.rows.total() or report.is_log for report in self.reports):
            empty = sorted(self.reports, key=lambda report: not report.formats)
        if empty:
            raise nothing_read(empty[0])


def open_inputs(
    paths: Sequence[Path | str],
    topology: Path | str | None = None,
    settings: ReaderSettings | None = None,
    assume: bool = False,
    progress: Progress | None = None,
    clocks: RecordedClocks | None = None,
) -> Inputs:
    """A path may be a store, or a Prometheus server's URL.

    `topology` replaces any links among them. `assume` reads what it can, and reports.
    `progress` is given the bytes read and the bytes found so far, since opening reads text files through.
    With `clocks`, rows have `AHEAD` where a clock is wrong, and are ordered by their true times.
    """
    inputs = Inputs(settings or ReaderSettings(), assume, progress, clocks)
    inputs.open([Path(path) for path in paths], None if topology is None else Path(topology))
    return inputs


def read_table(path: Path | str, name: str, settings: ReaderSettings | None = None) -> Batch:
    """The untimed tables of a file or folder that must hold `name`. A plan needs every row, so none may be bad."""
    inputs = Inputs(settings or ReaderSettings())
    inputs.open([Path(path)], table=TABLES[name])
    for report in inputs.reports:
        if report.rejected and report.rows.keys() & {name, DEVICES.name}:
            more = f" ({plural(report.rejected - 1, 'more row', 'are')} bad)" if report.rejected > 1 else ""
            raise InputError(f"{report.source}, {place_of_reject(report)}{more}")
    if name not in inputs.static:
        raise InputError(f"{path}: it holds no {name}; {name} has the columns {', '.join(TABLES[name].schema)}")
    for report in inputs.reports:
        for note in report.notes if report.rows[name] else ():
            logging.getLogger(__name__).warning("%s: %s", report.source, note)
    return inputs.static
