"""perftest's bandwidth and latency tests between two hosts: `ib_write_bw`, `ib_send_lat` and their like."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from fabricscope.ingest.readers.formats.terminal import Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.tables import BANDWIDTH_TESTS
from fabricscope.model.topology import natural_key

_TITLE = re.compile(r"\b(?:RDMA_)?(Write|Read|Send|Atomic)\b[\w ]{0,40}? (?:BW|Latency) Test")
_HEADER = re.compile(r"#bytes\s+#iterations\s+(.*)")
_COLUMN = re.compile(r"(\w[^[]*)\[([\w/%]+)\]")
_ROW = re.compile(r"(?:^|\s)(\d+)\s+\d+((?:\s+\d+\.\d+)+)$")
_COMMAND = re.compile(r"\bib_(write|read|send|atomic)_(?:bw|lat)\b([^|>&;#]*)")
_FAILURE = re.compile(r"(?:Completion with error|Failed status \d+|Failed to \w+|Couldn't \w+|Unable to \w+).{0,150}")
_SERVER = re.compile(r"[A-Za-z][\w.-]*|\d+(\.\d+){3}|[0-9a-f]*:[0-9a-f:]*:[0-9a-f]+")
# The options whose value could be taken for a host.
_TAKES_A_WORD = re.compile(r"-[a-zA-Z]*[dcA]|--(ib-dev|connection|source_ip|output|rate_units|\w+_(type|file|id))")
# Its megabytes have always been 2^20 bytes, and newer releases say so.
_GBPS_PER = {"Gb/sec": 1.0, "MB/sec": 8 * 2**20 / 1e9, "MiB/sec": 8 * 2**20 / 1e9}


@dataclass
class _Run:
    op: str | None
    hosts: str | None
    columns: list[tuple[str, str]] = field(default_factory=list)
    """Titles and units, after the size and the iterations."""
    results: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None


def recognises(source: Source) -> bool:
    return bool(_HEADER.search(source.head) or _TITLE.search(source.head))


def read(source: Source, reading: InputReading) -> None:
    transcript, runs = Transcript(reading), list[_Run]()
    for line in transcript.lines(source):
        title, header = _TITLE.search(line), _HEADER.search(line)
        if title or (header and (not runs or runs[-1].columns)):
            runs.append(_begin(title, transcript))
        if header:
            runs[-1].columns = _COLUMN.findall(header[1])
        elif runs and runs[-1].columns and (row := _ROW.search(line[:300])):
            with reading.rejecting(line):
                runs[-1].results.append({"bytes": int(row[1])} | _figures(runs[-1].columns, row[2].split()))
        elif runs and not runs[-1].results and (failure := _FAILURE.search(line)):
            runs[-1].error = runs[-1].error or failure[0]
    for number, run in enumerate(runs, 1):
        shared = {"run": f"{reading.report.source}#{number}", "op": run.op, "hosts": run.hosts, "n_ranks": 2}
        for result in run.results:
            reading.row(BANDWIDTH_TESTS, **shared, **result)
        if not run.results:
            reading.row(BANDWIDTH_TESTS, **shared, error=run.error or "the run gave no result")


def _begin(title: re.Match[str] | None, transcript: Transcript) -> _Run:
    command = _COMMAND.search(transcript.command)
    verb = title[1].lower() if title else command and command[1]
    words = ["", *command[2].split()] if command else []
    servers = [
        word for before, word in pairwise(words) if _SERVER.fullmatch(word) and not _TAKES_A_WORD.fullmatch(before)
    ]
    hosts = {transcript.host or transcript.reading.given.get("device", ""), *servers[:1]} - {""}
    # Both directions are added up, so such a run is not like a plain one.
    both_ways = "Bidirectional" in title[0] if title else bool({"-b", "--bidirectional"} & set(words))
    op = verb and f"rdma_{verb}{'_both_ways' * both_ways}"
    return _Run(op, ",".join(sorted(hosts, key=natural_key)) or None)


def _figures(columns: list[tuple[str, str]], cells: list[str]) -> dict[str, float]:
    if len(cells) < len(columns):
        raise ValueError("the row is cut short or mixed with other output")
    found = {title.strip(): (float(cell), unit) for (title, unit), cell in zip(columns, cells, strict=False)}
    if "BW average" in found:
        rate, unit = found["BW average"]
        return {"bus_gbps": rate * _GBPS_PER[unit]}
    return {"duration_ns": round(1000 * (found.get("t_avg") or found["t_typical"])[0])}
