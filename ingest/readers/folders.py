"""Which files of a folder are inputs, and what their names and the user's options say about them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fabricscope.ingest.readers.formats import ib_sysfs
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table
from fabricscope.model.tables import TABLES
from fabricscope.model.topology import natural_key

_NOT_TELEMETRY = re.compile(r"(?i)truth\.json|case\.json|flows\..*")
_TABLE_FILE = re.compile(r"(?i)(\w+)\.(?:csv|tsv|jsonl|ndjson|parquet)(?:\.(?:gz|zst|bz2|xz))?")
_DETAILS = ("device", "interface", "time")


def walk(folder: Path, inside_capture: bool = False) -> Iterator[Path]:
    """Files, and sysfs trees as a whole. Stores, and captures inside a capture, are not part of it."""
    entries = sorted(
        (entry for entry in folder.iterdir() if not entry.name.startswith(".")),
        key=lambda entry: natural_key(entry.name),
    )
    is_capture = any(map(table_named, entries))
    if (inside_capture and is_capture) or any(os.path.isdir(entry / "_delta_log") for entry in (folder, *entries)):  # noqa: PTH112
        return
    adapters = {port.parent.parent for port in ib_sysfs.ports_in(folder)}
    if adapters:
        yield folder
    for entry in entries if folder not in adapters else ():
        if entry.is_file() and not _NOT_TELEMETRY.fullmatch(entry.name):
            yield entry
        elif entry.is_dir() and not entry.is_symlink() and entry not in adapters:
            yield from walk(entry, inside_capture or is_capture)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # reading it will say why
        return 0


def table_named(path: Path) -> Table | None:
    match = _TABLE_FILE.fullmatch(path.name)
    return TABLES.get(match[1].lower()) if match else None


def details_given(settings: ReaderSettings, number: int | None, n_paths: int) -> dict[str, str]:
    given = {}
    for detail in _DETAILS:
        values = getattr(settings, detail)
        if len(values) > 1 and len(values) != n_paths:
            raise InputError(
                f"--{detail} was given {len(values)} times for {n_paths} paths; give it once, or once for each"
            )
        if len(values) == 1 or (values and number is not None):
            given[detail] = values[number if len(values) > 1 else 0]
    return given


def details_in(path: Path, settings: ReaderSettings) -> dict[str, str]:
    """The pattern is matched against the end of the path."""
    if settings.path_pattern is None:
        return {}
    parts = re.split(r"(\{\w*\}|\*)", settings.path_pattern)
    names = [part[1:-1] for part in parts[1::2] if part != "*"]
    if len(set(names)) < len(names) or not set(names) <= {*_DETAILS, "job"}:
        raise InputError("--path-pattern may hold {device}, {interface}, {time} and {job} once each, and *")
    pattern = "".join(
        re.escape(part) if index % 2 == 0 else "[^/]*" if part == "*" else f"(?P<{part[1:-1]}>[^/]+?)"
        for index, part in enumerate(parts)
    )
    match = re.search(f"(?:^|/){pattern}$", path.absolute().as_posix())
    return match.groupdict() if match else {}
