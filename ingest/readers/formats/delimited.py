"""Tables in CSV and its relatives, as spreadsheets and people save them."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from fabricmodel.errors import InputError
from fabricmodel.schema import Table
from fabricmodel.tables import EPOCH
from ingest.cells import without_placeholders
from ingest.readers.formats import rows
from ingest.readers.reading import Reading
from ingest.readers.source import Source

LINE = "line number"

_HEADER_WITHIN = 100
_BLANKS = " "
_SEPARATORS = (",", ";", "\t", "|", _BLANKS)
# Numbers that only make sense with this decimal mark.
_PROOF = {
    ".": r"^[+-]?(\d*\.(\d{1,2}|\d{4,})|(0|\d{4,})?\.\d+|\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,})$|^[+-]?\d\.\d+[eE]",
    ",": r"^[+-]?(\d*,(\d{1,2}|\d{4,})|(0|\d{4,})?,\d+|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,})$|^[+-]?\d,\d+[eE]",
}


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    titles: list[str]


def headers(source: Source) -> Iterator[Header]:
    """Every way in which one of the first lines could be a header. Titles and blank rows may come before it."""
    for number, line in enumerate(source.head.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], 1):
        for separator in _SEPARATORS:
            if (separator in line or separator == ",") and len(line) < 10_000 and "\0" not in line:
                titles = [title.strip() for title in next(_reader([line.strip(" ")], separator), [])]
                if separator != _BLANKS or not any(other in line for other in _SEPARATORS[:-1]):
                    yield Header(number, separator, titles)


def find_header(source: Source, fits: Callable[[list[str]], object]) -> Header | None:
    return next((header for header in headers(source) if fits(header.titles)), None)


def frames(source: Source, header: Header, reading: Reading) -> Iterator[pl.DataFrame]:
    """The rows below the header as text, by position, with their line numbers last."""
    line = 1
    for block in source.blocks():
        lines = block.removesuffix("\n").split("\n")
        first, line = max(line, header.line + 1), line + len(lines)
        lines = lines[len(lines) - (line - first) :] if first < line else []
        if lines:
            yield _tidy(_split(lines, first, header), header, reading, cut_at=0 if block.endswith("\n") else line - 1)


def recognises(source: Source, expected: Table | None) -> bool:
    return find_header(source, lambda titles: rows.table_of(titles, expected)) is not None


def read(source: Source, reading: Reading) -> None:
    header = find_header(source, lambda titles: rows.table_of(titles, reading.table))
    table = header and rows.table_of(header.titles, reading.table)
    assert header and table  # noqa: PT018
    columns, mark = rows.our_columns(table, header.titles, reading), reading.settings.decimal_mark
    for cells in frames(source, header, reading):
        frame = cells.select(pl.nth(index).alias(name) for name, index in columns.items())
        mark = mark or _decimal_mark(table, frame, cells[LINE], header)
        reading.add(table, frame, cells[LINE], replace(reading.spelling(table, frame), decimal_mark=mark or "."))


def refuse(source: Source, table: Table) -> InputError:
    """For a file that should hold this table, by the line that looks most like its header."""
    best = max(
        headers(source),
        key=lambda header: len(set(map(rows.column_name, header.titles)) & set(table.schema)),
        default=None,
    )
    return InputError(f"line {best.line}: {rows.wrong_columns(table, best.titles)}" if best else "it has no header")


def _reader(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _split(lines: list[str], first: int, header: Header) -> pl.DataFrame:
    """Each record's `text`, `cells` and line."""
    frame = pl.DataFrame({"text": lines, LINE: pl.int_range(first, first + len(lines), eager=True)})
    if header.separator != _BLANKS and not frame["text"].str.contains('"', literal=True).any():
        return frame.with_columns(cells=pl.col("text").str.split(header.separator))
    records, start = [], 0
    while start < len(lines):
        # A quoted cell may hold line breaks, but one stray quote must not swallow the rest of the file.
        end = (
            next((n for n in range(start, min(start + 20, len(lines))) if lines[n].count('"') % 2 and n > start), start)
            if lines[start].count('"') % 2
            else start
        )
        if end > start and lines[start].count(header.separator) >= len(header.titles) - 1 <= lines[end].count(
            header.separator
        ):
            end = start
        text = "\n".join(lines[start : end + 1])
        try:
            cells = (
                next(_reader(list(io.StringIO(text.strip(" "))), header.separator), [])
                if text.count('"') % 2 == 0
                else None
            )
        except csv.Error:
            cells = None
        records.append((text, first + start, cells))
        start = end + 1
    return pl.DataFrame(records, {"text": pl.String, LINE: pl.Int64, "cells": pl.List(pl.String)}, orient="row")


