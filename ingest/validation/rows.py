"""Outside rows in their table's exact schema. A bad row goes to `rejects` with its reason, and the rest carries on."""

import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

import polars as pl

from fabricscope.ingest.validation import cells
from fabricscope.ingest.validation.cells import Spelling
from fabricscope.model.schema import Batch, Column, Table
from fabricscope.model.tables import COLLECTIVES, DEVICES, EPOCH, LINKS, REJECTS, ROLES

PAYLOAD_CHARS = 1000
NAME_BYTES = 1024

# Of each row, or the number of the first with the others following it.
Positions = pl.Series | Sequence[int] | Sequence[str] | int
# The rows that are bad, and what is wrong with them.
_Fault = tuple[pl.Series, str]

# The first that occurs in a name decides, so longer names come before those inside them.
_OPS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "all2all": "all_to_all",
    "broadcast": "broadcast",
    "bcast": "broadcast",
    "sendrecv": "send_recv",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
    "receive": "recv",
}
_ROLE_SYNONYMS = {"server": "host", "nic": "host", "tor": "leaf", "superspine": "core", "super-spine": "core"}


def conform(
    table: Table,
    frame: pl.DataFrame,
    source: str,
    positions: Positions | None = None,
    spelling: Spelling | None = None,
) -> Batch:
    """The good rows under the table's name, and `rejects` if any were bad. Positions default to 1, 2, 3..."""
    if frame.is_empty():
        return {table.name: table.empty()}
    columns, faults, spelling = [], list[_Fault](), spelling or Spelling()
    for column in table.columns:
        if (given := frame.get_column(column.name, default=None)) is not None:
            values, found = _column(table, column, given, spelling)
        else:
            values = column.unknown(frame.height)
            found = [(values.is_null(), f"{column.name} is absent")] if column.role == "key" else []
        columns.append(values.alias(column.name))
        faults += found
    rows = pl.DataFrame(columns)
    faults = [(bad.fill_null(False), reason) for bad, reason in (*faults, *_row_faults(table, rows)) if bad.any()]
    if not faults:
        return {table.name: rows}
    reasons = pl.select(pl.coalesce(pl.when(bad).then(pl.lit(reason)) for bad, reason in faults)).to_series()
    bad_rows = reasons.is_not_null().arg_true()
    if positions is None or isinstance(positions, int):
        where = bad_rows.cast(pl.Int64) + (1 if positions is None else positions)
    else:
        where = pl.Series(positions).gather(bad_rows)
    rejects = rejects_frame(source, where, reasons.gather(bad_rows), _as_json(frame[bad_rows]))
    return {table.name: rows.filter(reasons.is_null()), REJECTS.name: rejects}


def rejects_frame(
    source: str,
    position: str | Positions,
    reason: str | Sequence[str] | pl.Series,
    payload: str | bytes | Sequence[str | None] | pl.Series | None = None,
) -> pl.DataFrame:
    """Rows of `rejects`, received now. Each argument is one value for all rows, or a value a row."""
    if isinstance(payload, bytes):
        payload = payload[:PAYLOAD_CHARS].decode(errors="backslashreplace")
    given = {"source": source, "position": position, "reason": reason, "payload": payload}
    texts = [_text_column(value).str.head(PAYLOAD_CHARS).alias(name) for name, value in given.items()]
    return pl.select(pl.lit(time.time_ns(), pl.Int64).alias("received_ns"), *texts)


@lru_cache(maxsize=4096)
def op_name(spelled: str) -> str:
    """Our name for a collective: `ncclAllReduce` and `nccl:all_reduce` are `all_reduce`. Others keep their own."""
    letters = re.sub(r"[^a-z0-9]", "", spelled.lower())
    known = next((name for part, name in _OPS.items() if part in letters), None)
    return known or re.sub(r"^(nccl|gloo):", "", spelled.strip().lower())


def _text_column(value: str | Positions | Sequence[str | None] | None) -> pl.Expr:
    if isinstance(value, str):
        return pl.lit(value.encode(errors="backslashreplace").decode())
    if value is None or isinstance(value, int):
        return pl.lit(value).cast(pl.String)
    return pl.lit(pl.Series(value)).cast(pl.String)


