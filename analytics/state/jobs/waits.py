"""Who waits for whom in a job that makes no progress."""

from typing import NamedTuple

import numpy as np

from fabricscope.analytics.state.jobs.arrivals import Arrivals, Part
from fabricscope.analytics.state.jobs.instances import Instances, ranks_in


class Wait(NamedTuple):
    since_ns: int
    what: str
    """The collective that was entered first."""
    waiting: int
    absent: list[int]
    """Members of a stuck collective that have not entered it and are not stuck elsewhere."""
    until_ns: int | None = None
    """If it is over."""


def present_wait(instances: Instances, everyone: set[int], heard: list[int]) -> Wait:
    unheard, absent, waiting, entries = everyone.difference(heard), set[int](), set[int](), []
    for stream in instances.waiting:
        members = ranks_in(one for other in instances.streams[stream.communicator].values() for one in other)
        for seq, unfinished in stream.unfinished.items():
            size = max(one.n_ranks for one in unfinished)
            unseen = set() if len(members) >= size else everyone if size == len(everyone) else unheard
            absent |= (members | unseen) - ranks_in(one for one in stream if one.seq >= seq)
            for inside in (one.inside or {} for one in unfinished):
                waiting.update(inside)
                entries.append((min(inside.values()), seq, stream.op, stream.communicator or ""))
    since_ns, seq, op, communicator = min(entries)
    return Wait(since_ns, _spell(seq, op, communicator), len(waiting), sorted(absent - waiting))


def ended_wait(parts: list[Part], rows: Arrivals, silence_ns: int) -> Wait | None:
    """The wait behind a silence, from collectives that were reported only as they ended."""
    long = [part for part in parts if part.left and 2 * part.longest_ns > silence_ns]
    if not long:
        return None
    at = np.concatenate([np.arange(part.start, part.stop) for part in long])
    waited = 2 * rows.duration_ns[at] > max(part.longest_ns for part in long)
    waiting, first = set(rows.rank[at[waited]].tolist()), max(long, key=lambda part: part.longest_ns)
    absent = sorted(set(rows.rank[at[~waited]].tolist()) - waiting)
    since_ns = int(rows.start_ns[first.start : first.stop].min())
    return Wait(since_ns, _spell(first.seq, first.op, first.communicator), len(waiting), absent, first.event_ns)


def _spell(seq: int, op: str, communicator: str | None) -> str:
    return f"{op} {seq}" + (f" of {communicator}" if communicator else "")
