"""Who sends how much to whom in each collective. A phase starts when the one before it has ended."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fabricscope.model.errors import InputError
from fabricscope.model.topology import Ints
from fabricscope.synth.spec import Collective

MOST_ALL_TO_ALL_RANKS = 512

Edge = tuple[int, int, float]


class Phase(NamedTuple):
    edges: list[Edge]
    """Sending rank, receiving rank and bytes. Their chunks are pipelined, so all advance together."""
    rounds: int
    """Hand-offs that follow one another, each of which costs a one-way delay."""


def phases(collective: Collective, size: float, n_ranks: int, domains: Sequence[Ints]) -> list[Phase]:
    """`size` is the whole array. `domains` labels each rank with its leaf, then with its pod."""
    ranks = list(range(n_ranks))
    if collective.op == "all_to_all":
        if n_ranks > MOST_ALL_TO_ALL_RANKS:
            raise InputError(f"jobs: all_to_all is limited to {MOST_ALL_TO_ALL_RANKS} ranks a job; use several jobs")
        return [Phase([(a, b, size / n_ranks) for a in ranks for b in ranks if a != b], 1)]
    if collective.algorithm == "tree":
        return [_double_tree(n_ranks, size)]
    if collective.algorithm == "hierarchical":
        return _staged([(ranks, size)], domains)
    return [_rings([(ranks, size)], laps=2 if collective.op == "all_reduce" else 1)]


def _rings(rings: list[tuple[list[int], float]], laps: int) -> Phase:
    edges = [
        (rank, ring[(place + 1) % len(ring)], laps * size * (len(ring) - 1) / len(ring))
        for ring, size in rings
        for place, rank in enumerate(ring)
    ]
    return Phase([edge for edge in edges if edge[2] > 0], laps * (max(len(ring) for ring, _ in rings) - 1))


def _double_tree(n_ranks: int, size: float) -> Phase:
    """Two binary trees carry half each. The second is shifted by one, so a leaf of one is inside the other."""
    edges: list[Edge] = []
    for shift in (0, 1):
        for child in range(1, n_ranks):
            bit = child & -child
            parent = (child ^ bit) | (bit << 1)
            parent = parent if parent < n_ranks else child ^ bit
            a, b = (child + shift) % n_ranks, (parent + shift) % n_ranks
            edges += [(a, b, size / 2), (b, a, size / 2)]
    return Phase(edges, 2 * n_ranks.bit_length())


def _staged(rings: list[tuple[list[int], float]], domains: Sequence[Ints]) -> list[Phase]:
    """Reduce-scatter within each domain, all-reduce each shard across the domains, and all-gather within them."""
    if not domains:
        return [phase for phase in [_rings(rings, laps=2)] if phase.edges]
    within, across = [], []
    for ring, size in rings:
        groups: dict[int, list[int]] = defaultdict(list)
        for rank in ring:
            groups[domains[0][rank]].append(rank)
        shards = max(map(len, groups.values()))
        within += [(group, size) for group in groups.values()]
        across += [([group[shard % len(group)] for group in groups.values()], size / shards) for shard in range(shards)]
    local = [phase for phase in [_rings(within, laps=1)] if phase.edges]
    return [*local, *_staged(across, domains[1:]), *local]
