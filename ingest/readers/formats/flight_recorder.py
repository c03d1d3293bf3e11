"""PyTorch Flight Recorder dumps, as JSON or pickle: which of one rank's collectives have ended."""

import re
from decimal import Decimal
from itertools import groupby
from typing import Any

from fabricscope.ingest.readers.formats import plain_pickle, tensors
from fabricscope.ingest.readers.formats.flight_dumps import Dump, Dumps, Entry
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.validation.rows import op_name
from fabricscope.model.errors import InputError
from fabricscope.model.units import MS

_RANK = re.compile(r"(?i).*rank[-_ ]?(\d{1,7})(?!\d).*|.*?(?<!\d)(\d{1,7})(?:\.[a-z]+)*")
_PEER = re.compile(r"\d(?:->|<-)(\d{1,9})$")


def recognises(record: dict[str, Any]) -> bool:
    return "version" in record and any(key in record for key in ("pg_config", "pg_status", "entries"))


def is_pickle(source: Source) -> bool:
    return re.match(rb"\x80[\x02-\x05]", source.head_bytes) is not None


def read_pickle(source: Source, reading: InputReading) -> None:
    dump = plain_pickle.loads(source.data())
    if not (isinstance(dump, dict) and recognises(dump)):
        raise InputError("the pickle is not a Flight Recorder dump")
    read(dump, reading)


def read(dump: dict[str, Any], reading: InputReading) -> None:
    named = _RANK.fullmatch(reading.path.name if reading.path else "")
    if named is None:
        raise InputError("a Flight Recorder dump does not hold its rank; end its name with it, as in nccl_trace_rank_3")
    rank, groups, entries = int(named[1] or named[2]), {}, []
    for name, group in (dump.get("pg_config") or {}).items():
        ranks = group.get("ranks") or []
        groups[_text(name)] = list(map(int, re.findall(r"\d{1,9}", ranks) if isinstance(ranks, str) else ranks))
    for entry in dump.get("entries") or ():
        with reading.rejecting({key: entry.get(key) for key in ("record_id", "profiling_name")}):
            entries.append(_entry(entry, rank))
    statuses = (dump.get("pg_status") or {}).values()
    level = [one.get("last_enqueued_collective", "") == one.get("last_completed_collective") for one in statuses]
    idle = bool(level) and all(level)
    given_ns = reading.time() if reading.given.get("time") else None
    found = Dump(reading, rank, groups, _unbatched(entries), idle, given_ns)
    reading.session.collector(Dumps).jobs[reading.job()].append(found)


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)


def _entry(entry: dict[str, Any], rank: int) -> Entry:
    p2p, duration, name = bool(entry.get("is_p2p")), entry.get("duration_ms"), entry["profiling_name"]
    sizes = [
        tensors.total_bytes(entry.get(f"{side}_sizes"), entry.get(f"{side}_dtypes")) for side in ("input", "output")
    ]
    # Older dumps have one sequence number. Groups are joined by name: pg_id differs between processes.
    seq = entry["seq_id" if "seq_id" in entry else "p2p_seq_id" if p2p else "collective_seq_id"]
    group, peer, retired = entry["process_group"], _PEER.search(name), entry.get("retired")
    # Gloo has no GPU events, so its entries stay `scheduled`, and only retiring shows that one has ended.
    on_cpu = name.startswith("gloo:")
    completed = entry.get("state") == "completed" or duration is not None
    noticed = [int(entry.get(f"time_discovered_{what}_ns") or 0) for what in ("started", "completed")]
    return Entry(
        rank=rank,
        group=_text(group[0]),
        default_group=group[-1] == "default_pg",
        op=op_name(name),
        seq=int(seq),
        batch=tuple(_text(entry.get(key, "")) for key in ("seq_id", "collective_seq_id", "p2p_seq_id")),
        p2p=p2p,
        peer=int(peer[1]) if peer else None,
        size=max((size for size in sizes if size is not None), default=None),
        enqueued_ns=int(entry["time_created_ns"]),
        duration_ns=None if duration is None else round(Decimal(duration) * MS),
        timeout_ns=int(entry.get("timeout_ms") or 0) * MS,
        noticed_ns=max(noticed) or None,
        retired=None if retired is None else bool(retired),
        pending=not completed and not (on_cpu and retired),
        on_cpu=on_cpu,
        may_have_failed=not completed and on_cpu and bool(retired),
    )


def _unbatched(entries: list[Entry]) -> list[Entry]:
    """The operations of a batch share their sequence numbers, and stay `scheduled` for ever.

    The `coalesced` entry that follows them has the state of them all. A dump of only the active entries lacks it once
    the batch has completed.
    """
    kept: list[Entry] = []
    only_active = all(one.pending for one in entries)
    by_group = sorted(entries, key=lambda one: one.group)
    for _, same in groupby(by_group, lambda one: (one.group, one.batch)):
        *members, last = run = list(same)
        if members and last.op == "coalesced":
            kept += [one.ending_as(last) if one.pending and one.p2p == members[-1].p2p else one for one in members]
            continue
        if members and only_active and all(one.p2p for one in run):
            for one in run:
                one.pending = False
        kept += run
    return kept
