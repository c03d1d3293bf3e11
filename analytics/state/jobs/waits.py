"""Who waits for whom in a job that makes no progress, by its timings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabricscope.analytics.state.jobs.arrivals import Arrivals, Part
from fabricscope.analytics.state.jobs.blame import Blame, Call, Stuck, blame
from fabricscope.analytics.state.jobs.instances import Instances, Stream, ranks_in


class Wait(NamedTuple):
    since_ns: int
    waiting: int
    blame: Blame
    until_ns: int | None = None
    """If it is over."""

    @property
    def absent(self) -> list[int]:
        """Members of a stuck collective that have not entered it and are not stuck elsewhere."""
        return sorted(self.blame.ranks) if self.blame.reason == "absent" else []


def present_wait(instances: Instances, everyone: set[int], heard: list[int]) -> Wait:
    unheard = everyone.difference(heard)
    found = [one for stream in instances.waiting for one in _stuck_in(stream, instances, everyone, unheard)]
    found.sort(key=lambda one: (one[0], one[1].seq, one[1].op, one[1].group or ""))
    stuck = [one for _, one in found]
    return Wait(found[0][0], len({rank for one in stuck for rank in one.calls}), blame(stuck))


def _stuck_in(
    stream: Stream, instances: Instances, everyone: set[int], unheard: set[int]
) -> Iterator[tuple[int, Stuck]]:
    """Each with the time at which it was first entered."""
    of_group = [one for other in instances.streams[stream.communicator].values() for one in other]
    members = ranks_in(of_group)
    # A dump may list only what is pending. It numbers all of a group's collectives in one sequence.
    only_pending = not any(one.left for one in of_group)
    for seq, unfinished in stream.unfinished.items():
        size = max(one.n_ranks for one in unfinished)
        unseen = set() if len(members) >= size else everyone if size == len(everyone) else unheard
        calls, entered_ns = dict[int, Call](), list[int]()
        for group in stream.groups.values():
            inside = (group.instances[seq].inside or {}) if seq in group.instances else {}
            calls |= dict.fromkeys(inside, Call(stream.op, group.size, "byte"))
            entered_ns += inside.values()
        reached = ranks_in(one for one in stream if one.seq >= seq)
        if only_pending:
            reached |= ranks_in(one for one in of_group if one.seq > seq) - ranks_in(
                one for one in of_group if one.seq <= seq
            )
        yield (
            min(entered_ns),
            Stuck(stream.communicator, seq, calls, (members | unseen) - reached, reached - set(calls)),
        )


def ended_wait(parts: list[Part], rows: Arrivals, silence_ns: int) -> Wait | None:
    """The wait behind a silence, from collectives that were reported only as they ended."""
    long = [part for part in parts if part.left and 2 * part.longest_ns > silence_ns]
    if not long:
        return None
    at = np.concatenate([np.arange(part.start, part.stop) for part in long])
    waited = 2 * rows.duration_ns[at] > max(part.longest_ns for part in long)
    waiting, first = set(rows.rank[at[waited]].tolist()), max(long, key=lambda part: part.longest_ns)
    absent = set(rows.rank[at[~waited]].tolist()) - waiting
    since_ns = int(rows.start_ns[first.start : first.stop].min())
    stuck = Stuck(first.communicator, first.seq, dict.fromkeys(waiting, Call(first.op)), absent)
    return Wait(since_ns, len(waiting), Blame("absent" if absent else "all_entered", absent, stuck), first.event_ns)
