"""Pages of exporters, and saved answers of Prometheus' HTTP API. Values stay text: a float would round a counter."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.prometheus.assembly import assembler_of
from fabricscope.ingest.readers.prometheus.facts import STAND_IN
from fabricscope.ingest.readers.prometheus.matrix import Matrix, shortfall
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.errors import InputError
from fabricscope.model.units import MINUTE, MS, SECOND

_LABEL = r'\s*([a-zA-Z_]\w*+)\s*=\s*"((?:[^"\\]|\\.)*+)"\s*,?'
_SAMPLE = re.compile(
    rf"(?P<name>[a-zA-Z_:][\w:]*+)(?:\{{(?P<labels>(?:{_LABEL})*+)\s*\}})?\s+(?P<value>[-+.\dNI]\S*)(?:\s+(?P<time>[\d.]+))?(?:\s+#.*)?"
)
_AVERAGES = (
    "NCCL Inspector's Prometheus files hold means or single operations, which give no tail. "
    "Use its JSON output: leave NCCL_INSPECTOR_PROM_DUMP unset."
)
_COMPUTED = "Series without a name were left out: rate() and the like give no raw counters. Query the metric itself."
_STEPPED = (
    "It repeats samples, as query_range does at each step. The repeats were left out, but times may be a step late. "
    "Give fabricscope the server's URL, or save /api/v1/query?query=METRIC[1h]."
)

_Series = tuple[dict[str, str], list[int], list[str]]


def recognises(source: Source) -> bool:
    lines = [line.strip() for line in source.head.split("\n", 200)[:200]]
    samples = [match for line in lines if (match := _SAMPLE.fullmatch(line))]
    return bool(samples) and (
        any(match["labels"] for match in samples) or any(line.startswith("# TYPE ") for line in lines)
    )


def read(source: Source, reading: InputReading) -> None:
    read_lines(source.lines(), reading)


def parse_line(line: str) -> tuple[str, dict[str, str], str, str | None]:
    """Name, labels, value and time."""
    match = _SAMPLE.fullmatch(line)
    if match is None:
        raise ValueError("not a Prometheus sample")
    labels = {key: re.sub(r"\\(.)", r"\1", value) for key, value in re.findall(_LABEL, match["labels"] or "")}
    return match["name"], labels, match["value"], match["time"]


def read_lines(lines: Iterable[tuple[int, str]], reading: InputReading) -> None:
    assembler, page_ns = assembler_of(reading.session), None
    samples: dict[tuple[tuple[str, str], ...], dict[int | None, str]] = {}
    for reading.position, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        with reading.rejecting(line):
            name, labels, value, stamp = parse_line(line.strip())
            if name == "node_time_seconds":
                page_ns = scalars.timestamp(value)
            elif name == "node_uname_info" and "nodename" in labels:
                reading.given.setdefault("device", labels["nodename"])
            elif name.startswith("nccl_"):
                reading.note(_AVERAGES)
            if assembler.wants(name):
                ts_ns = reading.time(stamp) if stamp else None
                samples.setdefault((("__name__", name), *labels.items()), {})[ts_ns] = value
            else:
                reading.unmapped(name)
    if any(None in values for values in samples.values()):
        page_ns = page_ns or reading.time()
    series = []
    for key, values in samples.items():
        timed = sorted({ts_ns or page_ns or 0: value for ts_ns, value in values.items()}.items())
        series.append((dict(key), [ts_ns for ts_ns, _ in timed], [value for _, value in timed]))
    _add(series, reading)


def is_answer(record: dict[str, Any]) -> bool:
    data = record.get("data")
    return "errorType" in record or (isinstance(data, dict) and "resultType" in data)


def read_answer(answer: dict[str, Any], reading: InputReading) -> None:
    if problem := shortfall(answer):
        raise InputError(f"{problem}; run it again")
    series = []
    for each in answer["data"]["result"]:
        if _is_wanted(each["metric"], reading):
            pairs = each["values"] if "values" in each else [each["value"]]
            times = [round(Decimal(time) * 1000) * MS for time, _ in pairs]
            series.append((each["metric"], times, [str(value) for _, value in pairs]))
    _add(_without_repeats(series, reading), reading)


def _is_wanted(labels: dict[str, Any], reading: InputReading) -> bool:
    if not all(isinstance(value, str) for value in labels.values()):
        raise ValueError("a label is not text")
    if "__name__" not in labels:
        reading.note(_COMPUTED)
    elif assembler_of(reading.session).wants(labels["__name__"]):
        return True
    else:
        reading.unmapped(labels["__name__"])
    return False


def _add(series: list[_Series], reading: InputReading) -> None:
    stand_in = {STAND_IN: reading.given["device"]} if "device" in reading.given else {}
    matrix = Matrix.of((labels | stand_in, times, values) for labels, times, values in series)
    assembler_of(reading.session).add([matrix], reading)


def _without_repeats(series: list[_Series], reading: InputReading) -> list[_Series]:
    """With a step shorter than the scrape interval, all of a target's counters stand still and then leap."""
    steps = {after - before for _, times, _ in series for before, after in pairwise(times)}
    if len(steps) != 1 or steps.pop() % SECOND:
        return series
    targets = [labels.get("source") or labels.get("instance", "") for labels, _, _ in series]
    matrix = Matrix.of(series)
    rows = pl.DataFrame({"series": matrix.series, "ts_ns": matrix.ts_ns, "value": matrix.values})
    rows = rows.with_columns(
        target=np.array(targets)[matrix.series],
        changed=pl.col("value").ne_missing(pl.col("value").shift()).over("series"),
    )
    polls = rows.group_by("target", "ts_ns").agg(pl.any("changed")).sort("ts_ns")
    moved = pl.when("changed").then("ts_ns")
    # A longer standstill is a real one.
    brief = (moved.backward_fill() - moved.forward_fill()).over("target") <= MINUTE
    repeats = set(polls.filter(~pl.col("changed"), brief).select("target", "ts_ns").iter_rows())
    if repeats:
        reading.note(_STEPPED)
    kept = []
    for target, (labels, times, values) in zip(targets, series, strict=True):
        places = [at for at, ts_ns in enumerate(times) if (target, ts_ns) not in repeats]
        kept.append((labels, [times[at] for at in places], [values[at] for at in places]))
    return kept
