"""The ports that wait on each root of pause, and their names. One storm can hold a tenth of a fabric."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fabricscope.analytics.state.ports.fabric import Fabric, Measure
from fabricscope.analytics.state.reuse import Reuse
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.model.incident import Victim
from fabricscope.model.topology import Floats, Ints, Mask

_LARGE_TREE, _LARGE_TREES_KEPT = 256, 16


class Branches(NamedTuple):
    """Ports, each with the root that it waits on and its distance from that."""

    port: Ints
    root: Ints
    hops: Ints

    @classmethod
    def at(cls, hops: int, ports: Ints, roots: Ints) -> "Branches":
        return cls(ports, roots, np.full(len(ports), hops))

    @classmethod
    def joined(cls, *parts: "Branches") -> "Branches":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, chosen: Ints | Mask) -> "Branches":
        return Branches(self.port[chosen], self.root[chosen], self.hops[chosen])


def spread(
    fabric: Fabric, frontier: Branches, free: Ints, passes_on: Callable[[Ints], Mask]
) -> tuple[list[Branches], Ints]:
    """Follows pause a hop at a time into the `free` ports, which are cabled. Returns those reached, and the rest."""
    wiring, reached = fabric.wiring, []
    while len(frontier.port) and len(free):
        ports = frontier.port
        useful = np.flatnonzero(wiring.devices_with(free ^ 1)[wiring.device[ports]])
        if not len(useful := useful[~wiring.on_host[ports[useful]]]):
            break
        useful = useful[passes_on(ports[useful])]
        # At each switch, the deepest queue is the likeliest reason for its pauses.
        depth = np.fmax(np.fmax(fabric.peak[ports[useful]], fabric.other_peak[ports[useful]]), 0)
        frontier = frontier.only(useful[np.argsort(-depth, kind="stable")])
        pausers, pauser = np.unique(wiring.peer_device[free], return_inverse=True)
        device, nobody = pausers.searchsorted(wiring.device[frontier.port]), len(frontier.port)
        first, second = np.full((2, len(pausers)), nobody)
        np.minimum.at(first, device, np.arange(nobody))
        others = np.flatnonzero(first[device] != np.arange(nobody))
        np.minimum.at(second, device[others], others)
        # A queue is not fed from its own link.
        reason = np.where(np.append(frontier.port, -1)[first[pauser]] == free ^ 1, second[pauser], first[pauser])
        taken = np.flatnonzero(reason < nobody)
        taken = taken[np.lexsort((free[taken] ^ 1, reason[taken]))]
        frontier = Branches(free[taken], frontier.root[reason[taken]], frontier.hops[reason[taken]] + 1)
        free = free[reason == nobody]
        reached.append(frontier)
    return reached, free


@dataclass(frozen=True, eq=False)
class Tree:
    """One that has not changed since the previous snapshot is the same object."""

    victims: tuple[Victim, ...] = ()
    pause_caused: float = 0.0


NO_TREE = Tree()


class Trees:
    def __init__(self, branches: Branches, wiring: Wiring, paused: Measure, reuse: Reuse) -> None:
        self._wiring, self._reuse = wiring, reuse
        self.branches = branches.only(np.argsort(branches.root, kind="stable"))
        self._paused = paused[self.branches.port].astype(np.float64).round(4)
        roots, starts = np.unique(self.branches.root, return_index=True)
        self._spans = dict(zip(roots.tolist(), pairwise([*starts.tolist(), len(self._paused)]), strict=True))

    def pause_caused(self, roots: Ints) -> Floats:
        """The paused fractions of each one's victims, summed."""
        total, root = np.append(0, self._paused.cumsum()), self.branches.root
        return (total[root.searchsorted(roots, "right")] - total[root.searchsorted(roots)]).round(4)

    def of(self, root: int) -> Tree:
        if root not in self._spans:
            return NO_TREE
        own = slice(*self._spans[root])
        tree = self.branches.port[own], self.branches.hops[own], self._paused[own]
        return self._reuse.kept((root, *(one.tobytes() for one in tree)), partial(self._tree, root, *tree))

    def _tree(self, root: int, ports: Ints, hops: Ints, paused: Floats) -> Tree:
        name = partial(_renamed, root=root) if len(ports) >= _LARGE_TREE else _named
        return Tree(tuple(name(self._wiring, ports, hops, paused)), float(paused.sum().round(4)))


def _named(wiring: Wiring, ports: Ints, hops: Ints, paused: Floats) -> list[Victim]:
    columns = wiring.names.of(ports), hops.tolist(), paused.tolist(), wiring.peer_device[ports].tolist()
    return [
        Victim(
            device=device,
            port=port,
            paused_fraction=share,
            hops=distance if far >= 0 else None,
            paused_by=wiring.devices[far] if far >= 0 else None,
        )
        for (device, port), distance, share, far in zip(*columns, strict=True)
    ]


# The large trees as they were last named, in order of port.
_LAST_NAMED: WeakKeyDictionary[Wiring, dict[int, tuple[Ints, Ints, Floats, NDArray[Any]]]] = WeakKeyDictionary()


def _renamed(wiring: Wiring, ports: Ints, hops: Ints, paused: Floats, root: int) -> list[Victim]:
    """Most of a large tree is as it was a moment ago, and keeps its objects."""
    trees = _LAST_NAMED.setdefault(wiring, {})
    victims, same = np.empty(len(ports), object), np.zeros(len(ports), np.bool_)
    if root in trees:
        old_ports, old_hops, old_paused, old_victims = trees.pop(root)
        at = old_ports.searchsorted(ports).clip(max=len(old_ports) - 1)
        victims, same = old_victims[at], (old_ports[at] == ports) & (old_hops[at] == hops) & (old_paused[at] == paused)
    victims[~same] = np.fromiter(_named(wiring, ports[~same], hops[~same], paused[~same]), object)
    order = np.argsort(ports)
    trees[root] = ports[order], hops[order], paused[order], victims[order]
    if len(trees) > _LARGE_TREES_KEPT:
        del trees[next(iter(trees))]
    return victims.tolist()
