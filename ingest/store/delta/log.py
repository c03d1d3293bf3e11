"""Reads a table's Delta log: its last checkpoint once, and after that only the new commits.

`deltalake` works through the whole list of files again for every new commit.
"""

import json
import re
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fabricscope.ingest.store.backends.location import Folder, Location
from fabricscope.ingest.store.delta.listing import STATISTICS, Action, Listing, described, in_parts, of_kind
from fabricscope.model.errors import UnavailableError
from fabricscope.model.schema import Table

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
# Further behind the last checkpoint than this, it is quicker to start from there.
_COMMITS_FOLLOWED = 50
_LOADS = 3
_REQUESTS_AT_ONCE = 16


class Log:
    """Any thread may use it."""

    def __init__(self, location: Location, table: Table) -> None:
        self._location, self._table, self._lock = location, table, threading.Lock()
        self._folder = f"{table.name}/_delta_log"
        self._listing = Listing(table)
        self._last_commit: bytes | None = None

    def newest(self) -> Listing:
        """The same object until there is a new commit."""
        with self._lock, self._location.explained(self._table.name):
            if self._listing.version < 0 or not self._follow():
                self._load()
            return self._listing

    def name(self, version: int) -> str:
        return f"{self._folder}/{version:020}.json"

    def actions(self, version: int) -> list[Action] | None:
        """What one commit did; None if the log does not have it, yet or any more."""
        content = self._location.read(self.name(version))
        return None if content is None else self._parsed(version, content)

    def checkpointed(self) -> int:
        """The version of the last checkpoint; -1 if that is not known."""
        try:
            return int(json.loads(self._location.read(f"{self._folder}/_last_checkpoint") or b"")["version"])
        except (ValueError, KeyError, TypeError):
            return -1

    def _follow(self) -> bool:
        """False if the commits that come next may have been cleaned up, or the table has been made anew."""
        version, checkpointed = self._listing.version, self.checkpointed()
        if checkpointed - version > _COMMITS_FOLLOWED:
            return False
        commits: list[bytes] = []
        while (content := self._location.read(self.name(version + len(commits) + 1))) is not None:
            commits.append(content)
        if version + len(commits) < checkpointed or self._last_commit is None:
            return False
        if self._location.read(self.name(version)) != self._last_commit:
            return False
        self._advance(self._listing, commits)
        return True

    def _load(self) -> None:
        for _ in range(_LOADS):  # a clean-up may take what was listed a moment ago
            names = self._location.names(self._folder)
            start, pieces = _last_checkpoint(names)
            while self._is_torn(pieces):
                start, pieces = _last_checkpoint(names := [name for name in names if name not in pieces])
            end = max([start, *(int(found[1]) for found in map(_COMMIT.fullmatch, names) if found)])
            first, *commits = self._read(range(start, end + 1))
            if None in commits:
                problem = f"{self.name(start + 1 + commits.index(None))}: missing from the table's log"
                continue
            try:
                listing = self._checkpoint(start, pieces) if pieces else Listing(self._table)
            except FileNotFoundError:
                problem = f"{self._folder}/{pieces[0]}: missing from the table's log"
                continue
            self._advance(listing, [content for content in commits if content is not None])
            self._last_commit = commits[-1] if commits else first
            return
        raise UnavailableError(f"{self._location.uri}/{problem}")

    def _is_torn(self, pieces: list[str]) -> bool:
        """A power cut can leave a new checkpoint empty. The commits before it are still there."""
        if not pieces or not isinstance(self._location, Folder):
            return False
        return any(file.size == 0 for file in self._location.filesystem(self._folder).get_file_info(pieces))

    def _read(self, versions: range) -> list[bytes | None]:
        def read(version: int) -> bytes | None:
            return self._location.read(self.name(version)) if version >= 0 else None

        if isinstance(self._location, Folder) or len(versions) <= 2:
            return list(map(read, versions))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(read, versions))

    def _advance(self, listing: Listing, commits: Sequence[bytes]) -> None:
        parsed = [self._parsed(version, content) for version, content in enumerate(commits, listing.version + 1)]
        try:
            self._check_readable([action for actions in parsed for action in actions])
            self._listing = listing.after(parsed)
        except (KeyError, TypeError, AttributeError, pl.exceptions.PolarsError):
            where = f"{self._location.uri}/{self._folder}"
            raise UnavailableError(f"{where}: a commit after version {listing.version} is damaged") from None
        self._last_commit = commits[-1] if commits else self._last_commit

    def _parsed(self, version: int, content: bytes) -> list[Action]:
        try:
            return list(json.loads(b"[%b]" % b",".join(filter(None, content.splitlines()))))
        except ValueError:
            raise UnavailableError(f"{self._location.uri}/{self.name(version)}: damaged") from None

    def _checkpoint(self, version: int, pieces: list[str]) -> Listing:
        filesystem, actions, parts = self._location.filesystem(self._folder), list[Action](), []
        for piece in pieces:
            with filesystem.open_input_file(piece) as source:
                file = pq.ParquetFile(source, pre_buffer=True)
                for kind in ("txn", "metaData", "protocol"):
                    actions += file.read([kind], use_threads=False).drop_null().to_pylist(maps_as_pydicts="strict")
                added = _added(file)
            parts += in_parts(described(self._table, added)) if added.height else []
        self._check_readable(actions)
        state = {entry["appId"]: entry["version"] for entry in of_kind(actions, "txn")}
        metadata, protocol = (next(iter(of_kind(actions, kind)), {}) for kind in ("metaData", "protocol"))
        return Listing(self._table, version, tuple(parts), state, metadata, protocol)

    def _check_readable(self, actions: list[Action]) -> None:
        if any(protocol["minReaderVersion"] > 1 for protocol in of_kind(actions, "protocol")):
            raise UnavailableError(
                f"{self._location.uri}/{self._table.name}: another program has turned on a feature of Delta Lake, "
                "such as deletion vectors, that fabricscope cannot read"
            )


def _last_checkpoint(names: list[str]) -> tuple[int, list[str]]:
    """Its version and its files, of which other Delta writers may make several; -1 if there is none."""
    found = [(int(one[1]), int(one[2] or 1), one[0]) for one in map(_CHECKPOINT.fullmatch, names) if one]
    present = Counter((version, wanted) for version, wanted, _ in found)
    last = max((key for key, pieces in present.items() if pieces == key[1]), default=(-1, 0))
    return last[0], [name for version, wanted, name in found if (version, wanted) == last]


def _added(file: pq.ParquetFile) -> pl.DataFrame:
    """Parsed statistics take a thirtieth of the time of those in JSON, and less still without their empty columns."""
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    parsed = tuple(f"add.stats_parsed.{kind}." for kind in STATISTICS)
    filled = {
        column.path_in_schema
        for group in groups
        for column in map(group.column, range(group.num_columns))
        if column.path_in_schema.startswith(parsed)
        and not (column.is_stats_set and column.statistics.null_count == group.num_rows)
    }
    statistics = ["add.stats_parsed.numRecords", *sorted(filled)] if filled else []
    rows: pa.Table = file.read(
        ["add.path", "add.size", "add.modificationTime", "add.stats", *statistics], use_threads=False
    )
    added = pl.DataFrame(rows)["add"].struct.unnest()
    present = added["path"].is_not_null().arg_true()
    # They usually stand together, and a slice copies nothing.
    together = len(present) and present[-1] - present[0] + 1 == len(present)
    return added.slice(present[0], len(present)) if together else added[present]
