"""Tables in CSV and its relatives, as spreadsheets and people save them."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from fabricscope.ingest.readers.formats import rows
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.validation.cells import tidied
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Table
from fabricscope.model.tables import EPOCH

LINE = "line number"

_HEADER_WITHIN = 100
_BLANKS = " "
_SEPARATORS = (",", ";", "\t", "|", _BLANKS)
# Blank rows, comments, rules and code fences. A spreadsheet's `#REF!` and `#N/A` are cells, and no comments.
_NO_DATA = r'^[\s,;|"\x1a]*$|^\s*(#|```)|^[\s|:+=-]{3,}$'
_ERROR_CELL = r"^\s*#([A-Z/0]+[!?]|N/A|#+[,;\t])"
_THOUSANDS = r"^[1-9]\d{{0,2}}[{}]\d{{3}}$"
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
                titles = [title.strip() for title in _cells(line, separator) or ()]
                if separator != _BLANKS or not any(other in line for other in _SEPARATORS[:-1]):
                    yield Header(number, separator, titles)


def find_header(source: Source, fits: Callable[[list[str]], object]) -> Header | None:
    return next((header for header in headers(source) if fits(header.titles)), None)


def frames(source: Source, header: Header, reading: InputReading, line: int = 1) -> Iterator[pl.DataFrame]:
    """The rows below the header as text, by position, with their line numbers last. `line` is the source's first."""
    for block in source.blocks():
        lines = pl.Series([block.removesuffix("\n")]).str.split("\n")[0]
        first, line = max(line, header.line + 1), line + len(lines)
        lines = lines.tail(max(0, line - first))
        if len(lines) and (regular := _regular(lines, first, header)) is not None:
            yield regular
        elif len(lines):
            yield _tidy(_split(lines, first, header), header, reading)


def recognises(source: Source, expected: Table | None) -> bool:
    return any(
        (table := rows.table_of(header.titles, expected)) and (expected or not _is_prose(header, table))
        for header in headers(source)
    )


def _is_prose(header: Header, table: Table) -> bool:
    """A sentence may well have the words `device` and `port` in it."""
    known = sum(rows.column_name(title) in table.schema for title in header.titles)
    return header.separator == _BLANKS and 2 * known <= len(header.titles)


def header_of(source: Source, reading: InputReading) -> Header | None:
    return find_header(source, lambda titles: rows.table_of(titles, reading.table))


def read(source: Source, reading: InputReading, header: Header | None = None, line: int = 1) -> None:
    """With a `header`, the source is a later part of a file, from that `line` on."""
    header = header or header_of(source, reading)
    table = rows.table_of(header.titles, reading.table) if header else None
    assert header is not None
    assert table is not None
    columns, mark = rows.our_columns(table, header.titles, reading), reading.settings.decimal_mark
    for cells in frames(source, header, reading, line):
        frame = tidied(cells.select(pl.nth(index).alias(name) for name, index in columns.items()), table.schema)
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


def _regular(lines: pl.Series, first: int, header: Header) -> pl.DataFrame | None:
    """The quick way, for lines that are all plain and whole rows."""
    separator, names = header.separator, [str(index) for index in range(len(header.titles))]
    if separator == _BLANKS or (lines.str.count_matches(separator, literal=True) != len(names) - 1).any():
        return None
    text = lines.str.join("\n").item()
    if '"' in text or lines.str.contains(_NO_DATA).any() or lines.str.contains_any([max(header.titles, key=len)]).any():
        return None
    schema = dict.fromkeys(names, pl.String)
    cells = pl.read_csv(f"{separator.join(names)}\n{text}".encode(), separator=separator, schema=schema)
    return cells.with_columns(pl.int_range(first, first + len(lines)).alias(LINE))


