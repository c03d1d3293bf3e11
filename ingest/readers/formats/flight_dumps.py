"""The Flight Recorder dumps of a job, read together: who waits for whom, and until when."""

from collections import defaultdict
from dataclasses import dataclass, replace

from fabricscope.ingest.readers.logs.events import Logs
from fabricscope.ingest.readers.logs.origin import given_job
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.tables import ALL_TO_ALL, COLLECTIVES, DUMP, PLACEMENT, SYNCHRONISING_OPS
from fabricscope.model.text import listed
from fabricscope.model.units import MINUTE, SECOND, format_duration

# A dump that is known to have been taken this soon after an enqueue shows work in flight, and no hang.
_IN_FLIGHT_NS = 5 * SECOND
# PyTorch writes its dump within this long of a timeout. A file that was modified later is a copy.
_WRITTEN_WITHIN_NS = 2 * MINUTE
# Diagnosis forgets a collective an hour after it was entered.
_LONGEST_WAIT_NS = 59 * MINUTE

_Instance = tuple[str, int, str]


@dataclass
class Entry:
    rank: int
    group: str
    default_group: bool
    op: str
    seq: int
    batch: tuple[str, ...]
    """Its sequence numbers, which the operations of one batch share."""
    p2p: bool
    peer: int | None
    """Of a send or receive, as a rank within the group."""
    size: int | None
    enqueued_ns: int
    duration_ns: int | None
    timeout_ns: int
    noticed_ns: int | None
    """When a CPU thread noticed its state, which happens only as it is retired or dumped."""
    retired: bool | None
    pending: bool
    on_cpu: bool
    may_have_failed: bool
    """It has ended, and the dump does not say how."""

    @property
    def instance(self) -> _Instance:
        return self.group, self.seq, self.op

    def ending_as(self, other: "Entry") -> "Entry":
        return replace(
            self,
            duration_ns=other.duration_ns,
            noticed_ns=other.noticed_ns,
            retired=other.retired,
            pending=other.pending,
        )


@dataclass
class Dump:
    reading: InputReading
    rank: int
    groups: dict[str, list[int]]
    entries: list[Entry]
    idle: bool
    """Each of its groups has completed all that it enqueued."""
    given_ns: int | None
    """When the user says that it was taken."""


class Dumps:
    def __init__(self) -> None:
        self.jobs: dict[str, list[Dump]] = defaultdict(list)

    def finish(self) -> None:
        for name, dumps in self.jobs.items():
            # Dumps are named after their folder, and a log may know its job's id.
            reading = dumps[0].reading
            logged = reading.session.collector(Logs).only_job() if len(self.jobs) == 1 else None
            _Job(given_job(reading) or logged or name, dumps).store()
        self.jobs.clear()


