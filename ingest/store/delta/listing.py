"""One version of a table: its data files with their statistics, and its writers' state.

The files are held in parts that later versions share. A commit touches only the parts that it changes, and a question
about some stretch of time only those that reach into it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa
from deltalake import Schema

from fabricscope.ingest.store.delta.fragments import overlapping, times_wanted
from fabricscope.model.schema import INTEGER, TEXT, Table

if TYPE_CHECKING:
    import pyarrow.dataset as ds

Action = dict[str, Any]

PART_FILES = 2048
# In the `commitInfo` of our own commits, whose files always have new names.
TOKEN = "fabricscopeCommit"
UNPARSED = "unparsed_statistics"

STATISTICS = {"nullCount": "null_count", "minValues": "min", "maxValues": "max"}
_ADDED = {"path": TEXT, "size": INTEGER, "modificationTime": INTEGER, "stats": TEXT}


class Part:
    def __init__(self, files: pl.DataFrame) -> None:
        self.files = files
        self._ranges: dict[str, tuple[int | None, int | None, bool]] = {}

    def range(self, column: str) -> tuple[int | None, int | None, bool]:
        """The lowest and highest value that is known, and whether every file's are."""
        if column not in self._ranges:
            lows, highs = self.files[f"min.{column}"], self.files[f"max.{column}"]
            found: tuple[Any, Any] = lows.min(), highs.max()
            self._ranges[column] = *found, not lows.has_nulls() and not highs.has_nulls()
        return self._ranges[column]

    def reaches(self, column: str, low: int | None, high: int | None) -> bool:
        first, last, complete = self.range(column)
        if first is None or last is None or not complete:
            return True
        return (low is None or last >= low) and (high is None or first <= high)