def _tidy(records: pl.DataFrame, header: Header, reading: Reading, cut_at: int) -> pl.DataFrame:
    width, text, count = len(header.titles), pl.col("text"), pl.col("cells").list.len()
    blank = text.str.contains(r'^[\s,;|"\x1a]*$') | text.str.contains(r"^\s*#|^[\s|:+=-]{3,}$")
    again = pl.col("cells").list.get(0, null_on_oob=True).str.strip_chars("\ufeff ") == header.titles[0]
    if width > 1:
        again &= pl.col("cells").list.get(1, null_on_oob=True).str.strip_chars() == header.titles[1]
    kept = records.filter(~(blank | again.fill_null(False)))
    reading.skip("blank rows, comments and repeated headers", records.height - kept.height)
    # An extra empty cell is harmless only if every row has it. Otherwise it is a shifted row, as from a bare 1,234.
    spill = pl.col("cells").list.slice(width).list.join("").str.strip_chars() != ""
    problem = (
        pl.when(pl.col("cells").is_null())
        .then(pl.lit("a quote is not closed"))
        .when((count > width) & (spill | (count > count.median())))
        .then(pl.format("the row has {} cells and the header {}; quote cells that hold the separator", count, width))
        .when((count < width) & (pl.col(LINE) == cut_at) & (count < count.min().over(pl.col(LINE) == cut_at).max()))
        .then(pl.lit("the file ends in the middle of this row"))
    )
    if kept.select((count != width).any(ignore_nulls=False).fill_null(True)).item():
        kept = kept.with_columns(problem=problem)
        for payload, reading.position, reason in kept.drop_nulls("problem").select("text", LINE, "problem").iter_rows():
            reading.reject(reason, payload)
        kept = kept.filter(pl.col("problem").is_null())
    cells = kept.select(pl.col("cells").list.get(index, null_on_oob=True).alias(str(index)) for index in range(width))
    return without_placeholders(cells).with_columns(kept[LINE])


def _decimal_mark(table: Table, frame: pl.DataFrame, lines: pl.Series, header: Header) -> Literal[".", ","] | None:
    """What the numbers prove, or None while they prove nothing and it does not matter."""
    numeric = [column for column in table.columns if column.dtype.is_numeric() and column.name in frame.columns]
    numeric = [
        column
        for column in numeric
        if frame[column.name].cast(pl.Int64, strict=False).count() < frame[column.name].count()
    ]
    votes = {
        mark: sum(frame[column.name].str.replace_all(r"[\s']", "").str.contains(proof).sum() for column in numeric)
        for mark, proof in _PROOF.items()
    }
    if votes["."] != votes[","]:
        return "." if votes["."] > votes[","] else ","
    # A count has no fraction, so in `1,234` or `1.234` the mark stands between thousands.
    for column in numeric:
        cells = frame[column.name]
        if column.dtype.is_integer() and column.unit not in ("ns", EPOCH):
            if cells.str.contains(r"^[1-9]\d{0,2},\d{3}$").any():
                return "."
            if header.separator != "," and cells.str.contains(r"^[1-9]\d{0,2}\.(\d\d[1-9]|\d[1-9]0|[1-9]00)$").any():
                return ","
    for column in numeric if header.separator != "," else ():
        unclear = (
            frame[column.name]
            .str.contains(r"^[1-9]\d{0,2}[.,]\d{3}$" if header.separator == ";" else r"^[1-9]\d{0,2},\d{3}$")
            .arg_true()
        )
        if len(unclear):
            value = frame[column.name][unclear[0]]
            raise InputError(
                f"line {lines[unclear[0]]}: {column.name} {value} could be {value.replace(',', '.')} or "
                f"{value.replace(',', '').replace('.', '')}; give --decimal-mark . or --decimal-mark ,"
            )
    return None
