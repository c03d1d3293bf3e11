"""The steps of one attempt of a job: how long they took, and how much of that was lost."""

from collections import deque
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

from fabricscope.analytics.state.jobs.baselines import Baseline
from fabricscope.analytics.state.jobs.compute_times import ComputeTimes
from fabricscope.analytics.state.jobs.instances import KEPT_INSTANCES

RECENT = 5
PACE_STEPS = 3
CRAWLING = 1.25
"""A step that takes this many times as long as it should has been held up."""
_MEASURE = "step"
_OTHER_PACE = 1.15
# Transfers that account for less than this share of a loss only jitter beside it.
_JITTER_SHARE = 0.1


class Step(NamedTuple):
    start_ns: int
    ns: int
    compute_ns: float | None
    """How long the typical rank computed in it."""
    added_ns: float
    """What its transfers took beyond their baselines, counting those that ran side by side."""

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.ns


class Steps:
    def __init__(self, baselines: dict[str, Baseline]) -> None:
        self.baselines = baselines
        """Of the attempt, by measure."""
        self._starts: dict[int, int] = {}
        self.done: deque[Step] = deque(maxlen=KEPT_INSTANCES)
        self.count = self.new = 0
        """How many have ended in all, and since the previous snapshot."""
        self.baseline: Baseline | None = None
        self.added_ns = 0.0
        """By transfers, to the step that is under way."""

    def add(self, starts: dict[int, int], compute: ComputeTimes, transfers_slow: bool, now_ns: int) -> None:
        """`starts` says when each step began, earliest first."""
        known = list(islice(reversed(self._starts.values()), 1))
        new = {step: start for step, start in starts.items() if step not in self._starts}
        begun = [start for start in new.values() if [start] > known]
        self._starts |= new
        for step in list(islice(self._starts, max(0, len(self._starts) - KEPT_INSTANCES))):
            del self._starts[step]
        spans = list(pairwise(known + begun))
        added_ns, self.added_ns = self.added_ns / max(1, len(spans)), 0 if spans else self.added_ns
        self.done.extend(Step(start, end - start, compute.typical_ns(start, end), added_ns) for start, end in spans)
        self.count, self.new = self.count + len(spans), len(spans)
        if spans and len(self.done) >= RECENT:
            self._follow(transfers_slow, now_ns)

    def latest(self, count: int) -> list[Step]:
        """Oldest first."""
        return list(islice(self.done, max(0, len(self.done) - count), None))

    @property
    def pace_ns(self) -> float | None:
        """The mean of the latest steps."""
        latest = self.latest(max(PACE_STEPS, self.new))
        return sum([step.ns for step in latest]) / len(latest) if latest else None

    def expected_ns(self, step: Step) -> float:
        """What it takes when all is well, for the work that all its ranks did. Evaluation has less, for instance."""
        if self.baseline is None:
            return step.ns
        if step.compute_ns is None or self.baseline.compute_ns is None:
            return self.baseline.ns
        return step.compute_ns + max(0, self.baseline.ns - self.baseline.compute_ns)

    def slowdown(self) -> float:
        """The latest steps over what was expected of them."""
        latest = self.latest(max(PACE_STEPS, self.new))
        return sum([step.ns for step in latest]) / sum(map(self.expected_ns, latest)) if latest else 1

    def least_slowdown(self, count: int) -> float:
        """The same for the quickest of so many. One long step is a checkpoint, and no state that the job was in."""
        return min((step.ns / self.expected_ns(step) for step in self.latest(count)), default=1)

    def transfers_add_ns(self) -> float:
        """To each of the steps that give its pace."""
        latest = self.latest(max(PACE_STEPS, self.new))
        return sum([step.added_ns for step in latest]) / max(1, len(latest))

    def transfers_only_jitter(self) -> bool:
        """Whether its recent steps have lost time, and their transfers account for little of it."""
        recent = self.latest(max(RECENT + 1, self.new))
        lost_ns = sum([step.ns - self.baseline.ns for step in recent]) if self.baseline else 0
        return sum([step.added_ns for step in recent]) < _JITTER_SHARE * lost_ns

    def is_in_baseline(self, since_ns: int) -> bool:
        """Whether what began then was in most of the steps that gave the baseline. A job's first may take minutes."""
        if self.baseline is None or since_ns <= self.baseline.since_ns + 2 * self.baseline.ns:
            return True
        firsts = list(islice(self.done, RECENT // 2 + 1))
        return bool(firsts) and firsts[0].start_ns == self.baseline.since_ns and since_ns < firsts[-1].end_ns

    def is_own_pace(self, count: int) -> bool | None:
        """Whether all ranks compute for longer in the latest steps, as in another phase of the job; None if unknown."""
        computes = [step.compute_ns for step in self.latest(count) if step.compute_ns is not None]
        if self.baseline is None or self.baseline.compute_ns is None or not computes:
            return None
        return median(computes) > _OTHER_PACE * self.baseline.compute_ns

    def _follow(self, transfers_slow: bool, now_ns: int) -> None:
        latest = self.latest(2 * RECENT)
        recent_ns, computes = median([step.ns for step in latest]), [one.compute_ns for one in latest if one.compute_ns]
        compute_ns = median(computes) if computes else None
        if _MEASURE not in self.baselines:
            first = Baseline(ns=recent_ns, settled_ns=recent_ns, compute_ns=compute_ns, since_ns=latest[0].start_ns)
            self.baselines[_MEASURE] = first
        baseline = self.baseline = self.baselines[_MEASURE]
        transfers_slow = transfers_slow and not self.transfers_only_jitter()
        slower = min(step.ns for step in latest) > _OTHER_PACE * baseline.ns and not transfers_slow
        if slower and baseline.may_be_a_phase(recent_ns) and self.is_own_pace(2 * RECENT) is not False:
            baseline.adopt(recent_ns, compute_ns, latest[0].start_ns)
        baseline.follow(recent_ns, compute_ns, self.new, now_ns)
