"""Which process, host and GPU each rank of a job is. NCCL's lines name a process, and PyTorch's a rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fabricscope.analytics.state.logs.event import Event
from fabricscope.model.topology import natural_key
from fabricscope.model.units import MINUTE

Process = tuple[str | None, int | None]
MOST_RANKS = 1_000_000


@dataclass
class Members:
    size: int | None = None
    """Of the job, if a log says it."""
    names: dict[str, str] = field(default_factory=dict)
    """The hosts of addresses."""
    ranks: dict[Process, int] = field(default_factory=dict)
    hosts: dict[int, str] = field(default_factory=dict)
    gpus: dict[int, int] = field(default_factory=dict)
    guessed: bool = False
    """The processes were numbered by host and GPU."""

    def rank_of(self, event: Event) -> int | None:
        """A rank within a group is the job's only if the group is the whole job, or nothing else is known."""
        if event.rank is not None:
            return event.rank
        if (rank := self.ranks.get(self.process_of(event))) is not None:
            return rank
        return event.group_rank if event.n_ranks is None or event.n_ranks == self.size else None

    def process_of(self, event: Event) -> Process:
        return self.names.get(event.device or "", event.device), event.pid

    def on(self, host: str) -> set[int]:
        return {rank for rank, name in self.hosts.items() if name == host}


def members_of(joined: Iterable[Event], others: list[Event], size: int | None, names: dict[str, str]) -> Members:
    """`joined` has each process in its largest communicator, oldest first."""
    members, joined = Members(size, names), list(joined)
    placed = _in_world(joined, members.size)
    if not joined and members.size:
        placed = _counted_off(others, members.size)
        members.guessed = bool(placed)
    for event in others:
        if (rank := members.rank_of(event)) is not None and event.device and event.source != "nccl":
            placed.insert(0, (rank, event))
    for rank, event in placed:
        if event.pid is not None:
            members.ranks[members.process_of(event)] = rank
        # RAS knows a host only by its address.
        if event.device and (event.source != "ras" or rank not in members.hosts):
            members.hosts[rank] = names.get(event.device, event.device)
        if event.gpu is not None:
            members.gpus[rank] = event.gpu
    return members


def _in_world(joined: list[Event], size: int | None) -> list[tuple[int, Event]]:
    """A rank that another process takes later was restarted. Two at once show that no group is the whole job."""
    latest: dict[tuple[int, bool], Event] = {}
    for event in joined:
        rank = event.rank if event.rank is not None else event.group_rank if event.n_ranks == size else None
        if rank is not None:
            before = latest.get(place := (rank, event.source == "ras"))
            if before and event.rank is None and abs(event.ts_ns - before.ts_ns) < MINUTE and not place[1]:
                return []
            latest[place] = event
    return [(rank, event) for (rank, _), event in latest.items()]


def _counted_off(events: list[Event], size: int) -> list[tuple[int, Event]]:
    """Launchers number ranks by host and then by GPU."""
    processes = {one.process: one for one in events if one.kind == "call" and one.pid is not None}
    ordered = sorted(processes.values(), key=lambda one: (natural_key(one.device or ""), one.gpu or 0, one.pid))
    return list(enumerate(ordered)) if len(ordered) == size else []
