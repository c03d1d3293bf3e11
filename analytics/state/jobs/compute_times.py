"""How long each rank of one attempt of a job computed in its last steps, beside its data-parallel peers."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from fabricscope.analytics.state.jobs.arrivals import Arrivals, Part
from fabricscope.analytics.state.jobs.instances import KEPT_INSTANCES, KEPT_NS, Instances
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.model.topology import Floats, Ints, Mask


@dataclass(eq=False)
class Step:
    """Arrays are by rank, in the order of `ComputeTimes.ranks`."""

    duration_ns: Floats
    """NaN where none is known."""
    start_ns: Ints
    event_ns: int = 0
    new: Mask | None = None
    """The ranks that reported it since the previous snapshot."""
    normal_ns: Floats | None = None


class ComputeTimes:
    def __init__(self, instances: Instances) -> None:
        self.ranks: Ints = np.empty(0, np.int64)
        """All that have reported anything, in order."""
        self.hosts: dict[int, str] = {}
        """As their rows say."""
        self.steps: dict[int, Step] = {}
        """In order of `seq`."""
        self.new_steps: list[Step] = []
        self._instances, self._hosted = instances, np.empty(0, np.bool_)
        self._peers: Ints = np.empty(0, np.int64)
        self._peers_for = (0, 0, 0)
        self._one_group = True
        self._met_below = 0
        """If the ranks are 0 to n - 1 and each has a host, as is usual, then n. A rank is then its own place."""

    def meet(self, parts: list[Part], rows: Arrivals) -> bool:
        """Notes the ranks and hosts of these rows, and says whether any was new."""
        if all(part.low_rank >= 0 and part.high_rank < self._met_below for part in parts):
            return False
        at = np.concatenate([np.arange(part.start, part.stop) for part in parts])
        ranks, known = rows.rank[at], len(self.ranks)
        column = self.ranks.searchsorted(ranks)
        if not known or (self.ranks.take(column, mode="clip") != ranks).any():
            self._widen(np.union1d(self.ranks, ranks))
            column = self.ranks.searchsorted(ranks)
        if (news := rows.has_host[at] & ~self._hosted[column]).any():
            self.hosts.update(zip(ranks[news].tolist(), map(str, rows.hosts(at[news])), strict=True))
            self._hosted[column[news]] = True
        plain = self.ranks[0] == 0 and self.ranks[-1] == len(self.ranks) - 1 and self._hosted.all()
        self._met_below = len(self.ranks) if plain else 0
        return bool(news.any()) or len(self.ranks) > known

    def add(self, parts: list[Part], rows: Arrivals, now_ns: int) -> None:
        for step in self.new_steps:
            step.new = None
        self.new_steps, in_order = [], True
        for part in parts:
            if not part.left or part.longest_ns <= 0:
                continue
            if part.seq not in self.steps:
                in_order &= part.seq > next(reversed(self.steps), -AFTER_ALL)
                for newest in islice(reversed(self.steps.values()), 1):
                    newest.normal_ns = None
                self.steps[part.seq] = Step(np.full(len(self.ranks), np.nan), np.full(len(self.ranks), AFTER_ALL))
            step, own = self.steps[part.seq], slice(part.start, part.stop)
            whole = self._met_below and part.high_rank - part.low_rank == part.stop - part.start - 1
            column = slice(part.low_rank, part.high_rank + 1) if whole else self.ranks.searchsorted(rows.rank[own])
            step.duration_ns[column], step.start_ns[column] = rows.took_ns[own], rows.start_ns[own]
            if step.new is None:
                step.new = np.zeros(len(self.ranks), np.bool_)
                self.new_steps.append(step)
            step.new[column], step.normal_ns, step.event_ns = True, None, max(step.event_ns, part.event_ns)
        self.steps, old = self.steps if in_order else dict(sorted(self.steps.items())), []
        for nth, (seq, step) in enumerate(self.steps.items(), KEPT_INSTANCES - len(self.steps)):
            if nth >= 0 and step.event_ns > now_ns - KEPT_NS:
                break
            old += [seq] if step.new is None else []
        for seq in old:
            del self.steps[seq]

    def typical_ns(self, start_ns: int, end_ns: int) -> float | None:
        """How long the median rank computed, in the phases that began within this time."""
        total = 0.0
        for step in reversed(self.steps.values()):
            if step.event_ns < start_ns:
                break
            if start_ns <= step.start_ns.min() < end_ns:
                took = np.sort(step.duration_ns)
                total += took[(int(took.searchsorted(np.inf)) - 1) // 2]
        return float(total) if total > 0 else None

    def normal_ns(self, step: Step) -> Floats:
        """For each rank, the lower median among its peers. NaN if it has no time in this step, or none of them has."""
        peers = self._peer_groups()
        if step.normal_ns is None:
            # The quickest report first. In the newest step, those that are awaited count as slower than the rest.
            newest, *before = islice(reversed(self.steps.values()), 2)
            took, awaited = step.duration_ns, (before[0] if before and step is newest else step).duration_ns
            step.normal_ns = _median_of_all(took, awaited) if self._one_group else _medians(took, awaited, peers)
        return step.normal_ns

    def _peer_groups(self) -> Ints:
        """Each rank's data-parallel group: of its synchronising communicators, that over the most hosts and ranks."""
        if self._peers_for != (now := (len(self.ranks), len(self.hosts), self._instances.members_version)):
            self._peers_for, self._peers = now, np.zeros(len(self.ranks), np.int64)
            ranked = sorted(
                (len(set(map(self.hosts.get, ranks))), len(ranks), name is not None, name, list(ranks))
                for name, ranks in self._instances.members.items()
                if len(ranks) > 1
            )
            for number, (_, _, named, _, ranks) in enumerate(ranked, 1):
                self._peers[self.ranks.searchsorted(ranks)] = number if named else 0
            self._one_group = bool((self._peers == self._peers[:1]).all())
            for step in self.steps.values():
                step.normal_ns = None
        return self._peers

    def _widen(self, ranks: Ints) -> None:
        def widened(array: np.ndarray, fill: float) -> np.ndarray:
            wide = np.full(len(ranks), fill, array.dtype)
            wide[column] = array
            return wide

        column, self.ranks = ranks.searchsorted(self.ranks), ranks
        self._hosted = widened(self._hosted, False)
        for step in self.steps.values():
            step.duration_ns, step.start_ns = widened(step.duration_ns, np.nan), widened(step.start_ns, AFTER_ALL)


def _median_of_all(took: Floats, awaited: Floats) -> Floats:
    """Unknown times sort last."""
    ordered = np.sort(took)
    count = int(ordered.searchsorted(np.inf))
    middle = (max(count, int(np.count_nonzero(awaited > 0))) - 1) // 2
    return np.asarray(0 * took + (ordered[middle] if count > 1 else np.nan))


def _medians(took: Floats, awaited: Floats, peers: Ints) -> Floats:
    known, sizes = ~np.isnan(took), np.bincount(peers)
    counts = np.bincount(peers, known)
    middles = (np.maximum(counts, np.bincount(peers, awaited > 0)).astype(np.int64) - 1) // 2
    middle = took[np.lexsort((took, peers))].take(np.cumsum(sizes) - sizes + middles, mode="clip")
    return np.where(known & (counts > 1)[peers], middle[peers], np.nan)
