"""Columns of numbers, times and flags as people spell them, turned into exact values. What fails becomes null."""

import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from fabricscope.model.units import DAY, MS, SECOND, US

# `date` is whichever of the others makes each value a plausible date.
TimeUnit = Literal["date", "s", "ms", "us", "10us", "100us", "10ms", "100ms", "ns"]
NS_PER = {
    "s": SECOND,
    "100ms": 100 * MS,
    "10ms": 10 * MS,
    "ms": MS,
    "100us": 100 * US,
    "10us": 10 * US,
    "us": US,
    "ns": 1,
}
MISSING = ("", "n/a", "#n/a", "na", "<na>", "nan", "nat", "null", "none", "nil", "-", "--", "\u2013", "\u2014", "\\n")

# `NA` and `none` could be names, so they are missing only in place of a number.
_PLACEHOLDERS = ["", "-", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N"]
_INVISIBLE = r"\x1b\[[0-9;]*m|[\x00\x{200b}\x{200e}\x{200f}\x{feff}\x{ad}]"
# A unit typed beside a number, where it is the column's own.
_UNITS = {"Gb/s": r" ?(G|GE|GbE|[Gg]bps|Gb/s|Gbit/s)$", "m": " ?m$"}
_EXACT = pl.Decimal(38, 9)
EARLIEST_DATE_NS = 10**18  # September 2001
# 2015. A simulation that starts at one second has times that would be dates of 2001, if they were seconds.
_RECENT_NS = 1_420_070_400 * SECOND
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "up", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "down", "0", "0.0"), False
)
_ISO = (
    r"^(?<year>\d{4})[-/]?(?<month>\d\d)[-/]?(?<day>\d\d)"
    r"(?:[Tt _](?<hour>\d\d?):?(?<minute>\d\d)(?::?(?<second>\d\d)(?:[.,](?<fraction>\d+))?)?"
    r" ?(?:[Zz]|(?<sign>[+-])(?<zone_hour>\d\d):?(?<zone_minute>\d\d)?)?(?: ?(?:UTC|GMT))?)?$"
)


@dataclass(frozen=True)
class Spelling:
    """How one source writes its values."""

    time_unit: TimeUnit = "ns"
    decimal_mark: Literal[".", ","] = "."


def latest_ns() -> int:
    """No sample can be from later than this."""
    return time.time_ns() + 366 * DAY


def text_sizes(views: pa.StringViewArray) -> NDArray[np.uint32]:
    """In bytes, of the cells that have a value. A view is 16 bytes, of which the first four are its length."""
    if not len(views):
        return np.empty(0, np.uint32)
    sizes = np.frombuffer(views.buffers()[1], np.uint32, 4 * len(views), 16 * views.offset)[::4]
    return sizes[np.asarray(views.is_valid())] if views.null_count else sizes


