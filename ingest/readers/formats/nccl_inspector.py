"""NCCL Inspector's JSON lines."""

from collections import defaultdict
from typing import Any, NamedTuple

from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.validation.rows import op_name
from fabricscope.model.tables import COLLECTIVES
from fabricscope.model.topology import natural_key
from fabricscope.model.units import US

_PARTS = ("coll_perf", "p2p_perf", "proxy_trace", "dump_stats")


class _Member(NamedTuple):
    """One rank of one communicator. Its `rank` counts inside the communicator."""

    host: str
    pid: int
    communicator: str
    rank: int
    n_ranks: int


def recognises(record: dict[str, Any]) -> bool:
    return any(part in record for part in _PARTS)


def read(record: dict[str, Any], reading: InputReading) -> None:
    reading.session.collector(Records).add(record, reading)


class Records:
    """Held until the end, since a process's rank in the job shows only beside the other processes."""

    def __init__(self) -> None:
        self._current: dict[InputReading, tuple[_Member, int]] = {}
        self._jobs: dict[str, dict[_Member, list[tuple[InputReading, int, dict[str, Any]]]]] = {}
        self._job_of: dict[InputReading, str] = {}

    def add(self, record: dict[str, Any], reading: InputReading) -> None:
        member = self._member(record, reading)
        kind = next((kind for kind in ("coll", "p2p") if f"{kind}_perf" in record), None)
        if kind is None:
            if int((record.get("dump_stats") or {}).get("coll_dropped_total", 0)):
                reading.note("NCCL Inspector says that it dropped records; dump more often.")
            reading.skip("batch headers and proxy traces")
            return
        perf = record[f"{kind}_perf"]
        op, channels = op_name(perf[kind]), (perf.get("event_trace_ts") or {}).get("kernel_events") or ()
        # dump_timestamp_us is when the line was written, so only a verbose record knows when the operation ran.
        starts = [int(channel["kernel_start_ts"]) * US for channel in channels if channel.get("kernel_start_ts")]
        shares = member.n_ranks if op in ("all_gather", "reduce_scatter") else 1
        row = {
            "op": op,
            "seq": int(perf[f"{kind}_sn"]),
            "start_ns": min(starts, default=None),
            "duration_ns": int(perf[f"{kind}_exec_time_us"]) * US,
            "bytes": int(perf[f"{kind}_msg_size_bytes"]) * shares,
        }
        if not starts:
            reading.note("Its records have no start times; NCCL_INSPECTOR_DUMP_VERBOSE=1 adds them.")
        if reading not in self._job_of:
            self._job_of[reading] = reading.job()
        self._jobs.setdefault(self._job_of[reading], {}).setdefault(member, []).append((reading, reading.position, row))

    def finish(self) -> None:
        jobs, self._jobs = self._jobs, {}
        for job, members in jobs.items():
            readings = {reading for records in members.values() for reading, _, _ in records}
            session = next(iter(readings)).session
            # A stream never shows all processes at once, so there each communicator stands as a job of its own.
            ranks = None if session.streaming else _job_ranks(job, list(members), session.notes)
            for member, records in members.items():
                place = {"communicator": member.communicator, "n_ranks": member.n_ranks, "host": member.host}
                place |= (
                    {"job": job, "rank": ranks[member]}
                    if ranks
                    else {"job": f"{job}/{member.communicator}", "rank": member.rank}
                )
                for reading, position, row in records:
                    reading.position = position
                    reading.row(COLLECTIVES, **place, **row)
            for reading in readings:
                reading.flush()
            if ranks:
                session.notes += _coverage(
                    job, {member: [row for *_, row in rows] for member, rows in members.items()}, ranks
                )

    def _member(self, record: dict[str, Any], reading: InputReading) -> _Member:
        """From version 4.3, one line opens a batch and says how many bare records follow it."""
        if "header" in record:
            self._current.pop(reading, None)
            header, metadata, stats = record["header"], record["metadata"], record.get("dump_stats") or {}
            member = _Member(
                str(metadata["hostname"]),
                int(metadata["pid"]),
                str(header["id"]),
                int(header["rank"]),
                int(header["n_ranks"]),
            )
            following = sum(int(stats.get(f"{kind}_records", 0)) for kind in ("coll", "p2p", "proxy"))
            self._current[reading] = member, following
            return member
        member, left = self._current.get(reading, (None, 0))  # type: ignore[assignment]
        if not left:
            raise ValueError("its batch's header line is missing; in Kafka, keep each file in one partition")
        self._current[reading] = member, left - 1
        return member


def _job_ranks(job: str, members: list[_Member], notes: list[str]) -> dict[_Member, int]:
    """A GPU is a process, and a place among that process's ranks in one communicator."""
    together = defaultdict(list)
    for member in sorted(members):
        together[member.host, member.pid, member.communicator].append(member)
    gpu = {member: (member.host, member.pid, index) for own in together.values() for index, member in enumerate(own)}
    by_communicator: dict[str, dict[tuple[str, int, int], int]] = defaultdict(dict)
    for member in sorted(members, key=lambda member: (-member.n_ranks, member.communicator)):
        by_communicator[member.communicator][gpu[member]] = member.rank
    gpus = set(gpu.values())
    ranks = next((own for own in by_communicator.values() if len(own) == len(set(own.values())) == len(gpus)), None)
    own_ranks = {(gpu[member], member.rank) for member in members}
    if ranks is None and len(own_ranks) == len({member.rank for member in members}) == len(gpus):
        ranks = dict(own_ranks)
    if ranks is None:
        ranks = {
            each: rank for rank, each in enumerate(sorted(gpus, key=lambda each: (natural_key(each[0]), each[1:])))
        }
        notes.append(f"Job {job}: no communicator spans all processes, so ranks are numbered by host and process id.")
    return {member: ranks[gpu[member]] for member in members}


def _coverage(job: str, rows: dict[_Member, list[dict[str, Any]]], ranks: dict[_Member, int]) -> list[str]:
    """The Inspector loses records without saying so, but it leaves gaps in the sequence numbers."""
    seen: dict[tuple[str, str], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for member, own in rows.items():
        for row in own:
            if row["op"] not in ("send", "recv"):
                seen[member.communicator, row["op"]][ranks[member]].add(row["seq"])
    kept, expected = defaultdict[int, int](int), defaultdict[int, int](int)
    for by_rank in seen.values():
        span = max(map(max, by_rank.values())) - min(map(min, by_rank.values())) + 1
        for rank, numbers in by_rank.items():
            kept[rank], expected[rank] = kept[rank] + len(numbers), expected[rank] + span
    if kept == expected:
        return []
    worst = min(kept, key=lambda rank: kept[rank] / expected[rank])
    return [
        f"Job {job}: the logs hold {sum(kept.values()) / sum(expected.values()):.1%} of the collectives, and "
        f"{kept[worst] / expected[worst]:.1%} on rank {worst}. The rest were lost or under the size limit, "
        "so its quantiles come from partial data."
    ]
