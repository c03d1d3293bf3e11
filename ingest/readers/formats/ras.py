"""NCCL's RAS reports, as text or JSON: how far each rank has come in each communicator, and who does not answer."""

import re
from dataclasses import dataclass, field
from typing import Any

from fabricscope.ingest.readers import json_text
from fabricscope.ingest.readers.formats.terminal import Transcript
from fabricscope.ingest.readers.logs.columns import as_columns
from fabricscope.ingest.readers.logs.events import Event, Logs
from fabricscope.ingest.readers.logs.stamps import Stamp, stamp_at, stamp_in
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_MOST_RANKS = 1_000_000
_MARK = re.compile(
    r"^Job summary\s*\n=+|ha(?:s|ve) launched up to operation|^#\d+-\d+ \([\da-f]+\) [A-Z]", re.MULTILINE
)
_TOTALS = re.compile(r"\d+ +[\d-]+ +[\d-]+ +\d+ +(\d{1,6})")
_SECTION = re.compile(r"(?:#\d+-\d+ \((?P<hash>[\da-f]+)\) )?(?P<what>MISMATCH|INCOMPLETE|DEAD|ERROR|TIMEOUT)")
_TOPIC = re.compile(r"Communicator ranks have different (?:(?P<op>\w+) operation counts|status)")
_COUNT = r"(?:launched up to operation (?P<seq>\d{1,18})|not launched any operations)"
_MANY = re.compile(rf"(?P<n>\d{{1,6}}) ranks have {_COUNT}")
_GPU = r"GPUs? (?P<gpu>\d{1,4})"
_RANK = re.compile(
    rf"Rank (?P<group_rank>\d{{1,6}})(?: has {_COUNT})? -- "
    rf"(?:{_GPU}.* managed by process (?P<pid>\d{{1,9}}) on node (?P<device>\S+))?.*"
)
_PROCESS = re.compile(rf"Process (?P<pid>\d{{1,9}}) on node (?P<device>\S+) managing {_GPU}.*")
_NO_COMMA = re.compile(r'(?<=[\d"e])( *\n *"\w+" *:)')
_OLD_MISSING = re.compile(r"(?:The missing ranks?: )(?P<group_rank>\d{1,6})")


class _Report:
    def __init__(self, reading: InputReading, stamp: Stamp | None) -> None:
        self._reading, self._stamp = reading, stamp
        self._logs = reading.session.collector(Logs)
        reading.report.is_log = True

    def add(self, kind: str, message: str, **fields: Any) -> None:
        event = Event(
            self._reading.position, as_columns({"kind": kind, "source": "ras", "message": message, **fields}), True
        )
        event.stamp = self._stamp
        self._logs.add(self._logs.of(self._reading), event)


@dataclass
class _Counts:
    """One operation of one communicator. RAS lists only the outliers, whether they are ahead or behind."""

    communicator: str
    op: str | None
    sizes: dict[int, int] = field(default_factory=dict)
    """How many ranks have come to each count."""
    listed: dict[int, dict[str, Any]] = field(default_factory=dict)
    seq: int = 0

    def follow(self, line: str) -> None:
        many, one = _MANY.fullmatch(line), _RANK.fullmatch(line)
        if count := many or (one if "launched" in line else None):
            self.seq = int(count["seq"] or 0)
            self.sizes[self.seq] = int(many["n"]) if many else 1
        if one:
            self.listed[int(one["group_rank"])] = _fields(one) | {"seq": self.seq}

    def store(self, report: _Report, missing: set[int]) -> None:
        n_ranks = min(sum(self.sizes.values()) + len(missing), _MOST_RANKS)
        unlisted = self.sizes.keys() - {one["seq"] for one in self.listed.values()}
        ranks = dict(self.listed)
        if len(unlisted) == 1:
            others = set(range(n_ranks)) - ranks.keys() - missing
            ranks |= {rank: {"group_rank": rank, "seq": min(unlisted)} for rank in others}
        for _, one in sorted(ranks.items()):
            place = {"communicator": self.communicator, "op": self.op, "n_ranks": n_ranks}
            report.add("progress", f"launched up to operation {one['seq']}", **one | place)