@dataclass(frozen=True, eq=False)
class Listing:
    table: Table
    version: int = -1
    """-1 while there is no table."""
    older: tuple[Part, ...] = ()
    state: Mapping[str, int] = field(default_factory=dict)
    metadata: Action = field(default_factory=dict)
    """Delta's `metaData` action."""
    protocol: Action = field(default_factory=dict)
    added: Mapping[str, Action] = field(default_factory=dict)
    """The files since `older`, by path. Parsing their statistics is half the cost of a commit, so it is put off."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The files added last come first."""
        if not self.added:
            return self.older
        columns = {name: [file.get(name) for file in self.added.values()][::-1] for name in _ADDED}
        new, parts = described(self.table, pl.DataFrame(columns, _ADDED)), list(self.older)
        if parts and parts[0].files.height < PART_FILES // 8:
            new = pl.concat([new, parts.pop(0).files], rechunk=True)
        elif len(parts) > 1 and parts[0].files.height + parts[1].files.height <= PART_FILES:
            parts[:2] = [Part(pl.concat([parts[0].files, parts[1].files], rechunk=True))]
        return (*in_parts(new), *parts)

    @property
    def count(self) -> int:
        return len(self.added) + sum(part.files.height for part in self.older)

    @property
    def schema(self) -> pl.Schema:
        """With the columns that a later release or a package has added, which must outlive a rewrite."""
        return pl.Schema(declared_columns(self.metadata["schemaString"]) | dict(self.table.schema))

    @cached_property
    def files(self) -> pl.DataFrame:
        return self._joined(part.files for part in self.parts)

    def bounds(self, column: str) -> tuple[int, int] | None:
        """The lowest and highest value of an integer column."""
        ranges = [part.range(column) for part in self.parts if column in self.table.schema]
        known = [(low, high) for low, high, _ in ranges if low is not None and high is not None]
        return (min(low for low, _ in known), max(high for _, high in known)) if known else None

    def nulls(self, column: str) -> int:
        return sum(int(part.files[f"null_count.{column}"].sum()) for part in self.parts)

    def between(self, low: int | None, high: int | None) -> pl.DataFrame:
        """Like `near`, with every column's `null_count`. A checkpoint has most of those only in JSON."""
        files = self.near(low, high)
        if not (unparsed := files[UNPARSED].is_not_null()).any():
            return files
        counts = pl.Struct({"nullCount": pl.Struct(dict.fromkeys(self.table.schema, INTEGER))})
        found = files[UNPARSED].str.json_decode(counts).struct.field("nullCount").struct.unnest()
        names = {one.name: f"null_count.{one.name}" for one in found}
        return files.with_columns(one.zip_with(unparsed, files[one.name]) for one in found.rename(names))

    def near(self, low: int | None, high: int | None, column: str | None = None) -> pl.DataFrame:
        """The files that may hold a time, or a value of `column`, from `low` to `high`. An end that is None is open."""
        column = column or self.table.time
        if column is None or low is high is None:
            return self.files
        near = self._joined(part.files for part in self.parts if part.reaches(column, low, high))
        return overlapping(near, column, low, high)

    def matching(self, where: ds.Expression | None) -> pl.DataFrame:
        """Without the files whose times rule out that a row of theirs passes the filter."""
        time = self.table.time
        if where is None or time is None or (known := self.bounds(time)) is None:
            return self.files
        return self.near(*times_wanted(self.table, where, *known))

    def after(self, commits: Sequence[Sequence[Action]]) -> Listing:
        """The version that these next commits make."""
        if not commits:
            return self
        parsed = "parts" in vars(self) or len(self.added) >= PART_FILES // 8
        older, added = (self.parts, {}) if parsed else (self.older, dict(self.added))
        gone: set[str] = set()
        state, metadata, protocol = dict(self.state), self.metadata, self.protocol
        for actions in commits:
            ours = any(TOKEN in info for info in of_kind(actions, "commitInfo"))
            for file in of_kind(actions, "remove"):
                if added.pop(file["path"], None) is None:
                    gone.add(file["path"])
            for file in reversed(of_kind(actions, "add")):
                added[file["path"]] = file
                if not ours:  # Delta lets a file be added again, with new statistics
                    gone.add(file["path"])
            state.update({entry["appId"]: entry["version"] for entry in of_kind(actions, "txn")})
            metadata = next(iter(of_kind(actions, "metaData")), metadata)
            protocol = next(iter(of_kind(actions, "protocol")), protocol)
        version = self.version + len(commits)
        listing = Listing(self.table, version, tuple(_without(older, gone)), state, metadata, protocol, added)
        # What another program wrote is parsed at once, in case it is damaged.
        return replace(listing, older=listing.parts, added={}) if gone & added.keys() else listing

    def _joined(self, frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(list(frames) or [pl.DataFrame(schema=_columns(self.table))], rechunk=False)


@lru_cache(64)
def declared_columns(schema: str) -> dict[str, pl.DataType]:
    return dict(pl.Schema(pa.schema(Schema.from_json(schema).to_arrow())))


def of_kind(actions: Iterable[Action], kind: str) -> list[Action]:
    return [action[kind] for action in actions if action.get(kind)]


def in_parts(files: pl.DataFrame) -> list[Part]:
    """The newest files are asked for most, so their part is small."""
    newest, rest = files.head(PART_FILES // 8), files.slice(PART_FILES // 8)
    return [Part(some) for some in (newest, *rest.iter_slices(PART_FILES)) if some.height]


def described(table: Table, added: pl.DataFrame) -> pl.DataFrame:
    """Delta's `add` actions as a column for each statistic, which they may have parsed or as JSON."""
    wanted = _columns(table)
    if "stats_parsed" not in added.columns:
        kinds = {
            kind: pl.Struct({name: wanted[f"{short}.{name}"] for name in table.schema if f"{short}.{name}" in wanted})
            for kind, short in STATISTICS.items()
        }
        statistics = added["stats"].str.json_decode(pl.Struct({"numRecords": INTEGER, **kinds})).struct.unnest()
    else:
        statistics = added["stats_parsed"].struct.unnest()
    found = {
        "path": added["path"],
        "size_bytes": added["size"],
        "modification_time": added["modificationTime"],
        "num_records": statistics["numRecords"],
    }
    if {"stats", "stats_parsed"} <= set(added.columns):
        found[UNPARSED] = added["stats"]
    for kind in STATISTICS.keys() & statistics.columns:
        found |= {f"{STATISTICS[kind]}.{column.name}": column for column in statistics[kind].struct.unnest()}
    # Most columns have no range, and all of those can share one run of empty values.
    empty = {dtype: pl.Series(dtype=dtype).clear(added.height) for dtype in set(wanted.values())}
    return pl.DataFrame({name: found.get(name, empty[dtype]) for name, dtype in wanted.items()})


def _columns(table: Table) -> dict[str, pl.DataType]:
    flat = {name: dtype for name, dtype in table.schema.items() if not dtype.is_nested()}
    return {
        **dict.fromkeys(("path", UNPARSED), TEXT),
        **dict.fromkeys(("size_bytes", "modification_time", "num_records"), INTEGER),
        **{f"null_count.{name}": INTEGER for name in table.schema},
        **{f"{end}.{name}": dtype for end in ("min", "max") for name, dtype in flat.items()},
    }


def _without(parts: Sequence[Part], paths: set[str]) -> list[Part]:
    """Most files that go are new ones that were merged, so the search seldom gets past the first part."""
    kept, missing = [], len(paths)
    names = pl.Series(list(paths), dtype=TEXT).implode()
    for part in parts:
        if missing and (going := part.files["path"].is_in(names)).any():
            missing -= int(going.sum())
            kept += [] if going.all() else [Part(part.files.filter(~going))]
        else:
            kept.append(part)
    return kept
