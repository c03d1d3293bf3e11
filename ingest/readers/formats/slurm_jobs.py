"""The output of `sacct`, `squeue` and `scontrol show job`, as text or JSON."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from fabricscope.ingest.readers.formats.rows import squeezed
from fabricscope.ingest.readers.reading import InputReading, MissingDetailError
from fabricscope.ingest.readers.schedulers.runs import Run, Runs
from fabricscope.ingest.readers.schedulers.slurm_fields import SACCT, TITLES, local_time, run_of
from fabricscope.ingest.readers.source import Source
from fabricscope.model.errors import InputError

Lines = Iterable[tuple[int, str]]

_SEPARATORS = "|\t;,"
_BESIDE_THE_ID = {title for field in ("nodes", "state", "start") for title in TITLES[field]}
_RULER = re.compile(r"-+( +-+)+ *")
_DATE = re.compile(r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}")
_RECORD_START = re.compile(r"\s*JobId=\d+ .*Name=")
_NAME_THEN_REST = re.compile(r"\s*JobId=(\d+) .*?Name=(.*?)\s+(UserId=.*)", re.DOTALL)
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")


def is_table(source: Source) -> bool:
    return any(map(_header, source.head.split("\n", 30)[:30]))


def read_table(source: Source, reading: InputReading) -> None:
    reading.session.collector(Runs).add(reading, table_runs(source.lines(), reading))


def is_scontrol(source: Source) -> bool:
    return any(map(_RECORD_START.match, source.head.split("\n", 30)[:30]))


def read_scontrol(source: Source, reading: InputReading) -> None:
    reading.session.collector(Runs).add(reading, scontrol_runs(source.lines(), reading))


def is_json(record: dict[str, Any]) -> bool:
    jobs = record.get("jobs")
    return isinstance(jobs, list) and all(isinstance(job, dict) and "job_id" in job for job in jobs)


def read_json(document: dict[str, Any], reading: InputReading) -> None:
    if errors := document.get("errors"):
        raise InputError(f"Slurm reported an error, so jobs may be missing: {str(errors[0])[:200]}")
    for job in document["jobs"]:
        with reading.rejecting({"job_id": job["job_id"]}):
            reading.session.collector(Runs).add(reading, filter(None, [run_of(_flat(job), reading)]))


def table_runs(lines: Lines, reading: InputReading) -> Iterator[Run]:
    table, taken_ns = None, None
    for reading.position, line in lines:
        if header := _header(line):
            table = _Table(*header)
            if not table.titles.keys() & set(TITLES["nodes"]):
                raise InputError(f"line {reading.position}: it does not list the jobs' nodes; run {SACCT}")
            if not table.titles.keys() & set(TITLES["start"]):
                taken_ns = taken_ns or _time_given(reading)
        elif _DATE.fullmatch(line.strip()):
            taken_ns = local_time(datetime.strptime(line.strip(), "%a %b %d %H:%M:%S %Y").isoformat(), reading)
        elif table and line.strip(f" {_SEPARATORS}\x1a"):
            with reading.rejecting(line):
                if (record := table.record(line, reading)) and (run := run_of(record, reading, taken_ns)):
                    yield run
    if table and table.unfinished:
        reading.reject("it has fewer fields than the header", table.unfinished)


def scontrol_runs(lines: Lines, reading: InputReading) -> Iterator[Run]:
    records: list[tuple[int, list[str]]] = []
    for number, line in lines:
        if _RECORD_START.match(line):
            records.append((number, []))
        if records:
            records[-1][1].append(line)
    for reading.position, record in records:
        # The rest holds commands and comments, which are not kept.
        with reading.rejecting(record[0].partition(" UserId=")[0]):
            if not (match := _NAME_THEN_REST.match("\n".join(record))):
                raise ValueError("the record breaks off")
            fields = {key.lower(): value for key, value in reversed(_PAIR.findall(match[3]))}
            if not fields.keys() >= {"jobstate", "starttime", "nodelist", "numnodes"}:
                raise ValueError("the record breaks off")
            if run := run_of(fields | {"jobid": match[1], "jobname": match[2]}, reading):
                yield run


class _Table:
    """Slurm quotes nothing, so a job's name may hold the separator, or a line break."""

    def __init__(self, separator: str | None, titles: list[str]) -> None:
        self._separator, self._width = separator, len(titles)
        self.titles = {title: place for place, title in reversed(list(enumerate(titles)))}
        self._name = next((self.titles[title] for title in TITLES["name"] if title in self.titles), None)
        self._spans: list[tuple[int, int]] = []
        self.unfinished = ""

    def record(self, line: str, reading: InputReading) -> dict[str, str] | None:
        if _RULER.fullmatch(line):
            self._spans = [match.span() for match in re.finditer("-+", line)]
            return None
        if self.unfinished and len(self._cells(line)) >= self._width:
            reading.reject("the record before this line has fewer fields than the header", self.unfinished)
        elif self.unfinished:
            line = f"{self.unfinished}\n{line}"
        cells, self.unfinished = self._cells(line), ""
        if len(cells) < self._width:
            if re.search(r"\d", cells[0]) and len(cells) > 1 and len(line) < 100_000:
                self.unfinished = line
            else:
                reading.skip("lines of other text")
            return None
        if (surplus := len(cells) - self._width) and (self._separator or not line.rstrip().endswith(")")):
            if self._name is None:
                raise ValueError("it has more fields than the header")
            name = slice(self._name, self._name + surplus + 1)
            cells[name] = [(self._separator or " ").join(cells[name])]
        return {title: cells[place] for title, place in self.titles.items()}

    def _cells(self, line: str) -> list[str]:
        if self._spans:
            return [line[start:end] for start, end in self._spans if start < len(line)] or [""]
        if self._separator in ("|", None):
            return line.split(self._separator)
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=str(self._separator)))
        return [""]


def _header(line: str) -> tuple[str | None, list[str]] | None:
    if not re.search("(?i)job_?id", line[:5000]):
        return None
    separator = next((each for each in _SEPARATORS if each in line), None)
    titles = [squeezed(title) for title in line.split(separator)]
    return (separator, titles) if set(titles) & set(TITLES["job"]) and set(titles) & _BESIDE_THE_ID else None


def _time_given(reading: InputReading) -> int | None:
    with suppress(MissingDetailError):
        return None if reading.session.assume and "time" not in reading.given else reading.time()
    return None


def _flat(job: dict[str, Any]) -> dict[str, str]:
    """sacct nests what squeue and scontrol keep at the top."""
    times, state = job.get("time") or {}, job.get("job_state") or job["state"]["current"]
    allocated = (job.get("tres") or {}).get("allocated") or ()
    tres = ",".join(f"{'/'.join(filter(None, (each['type'], each['name'])))}={each['count']}" for each in allocated)
    fields = {
        "jobid": job["job_id"],
        "nodelist": job.get("nodes"),
        "start": _number(times.get("start", job.get("start_time"))) or None,
        "end": _number(times.get("end", job.get("end_time"))) or None,
        "state": ",".join(state) if isinstance(state, list) else state,
        "name": job.get("name"),
        "user": job.get("user") or job.get("user_name"),
        "restarts": _number(job.get("restart_cnt")),
        "tres": tres or job.get("tres_alloc_str"),
        "trespernode": job.get("tres_per_node"),
    }
    return {name: "" if value is None else str(value) for name, value in fields.items()}


def _number(given: Any) -> Any:
    """From version 23.02, a number may be an object that says whether it is set."""
    return (given["number"] if given["set"] else None) if isinstance(given, dict) else given
