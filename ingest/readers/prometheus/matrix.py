"""Samples of many series as columns, and the answers of the HTTP API in that form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MS

# Within a JSON string a quote has a backslash before it, so these can only be structure.
_SERIES, _VALUES = b'{"metric":{', b'},"values":[['


@dataclass(frozen=True)
class Matrix:
    """The samples of a series lie together, oldest first."""

    labels: list[bytes]
    """Of each series, as the members of a JSON object. They are parsed only the first time that they are seen."""
    series: Ints
    ts_ns: Ints
    values: pl.Series
    """As text, since a float would round a large counter."""
    origin: str = ""
    """The server. The same labels from another server are a replica."""

    @classmethod
    def of(cls, samples: Iterable[tuple[Mapping[str, str], Sequence[int], Sequence[str]]]) -> "Matrix":
        """From each series' labels, times and values."""
        listed = list(samples)
        return cls(
            [json.dumps(labels, separators=(",", ":"))[1:-1].encode() for labels, _, _ in listed],
            np.repeat(np.arange(len(listed)), [len(times) for _, times, _ in listed]),
            np.array([ts_ns for _, times, _ in listed for ts_ns in times], np.int64),
            pl.Series([value for _, _, values in listed for value in values], dtype=pl.String),
        )

    def where(self, kept: Mask) -> "Matrix":
        if kept.all():
            return self
        return replace(self, series=self.series[kept], ts_ns=self.ts_ns[kept], values=self.values.filter(kept))

    def spans(self) -> tuple[Ints, Ints, Ints]:
        """The series that have samples, and the places of the first and the last of each."""
        bounds = np.searchsorted(self.series, np.arange(len(self.labels) + 1))
        present = np.flatnonzero(np.diff(bounds))
        return present, bounds[present], bounds[present + 1] - 1


def parsed_labels(text: bytes) -> dict[str, str]:
    return json.loads(f"{{{text.decode(errors='replace')}}}")


def split_answer(body: bytes) -> tuple[dict[str, Any], Matrix]:
    """A server's answer to a range selector: the document without its series, and the series.

    JSON arrays of a number and a string are lines of CSV once their brackets are gone, so no sample becomes an object.
    """
    head, *pieces = body.split(_SERIES)
    labels, samples, tail = [], [], b""
    for piece in pieces:
        named, found, rest = piece.partition(_VALUES)
        values, _, tail = rest.partition(b"]]")
        if found:
            labels.append(named)
            samples.append(values)
    document = json.loads(head + tail.partition(b"}")[2])
    lines = b"\n".join([b"time,value", *samples]).replace(b"],[", b"\n")
    try:
        table = pl.read_csv(lines, schema={"time": pl.Float64, "value": pl.String})
    except pl.exceptions.PolarsError:
        raise ValueError("its samples are not pairs of a time and a value") from None
    series = np.repeat(np.arange(len(labels)), [each.count(b"[") + 1 for each in samples])
    if len(series) != table.height or table["time"].has_nulls() or document.get("data", {}).get("result"):
        raise ValueError("its series are not in the compact form that servers write")
    ts_ns = np.rint(table["time"].to_numpy() * 1000).astype(np.int64) * MS
    return document, Matrix(labels, series, ts_ns, table["value"])


def shortfall(document: Mapping[str, Any]) -> str | None:
    """Why an answer lacks some of what was asked for, if it says that it does."""
    if document.get("status") != "success":
        return f"the query failed: {str(document.get('error'))[:300]}"
    if warnings := document.get("warnings"):
        return f"the answer is partial: {str(warnings[0])[:300]}"
    return "the answer is partial: a storage node did not reply" if document.get("isPartial") else None