class _Job:
    def __init__(self, name: str, dumps: list[Dump]) -> None:
        self._name, self._dumps, self._notes = name, dumps, dumps[0].reading.session.notes
        self._entries = sorted((one for dump in dumps for one in dump.entries), key=lambda one: one.enqueued_ns)
        self._readings = {dump.rank: dump.reading for dump in dumps}
        members: dict[str, dict[int, None]] = defaultdict(dict)
        for dump in dumps:
            for group, ranks in dump.groups.items():
                members[group] |= dict.fromkeys(ranks)
        self._everyone = set(self._readings).union(*members.values())
        # Gloo lists its groups without their names.
        seen: dict[str, set[int]] = defaultdict(set)
        for entry in self._entries:
            if not members.get(entry.group):
                seen[entry.group].add(entry.rank)
        seen |= {entry.group: self._everyone for entry in self._entries if entry.default_group and entry.group in seen}
        self._groups = {group: list(ranks) for group, ranks in members.items()}
        self._groups |= {group: sorted(ranks) for group, ranks in seen.items()}

    def store(self) -> None:
        if all(dump.idle for dump in self._dumps):
            for entry in self._entries:
                entry.pending &= not entry.p2p or bool(entry.retired or entry.noticed_ns)
        self._find_failures()
        pending = [entry for entry in self._entries if entry.pending]
        in_flight = self._in_flight(pending)
        stuck = [] if in_flight else pending
        heard = self._store_entries({entry.instance for entry in stuck if not entry.p2p}, in_flight)
        if missing := self._everyone - self._readings.keys():
            self._notes.append(
                f"Job {self._name}: no dump from {_ranks(missing)}. A rank that fails often writes none."
            )
        if stuck:
            awaited = self._awaited(stuck)
            self._store_dumps(stuck, self._readings.keys() - heard - awaited if awaited else set())
        for rank in sorted(self._everyone):
            self._readings.get(rank, self._dumps[0].reading).row(PLACEMENT, job=self._name, rank=rank)
        for dump in self._dumps:
            dump.reading.flush()

    def _find_failures(self) -> None:
        """Gloo also retires what has timed out. What a member never entered, or called otherwise, has not completed."""
        last: dict[str, dict[int, Entry]] = defaultdict(dict)
        for entry in self._entries:
            if not entry.p2p:
                last[entry.group][entry.rank] = entry
        for by_rank in last.values():
            seqs = sorted({entry.seq for entry in by_rank.values()})
            # Ranks that fail all stop at one place. Dumps of a running job, taken one after another, do not.
            behind = [entry for entry in by_rank.values() if entry.seq < seqs[-1]]
            if len(behind) == 1 and behind[0].on_cpu and len(seqs) == 2:
                # All the others have gone past it, so it has ended and is only not retired yet.
                behind[0].pending = False
            calls = {(entry.op, entry.op == ALL_TO_ALL or entry.size) for entry in by_rank.values()}
            differ = len(seqs) == 1 < len(calls)
            if differ or (len(seqs) == 2 and not any(entry.pending for entry in behind)):
                for entry in by_rank.values():
                    together = entry.op in SYNCHRONISING_OPS or len({op for op, _ in calls}) > 1 == len(seqs)
                    entry.pending |= entry.may_have_failed and entry.seq == seqs[-1] and together

    def _in_flight(self, pending: list[Entry]) -> bool:
        taken = [entry.noticed_ns for entry in self._entries if entry.retired is False and entry.noticed_ns]
        taken += [dump.given_ns for dump in self._dumps if dump.given_ns] if taken else []
        if not pending or any(entry.retired for entry in pending):
            return False
        if not taken:
            return self._is_ending(pending)
        return max(taken) - pending[0].enqueued_ns < min(_IN_FLIGHT_NS, pending[0].timeout_ns or _IN_FLIGHT_NS)

    def _is_ending(self, pending: list[Entry]) -> bool:
        """Gloo retires a collective only after its caller has gone on, perhaps to write the dump."""
        if not all(one.on_cpu and not one.p2p for one in pending) or any(dump.given_ns for dump in self._dumps):
            return False
        calls: dict[_Instance, dict[int, object]] = {one.instance: {} for one in pending}
        for one in (one for one in self._entries if one.instance in calls):
            calls[one.instance][one.rank] = one.op == ALL_TO_ALL or one.size
        return all(
            len(made) == len(self._groups[group]) and len(set(made.values())) == 1
            for (group, *_), made in calls.items()
        )

    def _store_entries(self, stuck: set[_Instance], in_flight: bool) -> set[int]:
        """Returns the ranks that have a row."""
        heard = set()
        for dump in self._dumps:
            for entry in dump.entries:
                duration_ns = entry.duration_ns
                if entry.pending and in_flight:
                    dump.reading.skip("collectives that were in flight when a running job was dumped")
                    continue
                if duration_ns is None and not entry.pending:
                    # Without a duration it would look stuck. Where others are, this rank must be seen to have left.
                    if entry.p2p or entry.instance not in stuck:
                        dump.reading.skip("completed collectives without a duration; set TORCH_NCCL_ENABLE_TIMING=1")
                        continue
                    duration_ns = max(0, (entry.noticed_ns or 0) - entry.enqueued_ns)
                heard.add(entry.rank)
                dump.reading.row(
                    COLLECTIVES,
                    job=self._name,
                    communicator=entry.group,
                    op=entry.op,
                    seq=entry.seq,
                    rank=entry.rank,
                    start_ns=entry.enqueued_ns,
                    duration_ns=duration_ns,
                    bytes=entry.size,
                    n_ranks=2 if entry.p2p else len(self._groups[entry.group]),
                )
        return heard

    def _awaited(self, stuck: list[Entry]) -> set[int]:
        """The ranks that others wait for, and that wait nowhere themselves. Notes where each is first missed."""
        waiting, entered = {entry.rank for entry in stuck}, defaultdict(set)
        for entry in self._entries:
            entered[entry.instance].add(entry.rank)
        named: list[set[int]] = []
        for entry in {(one.instance, one.p2p and one.rank, one.peer): one for one in stuck}.values():
            members = self._groups[entry.group]
            if not entry.p2p:
                absent = set(members) - entered[entry.instance] - waiting
            else:
                absent = set(members if entry.peer is None else members[entry.peer : entry.peer + 1]) - waiting
            if absent and not any(absent <= ranks for ranks in named):
                named.append(absent)
                place = f"process group {entry.group} waits in {entry.op} #{entry.seq:,}"
                self._notes.append(f"Job {self._name}: {place} for {_ranks(absent)}.")
        return set().union(*named)

    def _store_dumps(self, stuck: list[Entry], bystanders: set[int]) -> None:
        """A `dump` row takes event time to the end of the wait, and shows that an idle bystander is not missing."""
        taken_ns, last_ns = self._taken_ns(stuck), self._entries[-1].enqueued_ns
        if taken_ns is None:
            self._notes.append(
                f"Job {self._name}: the dumps do not say when they were taken, so the hang's length and cost are "
                "unknown. Give that with --time."
            )
        elif (waited_ns := taken_ns - stuck[0].enqueued_ns) > _LONGEST_WAIT_NS:
            taken_ns = stuck[0].enqueued_ns + _LONGEST_WAIT_NS
            self._notes.append(
                f"Job {self._name}: it had hung for {format_duration(waited_ns)} when it was dumped; only the first "
                f"{format_duration(_LONGEST_WAIT_NS)} are counted."
            )
        for rank in sorted(bystanders.union([stuck[0].rank] if taken_ns else [])):
            self._readings[rank].row(
                COLLECTIVES, job=self._name, op=DUMP, seq=0, rank=rank, start_ns=taken_ns or last_ns, duration_ns=0
            )

    def _taken_ns(self, stuck: list[Entry]) -> int | None:
        """The last time at which the ranks are known to have been waiting."""
        first = stuck[0]
        known = [dump.given_ns for dump in self._dumps if dump.given_ns]
        known += [one.noticed_ns for one in self._entries if one.noticed_ns and (one.pending or one.retired is False)]
        # NCCL retires only what has completed or timed out, and gloo times out when a peer lives on but stays away.
        known += [first.enqueued_ns + first.timeout_ns] if first.retired and first.timeout_ns and not known else []
        if not known and first.timeout_ns:
            written = [dump.reading.path.stat().st_mtime_ns for dump in self._dumps if dump.reading.path]
            known = [ns for ns in written if ns <= first.enqueued_ns + first.timeout_ns + _WRITTEN_WITHIN_NS]
        return max((ns for ns in known if ns > self._entries[-1].enqueued_ns), default=None)


def _ranks(ranks: set[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(sorted(ranks), 16)}"
