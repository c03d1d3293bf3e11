"""Logs and JSON results of nccl-tests and rccl-tests."""

import re
from collections import Counter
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
_FIGURES = r"\d[\d.e+]* +\d+\.\d+ +\d+\.\d+ +(?:\d[\d.e+-]*|N/A)"
_WHOLE_ROW = re.compile(rf"\d +\d+ +[a-z]\w+ +[a-z]+ +-?\d+ +{_FIGURES} +{_FIGURES}")
_REST_OF_ROW = re.compile(rf"(?<![\w.])({_FIGURES}(?: +{_FIGURES})?)")
# As `mpirun --tag-output` and `srun --label` write them.
_TAG = re.compile(r"^(?:\[\d+,\d+\]| *\d+: )")
_SOME_WRONG = "some values were wrong"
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
    variant: str = ""
    """Type and reduction. One launch has one result for each size and variant."""


@dataclass
class Run:
    op: str | None = None
    begun: bool = False
    hosts: dict[int, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    average: float | None = None
    error: str | None = None
    # These show whether the lines came from more than one launch.
    first_hosts: list[str] = field(default_factory=list)
    """Of each rank 0."""
    averages: list[float] = field(default_factory=list)


def recognises(source: Source) -> bool:
    return any(pattern.search(source.head) for pattern in (_START, _HEADER, _WHOLE_ROW)) or "# nThread " in source.head


def read(source: Source, reading: InputReading) -> None:
    for number, run in enumerate(parse(source, reading), 1):
        _store(run, number, reading)


def parse(source: Source, reading: InputReading) -> Iterator[Run]:
    # Only a launch's first rank prints results. So each tag that starts a test is a launch of its own.
    outputs: dict[str, _Output] = {}
    output = first = _Output(reading)
    for reading.position, line in source.lines():
        tag = "".join(_TAG.findall(line))
        if tag not in outputs and (_START.search(line) or "# nThread " in line):
            outputs[tag] = _Output(reading) if outputs else first
        output = outputs.get(tag, output)
        with reading.rejecting(line):
            output.add(line)
    for output in outputs.values() or [first]:
        output.give_up_row()
        yield from _launches([run for run in output.runs if run != Run()], reading)


class _Output:
    """Lines that one launch printed, or several that cannot be told apart."""

    def __init__(self, reading: InputReading) -> None:
        self.runs, self._reading, self._titles = [Run()], reading, list[str]()
        self._broken: tuple[int, re.Match[str]] | None = None
        """A row whose figures are still to come. The size is printed before the test runs, and NCCL logs meanwhile."""

    def add(self, line: str) -> None:
        run, start, parameters = self.runs[-1], _START.search(line), "# nThread " in line
        header = _HEADER.search(line)
        if ((start or parameters) and (run.begun or run.results or (start and run.op))) or (
            header and run.averages and not run.begun
        ):
            self.give_up_row()
            self.runs.append(run := Run())
        run.begun |= parameters
        if start:
            run.op = op_name(start[1].removesuffix("_perf"))
        elif header:
            self._titles = header[0].split()[4:]
        elif "#" not in line and (row := _ROW.search(line)) and (self._titles or _WHOLE_ROW.search(line)):
            self.give_up_row()
            self._add_row(row)
        elif self._broken and (rest := _REST_OF_ROW.search(line[:400])):
            (position, row), self._broken = self._broken, None
            self._add_result(position, row, rest[1].split())
        elif not _remark(run, line) and line.strip() and "#" not in line:
            self._reading.skip("lines that are not results")

    def give_up_row(self) -> None:
        if self._broken:
            now, (self._reading.position, row), self._broken = self._reading.position, self._broken, None
            self._reading.reject("the row is cut short or mixed with other output", row.string)
            self._reading.position = now

    def _add_row(self, row: re.Match[str]) -> None:
        """`redop` and `root` may be absent or blank, and times may follow the row, so the first figures are sought."""
        cells, titles = row[3].split(), self._titles or ["redop", "root"]
        cells = cells[("redop" in titles and cells[0].isalpha()) + ("root" in titles) :]
        if len(cells) >= 4 and all(map(_FIGURE.fullmatch, cells[:3])):
            self._add_result(self._reading.position, row, cells)
        else:
            self._broken = self._reading.position, row

    def _add_result(self, position: int, row: re.Match[str], cells: list[str]) -> None:
        run, reduction = self.runs[-1], "".join(filter(str.isalpha, row[3].split()[:1]))
        time_us, algbw, busbw = map(Decimal, cells[:3])
        run.results.append(Result(position, int(row[1]), time_us, algbw, busbw, f"{row[2]} {reduction}"))
        if "#wrong" in self._titles and any(_FIGURE.fullmatch(cell) and float(cell) for cell in cells[3:8:4]):
            run.error = run.error or _SOME_WRONG


def _remark(run: Run, line: str) -> bool:
    if rank := _RANK.search(line):
        run.hosts[int(rank[1])] = rank[2]
        if int(rank[1]) == 0:
            run.first_hosts.append(rank[2])
    elif average := _AVERAGE.search(line):
        run.average = float(average[1])
        run.averages.append(run.average)
    elif wrong := _WRONG.search(line):
        run.error = f"{wrong[1]} values were wrong" if run.error in (None, _SOME_WRONG) else run.error
    elif "Test " in line and (failure := _FAILURE.search(line[:2000])):
        run.error = run.error or failure[0].strip()[:200]
    else:
        return False
    return True


def _launches(runs: list[Run], reading: InputReading) -> list[Run]:
    """A run with two footers or two ranks 0 has taken the lines of unfinished ones before it, which ran alongside."""
    found: list[Run] = []
    for run in runs:
        count, mixed = max(len(run.averages), len(run.first_hosts)), [run]
        while found and count > 1 and not found[-1].averages and sum(one.begun for one in mixed) < count:
            mixed.insert(0, found.pop())
        found += _unmixed(mixed, count, reading) if count > 1 else mixed
    return found


def _unmixed(mixed: list[Run], count: int, reading: InputReading) -> list[Run]:
    """Nothing says which launch printed a row, so the results name no hosts."""
    hosts = sorted({host for run in mixed for host in run.first_hosts}, key=natural_key)
    reading.note(
        f"{count} separate launches are mixed here, each with its own rank 0 ({', '.join(hosts[:8])}), so their "
        "results name no hosts. For one test across hosts, build nccl-tests with MPI=1 and use that MPI's launcher."
    )
    ranks = dict.fromkeys((rank for run in mixed for rank in run.hosts), "")
    op = next((run.op for run in mixed if run.op), None)
    launches, seen = [Run(op, True, ranks) for _ in range(count)], Counter[tuple[int, str]]()
    for result in (result for run in mixed for result in run.results):
        launches[seen[result.bytes, result.variant] % count].results.append(result)
        seen[result.bytes, result.variant] += 1
    for launch, average in zip(launches, mixed[-1].averages, strict=False):
        launch.average, launch.averages = average, [average]
    launches[-1].error = next((run.error for run in mixed if run.error), None)
    return launches


def is_json(record: dict[str, Any]) -> bool:
    return isinstance(record.get("results"), list) and "config" in record and "nccl_version" in record


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    # `env` is the whole environment, secrets included, and must not reach `rejects`.
    record.pop("env", None)
    program = str((record.pop("args", None) or [""])[0]).rpartition("/")[2]
    run = Run(op_name(program.removesuffix("_perf")) or None, begun=True)
    run.hosts = {int(device["rank"]): str(device["hostname"]) for device in record["config"].get("devices", ())}
    for result in record["results"]:
        block = result.get("out_of_place") or result["in_place"]
        figures = (block.get("time", block.get("cpu_time")), block["alg_bw"], block["bus_bw"])
        time_us, algbw, busbw = map(Decimal, figures)
        run.results.append(Result(reading.position, int(result["size"]), time_us, algbw, busbw))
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
        "hosts": ",".join(sorted(set(run.hosts.values()), key=natural_key)) or None,
        "n_ranks": len(run.hosts) or None,
        # A table that was copied without the lines above it may have lost those below too.
        "error": run.error or ("the run stopped before its end" if run.average is None and run.begun else None),
    }
    for result in run.results:
        reading.position = result.line
        figures = {"duration_ns": round(result.time_us * 1000), "bus_gbps": float(result.busbw * 8)}
        reading.row(BANDWIDTH_TESTS, **shared, bytes=result.bytes, **figures)
    if not run.results:
        reading.row(BANDWIDTH_TESTS, **shared | {"error": shared["error"] or "the run gave no result"})