def _cells(record: str, separator: str) -> list[str] | None:
    """None if its quotes do not pair up."""
    if record.count('"') % 2:
        return None
    try:
        return next(csv.reader(io.StringIO(record.strip(" ")), delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return None


def _split(texts: pl.Series, first: int, header: Header) -> pl.DataFrame:
    """Each record's `text`, `cells` and line."""
    frame = pl.DataFrame({"text": texts, LINE: pl.int_range(first, first + len(texts), eager=True)})
    if header.separator != _BLANKS and not frame["text"].str.contains('"', literal=True).any():
        return frame.with_columns(cells=pl.col("text").str.split(header.separator))
    lines, records, start = texts.to_list(), [], 0
    while start < len(lines):
        end = _last_line_of_record(lines, start, header)
        text = "\n".join(lines[start : end + 1])
        records.append((text, first + start, _cells(text, header.separator)))
        start = end + 1
    return pl.DataFrame(records, {"text": pl.String, LINE: pl.Int64, "cells": pl.List(pl.String)}, orient="row")


def _last_line_of_record(lines: list[str], start: int, header: Header) -> int:
    """A quoted cell may hold line breaks, but a stray quote must not swallow the whole rows after it."""
    if lines[start].count('"') % 2:
        for end in range(start + 1, min(start + 20, len(lines))):
            if lines[end].count('"') % 2:
                joined = _cells("\n".join(lines[start : end + 1]), header.separator) or []
                spanning = "".join(cell for cell in joined if "\n" in cell)
                return end if spanning and spanning.count(header.separator) < len(header.titles) - 1 else start
    return start


def _tidy(records: pl.DataFrame, header: Header, reading: InputReading) -> pl.DataFrame:
    width, text, count = len(header.titles), pl.col("text"), pl.col("cells").list.len()
    blank = text.str.contains(_NO_DATA) & ~text.str.contains(_ERROR_CELL)
    again = pl.col("cells").list.get(0, null_on_oob=True).str.strip_chars("\ufeff ") == header.titles[0]
    if width > 1:
        again &= pl.col("cells").list.get(1, null_on_oob=True).str.strip_chars() == header.titles[1]
    kept = records.filter(~(blank | again.fill_null(False)))
    reading.skip("blank rows, comments and repeated headers", records.height - kept.height)
    # An extra empty cell is harmless only if every row has it. Otherwise it is a shifted row, as from a bare 1,234.
    spill = pl.col("cells").list.slice(width).list.join("").str.strip_chars() != ""
    titled = max((number for number, title in enumerate(header.titles, 1) if title), default=0)
    problem = (
        pl.when(pl.col("cells").is_null())
        .then(pl.lit("a quote is not closed"))
        .when((count > width) & (spill | (count > count.median())))
        .then(pl.format("the row has {} cells and the header {}; quote cells that hold the separator", count, width))
        .when(count < titled)
        .then(pl.format("the row has {} cells and the header {}, so it may have been cut short", count, titled))
    )
    if kept.select((count != width).any(ignore_nulls=False).fill_null(True)).item():
        kept = kept.with_columns(problem=problem)
        for payload, reading.position, reason in kept.drop_nulls("problem").select("text", LINE, "problem").iter_rows():
            reading.reject(reason, payload)
        kept = kept.filter(pl.col("problem").is_null())
    cells = kept.select(pl.col("cells").list.get(index, null_on_oob=True).alias(str(index)) for index in range(width))
    return cells.with_columns(kept[LINE])


def _decimal_mark(table: Table, frame: pl.DataFrame, lines: pl.Series, header: Header) -> Literal[".", ","] | None:
    """What the numbers prove, or None while they prove nothing and it does not matter."""
    spelled = [
        (column, frame[column.name])
        for column in table.columns
        if column.dtype.is_numeric() and frame.schema.get(column.name) == pl.String
    ]
    points, commas = (
        sum(cells.str.replace_all(r"[\s']", "").str.contains(proof).sum() for _, cells in spelled)
        for proof in _PROOF.values()
    )
    if points != commas:
        return "." if points > commas else ","
    # A count has no fraction, so in `1,234` or `1.234` the mark stands between thousands.
    for cells in (cells for column, cells in spelled if column.dtype.is_integer() and column.unit != EPOCH):
        if cells.str.contains(_THOUSANDS.format(",")).any():
            return "."
        if header.separator != "," and (cells.str.contains(_THOUSANDS.format(".")) & ~cells.str.ends_with("000")).any():
            return ","
    # Where the comma is the decimal mark, spreadsheets separate with semicolons.
    for column, cells in spelled if header.separator != "," else ():
        unclear = cells.str.contains(_THOUSANDS.format(".," if header.separator == ";" else ",")).arg_true()
        if len(unclear):
            value = cells[unclear[0]]
            raise InputError(
                f"line {lines[unclear[0]]}: {column.name} {value} could be {value.replace(',', '.')} or "
                f"{value.replace(',', '').replace('.', '')}; give --decimal-mark . or --decimal-mark ,"
            )
    return None
