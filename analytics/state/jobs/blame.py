"""Follows the waits of a hung job across its process groups, to the ranks that wait for nobody.

Timings, dumps, watchdog lines, NCCL's calls and RAS all come down to the same thing: collectives that are stuck.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Literal, NamedTuple

from fabricscope.model.tables import ALL_TO_ALL, SYNCHRONISING_OPS

Reason = Literal[
    "mismatch",  # their call or its size is not the others'
    "absent",  # they never entered a collective, and wait in no other
    "unfinished",  # they are still in one that others have completed
    "ahead",  # they alone have left one
    "alone",  # they called one that nobody else did
    "cycle",  # groups wait for each other
    "all_entered",  # nobody is missing from it
    "silent",  # they alone reported no timeout
    "unresponsive",
    "unreachable",  # others' packets to them went unanswered
    "crashed",
    "unknown",
]
POINT_TO_POINT = ("send", "recv", "send_recv", "coalesced")
_SAME_SIZE = {*SYNCHRONISING_OPS, "broadcast", "reduce"} - {ALL_TO_ALL}


class Call(NamedTuple):
    op: str | None
    size: int | None = None
    unit: str = "element"


class Stuck(NamedTuple):
    """One collective that some ranks are inside."""

    group: str | None
    seq: int | None
    calls: Mapping[int, Call]
    """Of each rank inside."""
    absent: Set[int] = frozenset()
    """The members that have not entered it."""
    left: Set[int] = frozenset()

    @property
    def op(self) -> str | None:
        ops = Counter(call.op for call in self.calls.values() if call.op)
        return max(ops, key=ops.__getitem__, default=None)


class Blame(NamedTuple):
    reason: Reason
    ranks: Set[int] = frozenset()
    at: Stuck | None = None
    """Where it shows."""
    detail: str = ""
    """What a log said of it."""
    device: str | None = None
    """The host or address, where that is known better than the ranks."""


def blame(stuck: list[Stuck], waiting: Set[int] = frozenset()) -> Blame:
    """`stuck` has the oldest first. `waiting` are further ranks that wait, in a collective that is not known."""
    waiting = set(waiting).union(*(one.calls for one in stuck))
    collectives = _merged([one for one in stuck if one.op not in POINT_TO_POINT])
    if found := next(filter(None, map(mismatch, collectives)), None):
        return found
    absent = {rank for one in stuck for rank in one.absent} - waiting
    # A rank that dies in a collective leaves it finished for some and not for others.
    behind = [one for one in collectives if _some_finished(one) and not (one.absent & absent)]
    unfinished = {rank for one in behind for rank in one.calls}
    if absent:
        at = next(one for one in (*collectives, *stuck) if one.absent & absent)
        return Blame("absent", absent | unfinished, at)
    if unfinished:
        return Blame("unfinished", unfinished, behind[0])
    if passed := next((one for one in collectives if one.left and one.op in SYNCHRONISING_OPS), None):
        return Blame("ahead", passed.left, passed)
    if whole := next((one for one in collectives if not one.absent), None):
        return Blame("all_entered", at=whole)
    if len(collectives) > 1 and waiting <= {rank for one in collectives for rank in one.calls}:
        return _cycle(collectives)
    return Blame("unknown", at=next(iter(collectives or stuck), None))


def mismatch(stuck: Stuck) -> Blame | None:
    """The ranks outside the majority. Without one, no rank can be named."""
    ops = {rank: call.op for rank, call in stuck.calls.items() if call.op}
    sizes = {rank: call.size for rank, call in stuck.calls.items() if call.size is not None and call.op in _SAME_SIZE}
    for values in (ops, sizes):
        if len(counts := Counter(values.values()).most_common(2)) == 2:
            odd = {rank for rank, value in values.items() if value != counts[0][0]}
            return Blame("mismatch", odd if counts[0][1] > counts[1][1] else frozenset(), stuck)
    return None


def _some_finished(stuck: Stuck) -> bool:
    """Nobody leaves a synchronising collective before all have done their part, so these fell behind at its end."""
    return stuck.op in (*SYNCHRONISING_OPS, None) and len(stuck.calls) <= len(stuck.left)


def _merged(collectives: Iterable[Stuck]) -> list[Stuck]:
    """Ranks of one group that each wait in a collective that the others never entered have made different calls."""
    groups: dict[str | None, list[Stuck]] = {}
    places: list[tuple[str | None, int]] = []
    for one in collectives:
        known = groups.setdefault(one.group, [])
        if known and one.calls.keys() <= known[0].absent and known[0].calls.keys() <= one.absent:
            known[0] = known[0]._replace(calls={**known[0].calls, **one.calls}, absent=known[0].absent & one.absent)
        else:
            places.append((one.group, len(known)))
            known.append(one)
    return [groups[group][at] for group, at in places]


def _cycle(collectives: list[Stuck]) -> Blame:
    """If a few ranks are all that the largest wait lacks, they took the groups in another order."""
    largest = max(collectives, key=lambda one: len(one.calls))
    return Blame("cycle", largest.absent if len(largest.absent) < len(largest.calls) else frozenset(), largest)
