"""Searches for ECN thresholds on some seeds, and judges the best on others."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fabricscope.studies.tune_trials import Result, Thresholds, Workload

SEARCH_SEEDS, CHECK_SEEDS = 2, 3
# A change of configuration across a fabric should be worth at least this much.
WORTHWHILE = 0.02
_KIB = 1024
_LEAST_KMIN = 8 * _KIB
_PAUSE_WEIGHT, _QUEUE_WEIGHT = 0.1, 0.1
# A loss of tail or throughput counts this many times a gain, so that one is not lightly traded for the other.
_LOSS_WEIGHT = 5
# Pause that adds up to less than this share of one queue's time is no reason to change anything.
_HARMLESS_PAUSE = 0.001


@dataclass(frozen=True)
class Advice:
    current: Thresholds
    best: Thresholds
    """On the search seeds."""
    before: Result
    after: Result
    """Both on the check seeds."""
    change: bool
    """Whether `best` won there too: by enough on average, and on most of them."""
    tried: int
    search_seeds: list[int]
    check_seeds: list[int]

    @property
    def recommended(self) -> Thresholds:
        return self.best if self.change else self.current


def cost(result: Result, before: Result, duration_ns: int) -> float:
    """Below 0 is better than `before`. A percent of tail weighs as much as one of throughput; new drops rule it out."""
    if result.dropped_packets > 1.05 * before.dropped_packets:
        return math.inf

    def change(now: float, then: float, slack: float) -> float:
        return math.log((now + slack) / (then + slack))

    slower = change(result.tail_ns, before.tail_ns, 1), -change(result.throughput_gbps, before.throughput_gbps, 1e-9)
    return (
        sum(loss * (_LOSS_WEIGHT if loss > 0 else 1) for loss in slower)
        + _PAUSE_WEIGHT * change(result.paused_ns, before.paused_ns, _HARMLESS_PAUSE * duration_ns)
        + _QUEUE_WEIGHT * change(result.peak_bytes, before.peak_bytes, _LEAST_KMIN)
    )


def search(
    workload: Workload,
    current: Thresholds,
    ceiling_bytes: float,
    trials: int,
    seed: int = 0,
    ran: Callable[[], None] = lambda: None,
) -> Advice:
    """A coarse grid, then ever smaller steps from the best so far. No Kmax above `ceiling_bytes` is tried."""
    seeds = list(range(seed, seed + SEARCH_SEEDS + CHECK_SEEDS))
    searched, unseen = seeds[:SEARCH_SEEDS], seeds[SEARCH_SEEDS:]

    def results(thresholds: Thresholds, on: list[int]) -> Iterator[Result]:
        for one in on:
            yield workload.run(thresholds, one)
            ran()

    baseline, costs = Result.mean(list(results(current, searched))), {current: 0.0}

    def attempt(candidates: list[Thresholds]) -> None:
        for candidate in candidates:
            if candidate not in costs and len(costs) <= trials:
                costs[candidate] = cost(Result.mean(list(results(candidate, searched))), baseline, workload.duration_ns)

    def leader() -> Thresholds:
        return min(costs, key=costs.__getitem__)

    grid = itertools.product((0.05, 0.5), (1, 1 / 3, 1 / 10), (1 / 2, 1 / 8))
    coarse = [_valid(low * high * ceiling_bytes, high * ceiling_bytes, pmax, ceiling_bytes) for pmax, high, low in grid]
    attempt(coarse[:: 1 if trials >= 2 * len(coarse) else 3])
    for factor in (2.5, 1.5):
        centre = None
        while centre != leader():
            centre = leader()
            attempt(_neighbours(centre, factor, ceiling_bytes))

    best = leader()
    befores = list(results(current, unseen))
    afters = befores if best == current else list(results(best, unseen))
    wins = sum(cost(after, before, workload.duration_ns) < 0 for after, before in zip(afters, befores, strict=True))
    before, after = Result.mean(befores), Result.mean(afters)
    change = cost(after, before, workload.duration_ns) < -WORTHWHILE and 2 * wins > len(unseen)
    return Advice(current, best, before, after, change, len(costs) - 1, searched, unseen)


def most_runs(trials: int) -> int:
    return (trials + 1) * SEARCH_SEEDS + 2 * CHECK_SEEDS


def _neighbours(centre: Thresholds, factor: float, ceiling_bytes: float) -> list[Thresholds]:
    kmin, kmax, pmax = centre.kmin_bytes, centre.kmax_bytes, centre.pmax
    return [
        _valid(low, high, chance, ceiling_bytes)
        for step in (1 / factor, factor)
        for low, high, chance in ((kmin, kmax, pmax * step), (kmin * step, kmax, pmax), (kmin, kmax * step, pmax))
    ]


def _valid(kmin: float, kmax: float, pmax: float, ceiling_bytes: float) -> Thresholds:
    """In whole KiB and whole percent, as switches take them, with a slope between the two thresholds."""
    high = int(max(min(kmax, ceiling_bytes), 2 * _LEAST_KMIN) // _KIB)
    low = int(min(max(kmin, _LEAST_KMIN) / _KIB, 0.8 * high))
    return Thresholds(low * _KIB, high * _KIB, min(max(round(100 * pmax), 1), 100) / 100)