def is_missing(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.is_null()
    return cells.str.strip_chars().str.to_lowercase().is_in(MISSING).fill_null(True)


def tidied(text: pl.DataFrame, schema: pl.Schema | None = None) -> pl.DataFrame:
    """Trimmed, and null where an export wrote that it had no value. Plain integers take their type in `schema`."""
    return pl.DataFrame([_tidied(cells, bool(schema and schema[cells.name] == pl.Int64)) for cells in text])


def _tidied(cells: pl.Series, integral: bool) -> pl.Series:
    if integral and (plain := cells.cast(pl.Int64, strict=False)).null_count() == cells.null_count():
        return plain
    if cells.str.contains("[^ -~]").any():
        # Otherwise two names that look the same would be two devices.
        cells = cells.str.replace_all(_INVISIBLE, "").str.normalize("NFC")
    cells = cells.str.strip_chars()
    return cells.set(cells.is_in(_PLACEHOLDERS).fill_null(False), None)


def integers(cells: pl.Series, spelling: Spelling, rounded: bool = False) -> pl.Series:
    """Exact to 64 bits. A fraction fails unless `rounded`."""
    if cells.dtype.is_integer():
        return cells.cast(pl.Int64, strict=False)
    if isinstance(cells.dtype, pl.Duration):
        return _nanoseconds(cells)
    if cells.dtype.is_float():
        whole = cells.round()
        return (whole if rounded else whole.set((whole != cells).fill_null(False), None)).cast(pl.Int64, strict=False)
    text = cells.cast(pl.String)
    plain = text.cast(pl.Int64, strict=False)
    if plain.null_count() == text.null_count():
        return plain
    exact = _decimals(text, spelling)
    whole = exact.round()
    return pl.select(pl.when(rounded | (whole == exact)).then(whole).cast(pl.Int64, strict=False)).to_series()


def floats(cells: pl.Series, spelling: Spelling, unit: str = "") -> pl.Series:
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    text = cells.cast(pl.String).str.replace(_UNITS.get(unit, "$"), "")
    return _ungrouped(text, spelling).cast(pl.Float64, strict=False)


def flags(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Boolean:
        return cells
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    return text.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)


def times(cells: pl.Series, spelling: Spelling) -> pl.Series:
    """Nanoseconds since the epoch, from ISO 8601 (UTC without an offset) or from a number in the source's unit."""
    if cells.dtype == pl.Date or isinstance(cells.dtype, pl.Datetime):
        return _times_factor(cells.to_physical().cast(pl.Int64), DAY) if cells.dtype == pl.Date else _nanoseconds(cells)
    text = cells if cells.dtype.is_integer() else cells.cast(pl.String)
    plain = text.cast(pl.Int64, strict=False)
    if plain.null_count() == text.null_count():
        return _scaled(plain, spelling.time_unit)
    if text.dtype != pl.String:
        return _scaled(plain, spelling.time_unit)
    # A spreadsheet shows 1767225600123 as 1.76723E+12, which is hours away.
    intact = text.set(text.str.contains(r"^\s*\d([.,]\d{0,5})?[eE]").fill_null(False), None)
    number = _scaled(_decimals(intact, spelling), spelling.time_unit)
    return number if number.null_count() == text.null_count() else number.fill_null(_iso_times(text))


def unit_of_times(cells: pl.Series) -> TimeUnit:
    """`date` if nearly all of these are dates. Otherwise they count nanoseconds from some start, as the name says."""
    sample = cells.drop_nulls()
    sample = sample.gather_every(max(1, len(sample) // 1000))
    recent = (times(sample, Spelling("date")) >= _RECENT_NS).fill_null(False)
    counted = times(sample, Spelling("ns")).is_not_null() & ~recent
    return "date" if recent.sum() > 2 * counted.sum() else "ns"


def _nanoseconds(cells: pl.Series) -> pl.Series:
    return _times_factor(cells.to_physical(), NS_PER[cells.dtype.time_unit])  # type: ignore[attr-defined]


def _times_factor(number: pl.Series, factor: int) -> pl.Series:
    """Null where the product would overflow."""
    if factor == 1 and number.dtype == pl.Int64:
        return number
    value, most = pl.col("n"), (2**63 - 1) // factor - 1
    product = pl.when(value.is_between(-most, most)).then(value) * factor
    return number.to_frame("n").select(product.round().cast(pl.Int64, strict=False)).to_series()


def _scaled(number: pl.Series, unit: TimeUnit) -> pl.Series:
    if unit != "date":
        return _times_factor(number, NS_PER[unit])
    value, latest = pl.col("n"), latest_ns()
    frame = number.to_frame("n")
    if isinstance(earliest := number.min(), int) and number.dtype == pl.Int64 and earliest >= EARLIEST_DATE_NS:
        return number
    choices = (
        pl.when(value.is_between(EARLIEST_DATE_NS // factor, latest // factor)).then(value) * factor
        for factor in (1, US, MS, SECOND)
    )
    return frame.select(pl.coalesce(choices).round().cast(pl.Int64, strict=False)).to_series()


def _ungrouped(text: pl.Series, spelling: Spelling) -> pl.Series:
    """Without the marks between thousands, and with a point for a decimal mark."""
    group = "," if spelling.decimal_mark == "." else r"\."
    marks = rf"[{group}_'\u2019\s]"
    cell = pl.col("text").str.strip_chars().str.strip_prefix("'").str.replace("\u2212", "-", literal=True)
    grouped = cell.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}({marks}\d{{2,3}})*{marks}\d{{3}}([{spelling.decimal_mark}]\d*)?$"
    )
    bare = pl.when(grouped).then(cell.str.replace_all(marks, "")).otherwise(cell)
    return text.to_frame("text").select(bare.str.replace(spelling.decimal_mark, ".", literal=True)).to_series()


def _decimals(text: pl.Series, spelling: Spelling) -> pl.Series:
    bare = _ungrouped(text, spelling)
    numeric = bare.str.contains(r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?$").fill_null(False)
    return bare.set(~numeric, None).cast(_EXACT, strict=False)


def _iso_times(text: pl.Series) -> pl.Series:
    parts = text.str.strip_chars().str.extract_groups(_ISO).struct.unnest()
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(name).cast(pl.Int64, strict=False).fill_null(0)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    days = pl.concat_str("year", "month", "day").str.to_date("%Y%m%d", strict=False).cast(pl.Int64)
    zone = (zone_hour * 3600 + zone_minute * 60) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    seconds = days * 86400 + hour * 3600 + minute * 60 + second - zone
    fraction = pl.col("fraction").str.pad_end(9, "0").str.head(9).cast(pl.Int64, strict=False).fill_null(0)
    valid = (hour < 24) & (minute < 60) & (second < 61) & (zone_hour < 15) & (seconds.abs() < 9 * 10**9)
    return parts.select(pl.when(valid).then(seconds) * SECOND + fraction).to_series()
