"""Logs and JSON results of nccl-tests and rccl-tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.validation.rows import op_name
from fabricscope.model.tables import BANDWIDTH_TESTS, OPS
from fabricscope.model.topology import natural_key

# Nothing is anchored to the start of a line, since launchers put tags and times there.
_START = re.compile(r"# Collective test starting: (\S+)")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s.*?\bon\s+(\S+)")
_HEADER = re.compile(r"#\s+size\s+count\s+type\s.*\bbusbw\b.*")
_ROW = re.compile(r"(?<![\w.])(\d+) +\d+ +((?:u?int|b?float|half|double|char|f8|fp8)\w*) +(.*)")
_FIGURE = re.compile(r"\d+(\.\d*)?(e[+-]?\d\d?)?")
_AVERAGE = re.compile(r"# Avg bus bandwidth\s*: *([\d.e+]+)")
_WRONG = re.compile(r"# Out of bounds values *: *(\d+) +FAILED")
_FAILURE = re.compile(r"(?:\S+: )?Test (?:NCCL |CUDA |HIP )?(?:failure|timeout).*")


class Result(NamedTuple):
    """Out of place, where the run has both."""

    line: int
    bytes: int
    time_us: Decimal
    algbw: Decimal
    busbw: Decimal


@dataclass
class Run:
    op: str | None = None
    begun: bool = False
    hosts: dict[int, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    average: float | None = None
    error: str | None = None


def recognises(source: Source) -> bool:
    return any(pattern.search(source.head) for pattern in (_START, _HEADER)) or "# nThread " in source.head


def read(source: Source, reading: InputReading) -> None:
    for number, run in enumerate(parse(source, reading), 1):
        _store(run, number, reading)


def parse(source: Source, reading: InputReading) -> Iterator[Run]:
    run, titles = Run(), list[str]()
    for reading.position, line in source.lines():
        start, parameters = _START.search(line), "# nThread " in line
        if (start or parameters) and (run.begun or run.results or (start and run.op)):
            yield run
            run = Run()
        run.begun |= parameters
        with reading.rejecting(line):
            if start:
                run.op = op_name(start[1].removesuffix("_perf"))
            elif header := _HEADER.search(line):
                titles = header[0].split()[4:]
            elif "#" not in line and titles and (row := _ROW.search(line)):
                run.results.append(_result(reading.position, int(row[1]), row[3].split(), titles))
            elif not _remark(run, line) and line.strip() and "#" not in line:
                reading.skip("lines that are not results")
    if run != Run():
        yield run


def _remark(run: Run, line: str) -> bool:
    if rank := _RANK.search(line):
        run.hosts[int(rank[1])] = rank[2]
    elif average := _AVERAGE.search(line):
        run.average = float(average[1])
    elif wrong := _WRONG.search(line):
        run.error = run.error or f"{wrong[1]} values were wrong"
    elif "Test " in line and (failure := _FAILURE.search(line[:2000])):
        run.error = run.error or failure[0].strip()[:200]
    else:
        return False
    return True


def _result(line: int, size: int, cells: list[str], titles: list[str]) -> Result:
    """`redop` and `root` may be absent or blank, and times may follow the row, so the first figures are looked for."""
    cells = cells[1:] if "redop" in titles and cells[0].isalpha() else cells
    figures = cells[1:4] if "root" in titles else cells[:3]
    if len(cells) < 4 + ("root" in titles) or not all(map(_FIGURE.fullmatch, figures)):
        raise ValueError("the row is cut short or mixed with other output")
    return Result(line, size, *map(Decimal, figures))


def is_json(record: dict[str, Any]) -> bool:
    return isinstance(record.get("results"), list) and "config" in record and "nccl_version" in record


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    # `env` is the whole environment, secrets included, and must not reach `rejects`.
    record.pop("env", None)
    program = str((record.pop("args", None) or [""])[0]).rpartition("/")[2]
    run = Run(op_name(program.removesuffix("_perf")) or None)
    run.hosts = {int(device["rank"]): str(device["hostname"]) for device in record["config"].get("devices", ())}
    for result in record["results"]:
        block = result.get("out_of_place") or result["in_place"]
        figures = (block.get("time", block.get("cpu_time")), block["alg_bw"], block["bus_bw"])
        run.results.append(Result(reading.position, int(result["size"]), *map(Decimal, figures)))
    # The keys were misspelt in the first releases.
    average = record.get("average_bus_bandwidth") or record.get("average_bus_bandwidith")
    run.average = float(average.get("bandwidth", average.get("bandwidith"))) if average else None
    run.error = next((error[:200] for error in record.get("errors") or () if error), None)
    if wrong := int((record.get("out_of_bounds") or {}).get("count", 0)):
        run.error = run.error or f"{wrong} values were wrong"
    _store(run, reading.position, reading)


def _store(run: Run, number: int, reading: InputReading) -> None:
    # Older logs never name the collective.
    named = op_name(reading.path.name) if reading.path else None
    shared = {
        "run": f"{reading.report.source}#{number}",
        "op": run.op or (named if named in (*OPS, "send_recv") else None),
        "hosts": ",".join(sorted(set(run.hosts.values()), key=natural_key)),
        "n_ranks": len(run.hosts) or None,
        "error": run.error or (None if run.average is not None else "the run stopped before its end"),
    }
    for result in run.results:
        reading.position = result.line
        figures = {"duration_ns": round(result.time_us * 1000), "bus_gbps": float(result.busbw * 8)}
        reading.row(BANDWIDTH_TESTS, **shared, bytes=result.bytes, **figures)
    if not run.results:
        reading.row(BANDWIDTH_TESTS, **shared | {"error": shared["error"] or "the run gave no result"})