def _column(table: Table, column: Column, given: pl.Series, spelling: Spelling) -> tuple[pl.Series, list[_Fault]]:
    name, faults = column.name, list[_Fault]()
    values, expected = _convert(column, given, spelling)
    sizes = values.str.len_bytes() if column.dtype == pl.String and _has_odd_sizes(values) else None
    if sizes is not None and sizes.min() == 0:
        values = values.set((sizes == 0).fill_null(False), None)
    if values.null_count() > given.null_count():
        faults.append((values.is_null() & ~cells.is_missing(given), f"{name} is not {expected}"))
    if column.role == "key" and values.has_nulls():
        faults.append((values.is_null(), f"{name} is empty"))
    if values.null_count() == len(values):
        return values, faults
    if table is COLLECTIVES and name == "op":
        respelled = {op: op_name(op) for op in values.unique().to_list() if op is not None and op != op_name(op)}
        values = values.replace(respelled) if respelled else values
    elif table is DEVICES and name == "role":
        values = values.str.strip_chars().str.to_lowercase().replace(_ROLE_SYNONYMS)
        faults.append((~values.is_in(ROLES), f"role is not one of {', '.join(ROLES)}"))
    if sizes is not None and column.role != "value" and table is not REJECTS:
        faults.append((sizes > NAME_BYTES, f"{name} is longer than {NAME_BYTES} bytes"))
    return values, [*faults, *_range_faults(table, column, values)]


def _has_odd_sizes(texts: pl.Series) -> bool:
    """Polars' own lengths have a fixed cost that is a third of validating a live poll."""
    sizes = cells.text_sizes(texts.to_arrow(compat_level=pl.CompatLevel.newest()))
    return len(sizes) > 0 and not 0 < sizes.min() <= sizes.max() <= NAME_BYTES


def _convert(column: Column, given: pl.Series, spelling: Spelling) -> tuple[pl.Series, str]:
    """The values, with null for any that cannot be read, and what a value should have been."""
    fits = (pl.Datetime, pl.Date) if column.unit == EPOCH else (pl.Duration,) if column.unit == "ns" else ()
    if given.dtype.is_nested() or (given.dtype.is_temporal() and given.dtype not in fits):
        return column.unknown(len(given)), f"usable as {given.dtype}"
    try:
        if column.dtype == pl.String:
            return given.cast(pl.String), "text"
        if column.dtype == pl.Boolean:
            return cells.flags(given), "true or false"
        if column.dtype == pl.Float64:
            return cells.floats(given, spelling, column.unit), "a number"
        if column.unit == EPOCH:
            hint = "write ISO 8601 or a full epoch in s, ms, us or ns, or give --timestamp-unit"
            return cells.times(given, spelling), f"a plausible time: {hint}"
        return cells.integers(given, spelling, rounded=column.unit == "ns"), "a whole number below 2^63"
    except pl.exceptions.PolarsError:
        return column.unknown(len(given)), f"usable as {given.dtype}"


def _range_faults(table: Table, column: Column, values: pl.Series) -> Iterator[_Fault]:
    """Extremes are checked first, so that clean columns cost one pass and no masks."""
    name = column.name
    if not column.dtype.is_numeric():
        return
    if column.dtype == pl.Float64:
        yield ~values.is_finite(), f"{name} is not a finite number"
    if values.min() < 0 and name != "step" and column.unit not in ("dBm", "C"):  # type: ignore[operator]
        yield values < 0, f"{name} is before 1970" if column.unit == EPOCH else f"{name} is negative"
    if name == table.time and values.max() > (latest := cells.latest_ns()):  # type: ignore[operator]
        yield values > latest, f"{name} is more than a year in the future"


def _row_faults(table: Table, rows: pl.DataFrame) -> Iterator[_Fault]:
    if table is LINKS:
        yield (rows["a_device"] == rows["b_device"]) & (rows["a_port"] == rows["b_port"]), "a port is linked to itself"
        yield rows["speed_gbps"] == 0, "speed_gbps is 0; leave it empty if it is unknown"
    elif table is COLLECTIVES:
        room = cells.latest_ns() - rows["start_ns"].fill_null(0)
        yield rows["duration_ns"] > room, "duration_ns ends more than a year in the future"


def _as_json(rows: pl.DataFrame) -> pl.Series:
    opaque = [name for name, dtype in rows.schema.items() if dtype.is_nested() or dtype in (pl.Binary, pl.Object)]
    rows = rows.with_columns(pl.lit(f"({rows.schema[name]})").alias(name) for name in opaque)
    # A date beyond the calendar cannot be printed, but its number can.
    rows = rows.with_columns(pl.selectors.temporal().to_physical())
    return rows.select(pl.struct(pl.all().cast(pl.String, strict=False)).struct.json_encode()).to_series()
