"""The last instances of each collective of one attempt of a job. Each is kept as a summary, and not as its rows."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fabricscope.analytics.state.jobs.arrivals import Arrivals, Part
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.tables import ALL_TO_ALL, SYNCHRONISING_OPS
from fabricscope.model.topology import Ints
from fabricscope.model.units import HOUR, MINUTE

KEPT_INSTANCES = 48
KEPT_NS = HOUR
# Of one op with sizes that never repeat.
_KEPT_SEQUENCES = 4096


@dataclass(slots=True, eq=False)
class Instance:
    seq: int
    left: bytes = b""
    """The ranks that have left it, as packed integers. Instances with the same ranks share the one object."""
    ranks: int = 0
    """How many those are."""
    inside: dict[int, int] | None = None
    """When each of the others entered."""
    n_ranks: int = 0
    transfer_ns: int = AFTER_ALL
    longest_ns: int = 0
    last_rank: int = 0
    event_ns: int = 0
    snapshot: int = 0
    """The latest at which it had a row."""

    def is_complete(self, most_ranks: int) -> bool:
        """Given the most ranks that any instance of its group has had."""
        return self.ranks == most_ranks and (self.ranks >= self.n_ranks if self.n_ranks else not self.inside)


@dataclass(slots=True, eq=False)
class Group:
    """The instances of one communicator, op and size, in order of `seq`."""

    stream: "Stream"
    size: int | None
    instances: dict[int, Instance] = field(default_factory=dict)
    complete: list[Instance] = field(default_factory=list)
    """Those that every rank has left."""
    transfer_ns: "array[int]" = field(default_factory=lambda: array("q"))
    """Of each that is complete."""

    def review(self, changed: Iterable[Instance]) -> None:
        """Brings `complete` up to date. Usually the instances that changed only extend it."""
        for one in changed:
            last = self.complete[-1] if self.complete else None
            if last is None or one.seq <= last.seq or one.ranks > last.ranks:
                most = max([one.ranks for one in self.instances.values()], default=0)
                self.complete = [one for one in self.instances.values() if one.is_complete(most)]
                self.transfer_ns = array("q", [one.transfer_ns for one in self.complete])
                return
            if one.is_complete(last.ranks):
                self.complete.append(one)
                self.transfer_ns.append(one.transfer_ns)

    def forget(self, instance: Instance) -> None:
        del self.instances[instance.seq]
        if instance in self.complete:
            at = self.complete.index(instance)
            del self.complete[at], self.transfer_ns[at]


class Progress(NamedTuple):
    """Of a synchronising group that has completed an instance since the previous snapshot."""

    group: Group
    transfer_ns: Sequence[int]
    """Of its recent instances, oldest first."""
    new: int


@dataclass(slots=True, eq=False)
class Stream:
    """One op of one communicator."""

    communicator: str | None
    op: str
    groups: dict[int | None, Group] = field(default_factory=dict)
    unfinished: dict[int, list[Instance]] = field(default_factory=dict)
    """By `seq`, the instances that some rank is inside."""
    top_seq: int = -AFTER_ALL
    last_ranks: bytes = b""

    def __iter__(self) -> Iterator[Instance]:
        return (instance for group in self.groups.values() for instance in group.instances.values())


class Instances:
    def __init__(self) -> None:
        self.streams: dict[str | None, dict[str, Stream]] = {}
        """By communicator and op."""
        self.members: dict[str | None, set[int]] = {}
        """Of each communicator that has run a synchronising collective."""
        self.members_version = 0
        self.waiting: dict[Stream, None] = {}
        """The streams that have an unfinished instance."""
        self.snapshot = 0
        self._swept_ns, self._new_groups = 0, 0

    def add(self, parts: Iterable[Part], rows: Arrivals, now_ns: int) -> list[Progress]:
        """`parts` come in order of `seq`."""
        self.snapshot += 1
        changed: dict[Group, list[Instance]] = {}
        for part in parts:
            group, ranks = self._group(part), rows.rank[part.start : part.stop].tobytes()
            stream = group.stream
            if ranks != stream.last_ranks:
                stream.last_ranks = ranks
                self._note_members(stream)
            if part.left:
                self._leave(group, part)
            else:
                self._enter(group, part, rows)
            stream.top_seq, instance = max(stream.top_seq, part.seq), group.instances.get(part.seq)
            if instance and instance.snapshot == self.snapshot and instance not in changed.setdefault(group, [])[-1:]:
                changed[group].append(instance)
        found = []
        for group, instances in changed.items():
            self._trim(group, now_ns, spare_new=True)
            if group.stream.op in SYNCHRONISING_OPS:
                group.review(instances)
                most = group.complete[-1].ranks if group.complete else -1
                if new := len([one for one in instances if one.is_complete(most)]):
                    found.append(Progress(group, group.transfer_ns[:], new))
            if len(group.instances) > KEPT_INSTANCES:
                self._trim(group, now_ns, spare_new=False)
        if now_ns - self._swept_ns >= MINUTE or self._new_groups >= _KEPT_SEQUENCES + len(self.streams):
            self._sweep(now_ns)
        return found

    def _group(self, part: Part) -> Group:
        try:
            groups = self.streams[part.communicator][part.op].groups
            # Its other ranks may have reported before, with other sizes.
            begun = (one for one in groups.values() if part.seq in one.instances) if part.op == ALL_TO_ALL else iter(())
            return next(begun, None) or groups[part.size]
        except KeyError:
            stream = self.streams.setdefault(part.communicator, {}).setdefault(part.op, Stream(*part[:2]))
            self._new_groups += 1
            return stream.groups.setdefault(part.size, Group(stream, part.size))

    def _note_members(self, stream: Stream) -> None:
        if stream.op in SYNCHRONISING_OPS:
            members = self.members.setdefault(stream.communicator, set())
            before = len(members)
            members.update(_unpacked(stream.last_ranks).tolist())
            self.members_version += len(members) > before

    def _instance(self, group: Group, part: Part) -> Instance:
        instance = group.instances.get(part.seq)
        if instance is None:
            in_order = part.seq > next(reversed(group.instances), -AFTER_ALL)
            instance = group.instances[part.seq] = Instance(part.seq)
            if not in_order:
                group.instances = dict(sorted(group.instances.items()))
        instance.n_ranks, instance.snapshot = max(instance.n_ranks, part.n_ranks), self.snapshot
        instance.event_ns = max(instance.event_ns, part.event_ns)
        return instance

    def _leave(self, group: Group, part: Part) -> None:
        stream, instance = group.stream, self._instance(group, part)
        ranks = stream.last_ranks
        instance.left = np.union1d(_unpacked(instance.left), _unpacked(ranks)).tobytes() if instance.left else ranks
        instance.ranks, instance.longest_ns = len(instance.left) // 8, max(instance.longest_ns, part.longest_ns)
        if part.shortest_ns < instance.transfer_ns:
            instance.transfer_ns, instance.last_rank = part.shortest_ns, part.last_rank
        # The row with which a rank entered may have given another size, or none.
        for waiting in list(stream.unfinished.get(part.seq, ())):
            assert waiting.inside is not None
            for rank in _unpacked(ranks).tolist():
                waiting.inside.pop(rank, None)
            if not waiting.inside:
                self._stop_waiting(stream, waiting)

    def _enter(self, group: Group, part: Part, rows: Arrivals) -> None:
        """A rank's "entered" row gives way to its "left" row, in whichever order they came."""
        stream, own = group.stream, slice(part.start, part.stop)
        same = group.instances.get(part.seq)
        if same and same.left == stream.last_ranks:
            return
        inside = dict(zip(rows.rank[own].tolist(), rows.event_ns[own].tolist(), strict=True))
        for other in stream.groups.values() if part.seq <= stream.top_seq else ():
            for rank in _unpacked(other.instances[part.seq].left).tolist() if part.seq in other.instances else ():
                inside.pop(rank, None)
        if inside:
            instance = self._instance(group, part)
            if instance.inside is None:
                stream.unfinished.setdefault(part.seq, []).append(instance)
            instance.inside, self.waiting[stream] = (instance.inside or {}) | inside, None

    def _stop_waiting(self, stream: Stream, instance: Instance) -> None:
        instance.inside = None
        stream.unfinished[instance.seq].remove(instance)
        if not stream.unfinished[instance.seq]:
            del stream.unfinished[instance.seq]
        if not stream.unfinished:
            del self.waiting[stream]

    def _trim(self, group: Group, now_ns: int, spare_new: bool) -> None:
        excess, old = len(group.instances) - KEPT_INSTANCES, []
        for nth, one in enumerate(group.instances.values()):
            if nth >= excess and one.seq > group.stream.top_seq - _KEPT_SEQUENCES and one.event_ns > now_ns - KEPT_NS:
                break
            if not (spare_new and one.snapshot == self.snapshot):
                old.append(one)
        for one in old:
            group.forget(one)
            if one.inside is not None:
                self._stop_waiting(group.stream, one)

    def _sweep(self, now_ns: int) -> None:
        """Lets go of the groups and communicators that no longer run."""
        self._swept_ns, self._new_groups = now_ns, 0
        for communicator, streams in list(self.streams.items()):
            for stream in streams.values():
                for group in stream.groups.values():
                    self._trim(group, now_ns, spare_new=True)
                stream.groups = {size: group for size, group in stream.groups.items() if group.instances}
            if not any(stream.groups for stream in streams.values()):
                del self.streams[communicator]
                self.members_version += self.members.pop(communicator, None) is not None


def ranks_in(instances: Iterable[Instance]) -> set[int]:
    """The ranks that have entered any of these."""
    ranks, packs = set[int](), set[bytes]()
    for instance in instances:
        packs.add(instance.left)
        ranks.update(instance.inside or ())
    return ranks.union(_unpacked(b"".join(packs)).tolist())


def _unpacked(ranks: bytes) -> Ints:
    return np.frombuffer(ranks, np.int64)
