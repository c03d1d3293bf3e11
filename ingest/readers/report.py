"""What became of each source, and how that is told to people."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import REJECTS, TABLES
from fabricscope.model.text import listed


@dataclass
class Report:
    """What became of one source."""

    source: str
    formats: list[str] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)
    """By table."""
    rejected: int = 0
    first_reject: str = ""
    broken_off: bool = False
    """Its end could not be read."""
    is_log: bool = False
    """It may hold nothing of interest, and that is no error."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Sound lines or records that hold nothing to store, by reason."""
    unmapped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    programs: set[str] = field(default_factory=set)
    """The exporters whose metrics it has."""

    def count(self, batch: Batch) -> None:
        for name, frame in batch.items():
            if name != REJECTS.name:
                self.rows[name] += frame.height
            elif frame.height:
                self.rejected += frame.height
                self.first_reject = self.first_reject or f"{frame['position'][0]}: {frame['reason'][0]}"


def notes_on(reports: Sequence[Report]) -> list[str]:
    """A note that several sources share comes once."""
    sources: dict[str, list[str]] = {}
    for report in reports:
        for note in report.notes:
            sources.setdefault(note, []).append(report.source)
    notes = [f"{listed(files, 1)}: {note}" for note, files in sources.items()]
    notes += [
        f"{report.source}: {report.rejected:,} rejected; the first at {place_of_reject(report)}."
        for report in reports
        if report.rejected and report.formats
    ]
    notes += [
        f"{report.source}: columns not read: {', '.join(name[:80] for name in list(report.unmapped)[:8])}."
        for report in reports
        if report.unmapped and Path(report.source).name.split(".")[0].lower() in TABLES
    ]
    return notes


def place_of_reject(report: Report) -> str:
    return f"{'row' if 'Parquet' in report.formats else 'line'} {report.first_reject}"


def why_unread(report: Report) -> str:
    if report.rejected:
        why = place_of_reject(report)
    elif report.notes:
        why = " ".join(note.removeprefix("Passed over: ") for note in report.notes)
    elif not report.formats:
        why = "it is not in a format that fabricscope reads"
    elif report.unmapped:
        names = ", ".join(name[:80] for name, _ in report.unmapped.most_common(3))
        why = f"none of its fields is mapped or has a value ({names}...); see readers.paths in the config"
    else:
        why = f"it holds only {', '.join(report.skipped)}" if report.skipped else "it has no data"
    return why


def nothing_read(report: Report) -> InputError:
    read_as = f" as {report.formats[0]}" if report.formats else ""
    return InputError(f"{report.source}: no rows were read{read_as}: {why_unread(report)}")
