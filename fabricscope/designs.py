"""What `--topology` and its like may name: a file, a capture folder, or one of the simulator's presets."""

from pathlib import Path
from typing import TYPE_CHECKING

from fabricmodel.errors import InputError
from fabricmodel.schema import Batch, Table
from fabricmodel.tables import DEVICES, LINKS, REJECTS
from fabricmodel.topology import Topology
from ingest.readers import read_table

if TYPE_CHECKING:
    from ingest.store import Store


def read_strictly(path: Path, table: Table) -> Batch:
    """A file or capture that holds `table`. A row left out would falsify a plan, so one bad row is an error."""
    tables = read_table(path, table.name)
    refuse_rejects(tables)
    if table.name not in tables or tables[table.name].is_empty():
        raise InputError(
            f"{path}: no {table.name} in it: expected a table with the columns {', '.join(table.names('key'))}"
        )
    return tables


def refuse_rejects(tables: Batch) -> None:
    if (rejects := tables.get(REJECTS.name, REJECTS.empty())).height:
        source, position, reason = rejects.select("source", "position", "reason").row(0)
        others = f" ({rejects.height - 1:,} more rows are wrong too)" if rejects.height > 1 else ""
        raise InputError(f"{source}, {position}: {reason}{others}")


def load_design(name: str) -> Batch:
    """The tables that describe a fabric. A preset is `leaf-spine`, or `leaf-spine:full` at its full size."""
    if Path(name).exists():
        return read_strictly(Path(name), LINKS)
    from synth.presets import PRESETS, wire_preset

    preset, _, size = name.partition(":")
    if preset not in PRESETS or size not in ("", "full"):
        raise InputError(f"{name}: no such file or preset; the presets are {', '.join(PRESETS)}, each also with :full")
    return wire_preset(preset, size or "small")


def topology_of(tables: Batch) -> Topology:
    return Topology.build(tables.get(LINKS.name, LINKS.empty()), tables.get(DEVICES.name))


def recent_period(
    store: "Store", last: str | None, start: str | None, end: str | None
) -> tuple[int | None, int | None]:
    """The ends of the time range that the user chose. An end that they left open is None."""
    from analytics.sql.window import choose, extent

    window = choose(extent(store), last, start, end)
    return (window.start_ns if last or start else None), (window.end_ns if end else None)
