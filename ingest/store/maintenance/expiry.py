"""What is past its retention, and the removal of files that no version of a table needs."""

import re
from collections.abc import Iterable

import polars as pl
import pyarrow.fs
from deltalake import DeltaTable

from fabricscope.ingest.store.delta.table import Change, DeltaFolder, Reader, field
from fabricscope.ingest.store.maintenance.table_files import EXPIRED, UNUSED_FILES_KEPT_HOURS, File
from fabricscope.ingest.store.store import Store
from fabricscope.model.derived_tables import INCIDENT_LOG, INCIDENT_NOTES, SILENCES
from fabricscope.model.tables import JOBS, PLACEMENT
from fabricscope.model.units import HOUR

_MOST_STRAYS = 1000
_UNFINISHED_UPLOAD = re.compile(r"#\d+$")


def newest_believable(files: Iterable[File], now_ns: int) -> int | None:
    """The time that retention counts back from: that of the newest rows, but for a few, and for any in the future."""
    timed = [(file.last_ns, file.rows) for file in files if file.last_ns is not None and file.last_ns <= now_ns + HOUR]
    strays = min(max(1, sum(rows for _, rows in timed) // 100), _MOST_STRAYS)
    for last_ns, rows in sorted(timed, reverse=True):
        strays -= rows
        if strays < 0:
            return min(last_ns, now_ns)
    return None


def forget_placements(store: Store, before_ns: int) -> None:
    for table in (PLACEMENT, JOBS):
        _delete_ended(store.tables[table.name], before_ns)


def forget_incidents(store: Store, before_ns: int) -> None:
    """Every revision of the incidents that were resolved before then, their notes, and the silences that ended."""
    _delete_ended(store.tables[SILENCES.name], before_ns)
    log, notes = store.tables[INCIDENT_LOG.name], store.tables[INCIDENT_NOTES.name]

    def plan(read: Reader) -> Change:
        standing = log.read(columns=["revision", "id", "end_ns"]).sort("revision").unique("id", keep="last")
        # Revisions count on from the highest that is stored, so that one stays.
        over = standing.filter(pl.col("end_ns") < before_ns, pl.col("revision") < pl.max("revision"))
        ids = over.select(incident="id")
        if notes.read(columns=["incident"]).join(ids, "incident", "semi").height:
            notes.commit(lambda _: Change(notes.table.empty(), supersedes=ids))
        through_ns = max([log.committed(EXPIRED) or 0, *over["end_ns"]])
        return Change(log.table.empty(), supersedes=over.select("id"), progress={EXPIRED: through_ns})

    if _has_ended(log, before_ns):
        log.commit(plan)


def vacuum(folder: DeltaFolder, delta: DeltaTable, now_ns: int) -> None:
    """Deletes replaced files, and those of a writer that was killed before its commit."""
    delta.vacuum(UNUSED_FILES_KEPT_HOURS, dry_run=False, enforce_retention_duration=False, full=True)
    # Delta stages a local file under another name, and leaves such names out of its listings.
    filesystem = folder.filesystem()
    for file in filesystem.get_file_info(pyarrow.fs.FileSelector("", recursive=False, allow_not_found=True)):
        if _UNFINISHED_UPLOAD.search(file.path) and file.mtime_ns < now_ns - UNUSED_FILES_KEPT_HOURS * HOUR:
            filesystem.delete_file(file.path)


def _has_ended(folder: DeltaFolder, before_ns: int) -> bool:
    return (folder.bounds("end_ns") or (before_ns,))[0] < before_ns


def _delete_ended(folder: DeltaFolder, before_ns: int) -> None:
    if _has_ended(folder, before_ns):
        ended = field("end_ns") < before_ns
        folder.commit(lambda read: Change(folder.table.empty(), supersedes=read(ended).select("end_ns")))
