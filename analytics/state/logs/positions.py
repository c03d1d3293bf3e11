"""The collectives that are stuck, by PyTorch's watchdog, by the calls that NCCL logged, or by RAS."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fabricscope.analytics.state.jobs.blame import POINT_TO_POINT, Call, Stuck
from fabricscope.analytics.state.logs.event import Event
from fabricscope.analytics.state.logs.job_logs import JobLog, RasReport
from fabricscope.analytics.state.logs.members import Members

DEFAULT_GROUP = "0"
# The last completed collective may be garbage, or cut short with its line.
_MOST_PENDING = 2000


@dataclass
class _Timeout:
    """The watchdog tells of one in two lines: the call in the first, and the group in the second."""

    group: str | None = None
    group_rank: int | None = None
    call: Call = Call(None)  # noqa: RUF009


def by_watchdog(log: JobLog, members: Members) -> list[Stuck]:
    timeouts, statuses = defaultdict[tuple[int, int], _Timeout](_Timeout), list[tuple[int, Event]]()
    for event in log.failures.values():
        if (rank := members.rank_of(event)) is None or event.seq is None:
            continue
        if event.kind == "progress":
            statuses.append((rank, event))
        elif event.kind == "timeout":
            one = timeouts[rank, event.seq]
            one.group, one.group_rank = event.communicator or one.group, event.group_rank
            one.call = Call(event.op, event.elements) if event.op else one.call
    # A group that is not named is the default one, unless a rank has another number in it.
    in_subgroups = any(one.group_rank not in (None, rank) for (rank, _), one in timeouts.items())
    inside, idle = defaultdict[str, dict[int, tuple[int, Call]]](dict), defaultdict[str, dict[int, int]](dict)
    numbered = defaultdict[str, dict[int, int]](dict)
    for (rank, seq), one in sorted(timeouts.items(), key=lambda item: item[0]):
        if group := one.group or (None if in_subgroups else DEFAULT_GROUP):
            inside[group].setdefault(rank, (seq, one.call))
            numbered[group] |= {} if one.group_rank is None else {one.group_rank: rank}
    for rank, event in statuses:
        group, enqueued, completed = event.communicator or DEFAULT_GROUP, event.seq or 0, event.completed or 0
        if completed and 0 < enqueued - completed < _MOST_PENDING:
            inside[group].setdefault(rank, (completed + 1, Call(None)))
        elif rank not in inside[group]:
            idle[group][rank] = enqueued
    return [one for group, ranks in inside.items() for one in _stuck(group, ranks, idle[group], numbered[group])]


def _stuck(
    group: str, inside: dict[int, tuple[int, Call]], idle: dict[int, int], numbered: dict[int, int]
) -> Iterator[Stuck]:
    """`idle` has the last that each other rank enqueued."""
    paired = {rank: call for rank, (_, call) in inside.items() if call.op in POINT_TO_POINT}
    # Sends and receives are numbered by themselves.
    reached = idle | {rank: seq for rank, (seq, _) in inside.items() if rank not in paired}
    unseen = set() if group == DEFAULT_GROUP else _gaps(numbered) - reached.keys() - paired.keys()
    for seq in sorted({seq for rank, (seq, _) in inside.items() if rank not in paired}):
        calls = {rank: call for rank, (own, call) in inside.items() if own == seq and rank not in paired}
        absent = {rank for rank, own in reached.items() if own < seq}
        yield Stuck(group, seq, calls, absent | unseen, reached.keys() - absent - calls.keys())
    if paired:
        yield Stuck(group, None, paired)


def _gaps(numbered: dict[int, int]) -> set[int]:
    """A group's ranks are nearly always evenly spaced, which names the members between those that reported."""
    if len(numbered) < 2:
        return set()
    low, high = min(numbered), max(numbered)
    stride = (numbered[high] - numbered[low]) // (high - low)
    first = numbered[low] - low * stride
    if (
        stride < 1
        or first < 0
        or high > 2 * len(numbered)
        or any(first + at * stride != r for at, r in numbered.items())
    ):
        return set()
    return {first + at * stride for at in range(high)} - set(numbered.values())


def compared_calls(log: JobLog, members: Members) -> Iterator[Stuck]:
    """Each call that several ranks have made, in order, with the ranks that have not come to it."""
    groups = defaultdict[str | None, dict[int, list[Event]]](dict)
    for (communicator, *_), calls in log.calls.items():
        if (rank := members.rank_of(calls[-1])) is not None:
            groups[communicator][rank] = [one for one in calls if one.seq is not None or one.source != "nccl"]
    for communicator, ranks in groups.items():
        every = [one for calls in ranks.values() for one in calls]
        # Only the ranks of a send count it, and groups whose names are not known may have been taken for one.
        if (
            every
            and not any(one.op in POINT_TO_POINT for one in every)
            and len(ranks) <= (every[0].n_ranks or len(ranks))
        ):
            yield from _by_number(communicator, {rank: calls for rank, calls in ranks.items() if calls})


def _by_number(communicator: str | None, ranks: dict[int, list[Event]]) -> Iterator[Stuck]:
    """Calls that are launched together share a number, and cannot be compared one by one."""
    numbers = defaultdict[int, dict[int, set[Call]]](lambda: defaultdict(set))
    for rank, calls in ranks.items():
        for one in calls:
            numbers[one.seq or 0][rank].add(Call(one.op, one.elements))
    last = {rank: max(one.seq or 0 for one in calls) for rank, calls in ranks.items()}
    for seq, made in sorted(numbers.items()):
        together = any(len(calls) > 1 for calls in made.values())
        single = {rank: Call(None) if together else next(iter(calls)) for rank, calls in made.items()}
        yield Stuck(communicator, seq, single, {rank for rank, own in last.items() if own < seq})


def by_ras(report: RasReport, members: Members) -> list[Stuck]:
    """RAS counts launches, so the ranks that are ahead wait for those that are behind."""
    counts = defaultdict[tuple[str | None, str | None], dict[int, int]](dict)
    for (communicator, op, _), event in report.counts.items():
        if (rank := members.rank_of(event)) is not None and event.seq is not None:
            counts[communicator, op][rank] = event.seq
    found = []
    for (communicator, op), ranks in counts.items():
        lowest = min(ranks.values())
        if ahead := {rank: Call(op) for rank, seq in ranks.items() if seq > lowest}:
            found.append(Stuck(communicator, lowest + 1, ahead, ranks.keys() - ahead.keys()))
    return found


def furthest_behind(report: RasReport) -> list[Event]:
    """The counts that are lower than another of the same communicator and op."""
    highest = defaultdict[tuple[str | None, str | None], int](int)
    for (communicator, op, _), event in report.counts.items():
        highest[communicator, op] = max(highest[communicator, op], event.seq or 0)
    return [one for one in report.counts.values() if (one.seq or 0) < highest[one.communicator, one.op]]


def common_end(errors: Iterable[tuple[str | None, str]]) -> str | None:
    """Of pairs of a host and the peer that did not answer it: the end that most have in common."""
    pairs = set(errors)
    links = {frozenset(filter(None, pair)) for pair in pairs}
    ends = Counter(end for link in links for end in link).most_common(2)
    if len(links) == 1:
        return next(iter(pairs))[1] if len({peer for _, peer in pairs}) == 1 else None
    return ends[0][0] if ends and ends[0][1] > ends[1][1] and 3 * ends[0][1] >= 2 * len(links) else None