def recognises(source: Source) -> bool:
    return _MARK.search(source.head) is not None


def read(source: Source, reading: InputReading) -> None:
    transcript, report, section, counts = Transcript(reading), None, None, None
    missing: dict[str, set[int]] = {}
    for line in map(str.strip, transcript.lines(source)):
        topic, heading = _TOPIC.fullmatch(line), _SECTION.fullmatch(line)
        if report and counts and (topic or heading or not line):
            counts.store(report, missing.get(counts.communicator, set()))
            counts = None
        if line == "Job summary" or (heading and report is None):
            report, missing = _Report(reading, stamp_at(transcript.ts_ns) if transcript.ts_ns else None), {}
            report.add("report", "RAS report")
        section = heading or (section if line else None)
        if report is None:
            continue
        if totals := _TOTALS.fullmatch(line):
            report.add("report", f"{totals[1]} GPUs", n_ranks=int(totals[1]))
        elif section and topic and topic["op"]:
            counts = _Counts(_hash(section["hash"] or "0"), topic["op"] if topic["op"] != "collective" else None)
        elif counts:
            counts.follow(line)
        elif section and section["what"] in ("INCOMPLETE", "DEAD") and (lost := _lost(line)):
            communicator = section["hash"] and _hash(section["hash"])
            missing.setdefault(communicator, set()).add(lost.get("group_rank", -1))
            report.add("unresponsive", section["what"], communicator=communicator, **lost)


def _lost(line: str) -> dict[str, Any]:
    found = _RANK.fullmatch(line) or _PROCESS.fullmatch(line) or _OLD_MISSING.fullmatch(line)
    return _fields(found) if found else {}


def is_saved_json(source: Source) -> bool:
    return '"communicators_count"' in source.head and '"communicators"' in source.head


def read_saved_json(source: Source, reading: InputReading) -> None:
    """NCCL 2.28.9 leaves out a comma, just when a rank is missing."""
    documents = json_text.Documents(reading, iter([_NO_COMMA.sub(r",\1", source.text())]))
    for reading.position, record in documents:
        with reading.rejecting(None):
            read_json(record, reading)


def is_json(record: dict[str, Any]) -> bool:
    return isinstance(record.get("communicators"), list) and bool({"nccl_version", "communicators_count"} & set(record))


def read_json(record: dict[str, Any], reading: InputReading) -> None:
    report = _Report(reading, stamp_in(str(record.get("timestamp"))))
    report.add("report", "RAS report", n_ranks=max((int(one["size"]) for one in record["communicators"]), default=None))
    for group in record["communicators"]:
        place = {"communicator": _hash(group["hash"]), "n_ranks": int(group["size"])}
        ranks = group.get("ranks") or ()
        used = {op for one in ranks for op, count in one["collective_counts"].items() if count}
        for one in ranks:
            report.add("joined", "member", **place, **_process(one))
            for op in sorted(used):
                count = int(one["collective_counts"].get(op, 0))
                message = f"launched up to operation {count}"
                report.add("progress", message, **place, **_process(one), op=op, seq=count)
        for one in group.get("missing_ranks") or ():
            status = one.get("status") or one
            if status.get("unresponsive") or status.get("considered_dead"):
                message = "DEAD" if status.get("considered_dead") else "INCOMPLETE"
                report.add("unresponsive", message, **place, **_process(one))


def _process(one: dict[str, Any]) -> dict[str, Any]:
    gpu = one.get("nvml_dev", one.get("cuda_dev"))
    return {
        "group_rank": one["rank"],
        "device": one.get("host"),
        "pid": one.get("pid"),
        "gpu": None if gpu == -1 else gpu,
    }


def _fields(match: re.Match[str]) -> dict[str, Any]:
    return {name: text if name == "device" else int(text) for name, text in match.groupdict().items() if text}


def _hash(text: str) -> str:
    return hex(int(text, 16))
