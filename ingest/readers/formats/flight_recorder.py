"""PyTorch Flight Recorder dumps, as JSON or pickle. A collective that a rank has not left gets no duration."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from fabricmodel.errors import InputError
from fabricmodel.tables import COLLECTIVES, PLACEMENT
from fabricmodel.units import MS
from ingest.readers.formats import plain_pickle, tensors
from ingest.readers.reading import Reading
from ingest.readers.source import Source
from ingest.validate import op_name

_RANK = re.compile(r"(?i).*rank[-_ ]?(\d{1,7})(?!\d).*|.*?(?<!\d)(\d{1,7})(?:\.[a-z]+)*")


@dataclass
class _Entry:
    reading: Reading
    row: dict[str, Any]
    pending: bool
    p2p: bool
    noticed_ns: int | None
    """When a CPU thread noticed that it had completed."""

    @property
    def instance(self) -> tuple[str, int, str]:
        return self.row["communicator"], self.row["seq"], self.row["op"]


@dataclass
class _Job:
    dumps: dict[int, Reading] = field(default_factory=dict)
    groups: dict[str, set[int]] = field(default_factory=dict)
    entries: list[_Entry] = field(default_factory=list)


def recognises(record: dict[str, Any]) -> bool:
    return "version" in record and any(key in record for key in ("pg_config", "pg_status", "entries"))


def is_pickle(source: Source) -> bool:
    return re.match(rb"\x80[\x02-\x05]", source.head_bytes) is not None


def read_pickle(source: Source, reading: Reading) -> None:
    dump = plain_pickle.loads(source.data())
    if not (isinstance(dump, dict) and recognises(dump)):
        raise InputError("the pickle is not a Flight Recorder dump")
    read(dump, reading)


def read(dump: dict[str, Any], reading: Reading) -> None:
    named = _RANK.fullmatch(reading.path.name if reading.path else "")
    if named is None:
        raise InputError("a Flight Recorder dump does not hold its rank; end its name with it, as in nccl_trace_rank_3")
    rank, job = int(named[1] or named[2]), reading.session.collector(Dumps).jobs[reading.job()]
    for name, group in (dump.get("pg_config") or {}).items():
        ranks = group.get("ranks") or []
        members = re.findall(r"\d{1,9}", ranks) if isinstance(ranks, str) else ranks
        job.groups.setdefault(_text(name), set()).update(map(int, members))
    job.dumps[rank] = reading
    for entry in dump.get("entries") or ():
        with reading.rejecting({key: entry.get(key) for key in ("record_id", "profiling_name")}):
            job.entries.append(_entry(entry, rank, reading))


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)


def _entry(entry: dict[str, Any], rank: int, reading: Reading) -> _Entry:
    p2p, duration = bool(entry.get("is_p2p")), entry.get("duration_ms")
    sizes = [
        tensors.total_bytes(entry.get(f"{side}_sizes"), entry.get(f"{side}_dtypes")) for side in ("input", "output")
    ]
    # Older dumps have one sequence number. Groups are joined by name: pg_id differs between processes.
    seq = entry["seq_id" if "seq_id" in entry else "p2p_seq_id" if p2p else "collective_seq_id"]
    row = {
        "communicator": _text(entry["process_group"][0]),
        "op": op_name(entry["profiling_name"]),
        "seq": int(seq),
        "rank": rank,
        "start_ns": int(entry.get("time_discovered_started_ns") or entry["time_created_ns"]),
        "duration_ns": None if duration is None else round(Decimal(duration) * MS),
        "bytes": max((size for size in sizes if size is not None), default=None),
    }
    pending = entry.get("state") != "completed" and duration is None
    return _Entry(reading, row, pending, p2p, int(entry.get("time_discovered_completed_ns") or 0) or None)


class Dumps:
    def __init__(self) -> None:
        self.jobs: dict[str, _Job] = defaultdict(_Job)

    def finish(self) -> None:
        for name, job in self.jobs.items():
            if job.dumps:
                _store(name, job)
        self.jobs.clear()


def _store(name: str, job: _Job) -> None:
    stuck = {entry.instance for entry in job.entries if entry.pending and not entry.p2p}
    for entry in job.entries:
        row = entry.row
        if row["duration_ns"] is None and not entry.pending:
            # Without a duration it would look stuck. Where others are stuck in it, this rank must be seen to have left.
            if entry.p2p or entry.instance not in stuck:
                entry.reading.skip("completed collectives without a duration; set TORCH_NCCL_ENABLE_TIMING=1")
                continue
            row["duration_ns"] = max(0, (entry.noticed_ns or 0) - row["start_ns"])
        n_ranks = 2 if entry.p2p else len(job.groups.get(row["communicator"], ())) or None
        entry.reading.row(COLLECTIVES, job=name, n_ranks=n_ranks, **row)
    first, everyone = next(iter(job.dumps.values())), set(job.dumps).union(*job.groups.values())
    for rank in sorted(everyone):
        job.dumps.get(rank, first).row(PLACEMENT, job=name, rank=rank)
    for reading in {*job.dumps.values(), *(entry.reading for entry in job.entries)}:
        reading.flush()
    if missing := everyone - job.dumps.keys():
        first.session.notes.append(f"Job {name}: no dump from {_ranks(missing)}. A rank that fails often writes none.")
    first.session.notes += _waits(name, job, stuck)


def _waits(name: str, job: _Job, stuck: set[tuple[str, int, str]]) -> list[str]:
    """For the members of a group that never joined it and wait nowhere themselves. The others are victims."""
    waiting = {entry.row["rank"] for entry in job.entries if entry.pending}
    entered = defaultdict(set)
    for entry in sorted(job.entries, key=lambda entry: entry.row["start_ns"]):
        if not entry.p2p:
            entered[entry.instance].add(entry.row["rank"])
    first_wait: dict[frozenset[int], tuple[str, int, str]] = {}
    for instance in filter(stuck.__contains__, entered):
        absent = frozenset(job.groups.get(instance[0], set()) - entered[instance] - waiting)
        if absent and not any(absent <= named for named in first_wait):
            first_wait[absent] = instance
    return [
        f"Job {name}: group {group} waits in {op} {seq} for {_ranks(absent)}."
        for absent, (group, seq, op) in first_wait.items()
    ]


def _ranks(ranks: set[int] | frozenset[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
