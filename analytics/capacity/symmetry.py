"""Which hosts and switches are interchangeable, found by colour refinement.

Switches with hosts on them are always told apart, so nothing here depends on the demand being symmetric. The switches
above them share a colour while they have the same links to every colour. Such switches are equally far from every
host and carry equal traffic, so routing over the colours gives exactly the load of routing over the switches.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from analytics.capacity.fabric import Fabric
from fabricmodel.topology import Floats, Ints, Mask

Colours = NDArray[np.uint64]


def mix(*parts: NDArray[np.generic]) -> Colours:
    """A 64-bit hash of each row (SplitMix64). Sums of hashes stand for multisets."""
    state = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        state = state + part.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def sum_by(group: Ints, values: Colours, n_groups: int) -> Colours:
    total = np.zeros(n_groups, np.uint64)
    np.add.at(total, group, values)
    return total


def numbered(keys: NDArray[np.generic]) -> tuple[Ints, Ints]:
    """`number, first`: equal keys get one number, and `first[n]` is where number `n` first occurs."""
    _, first, number = np.unique(keys, return_index=True, return_inverse=True)
    return number, first


@dataclass(frozen=True, eq=False)
class Trunks:
    """The live links between two devices, taken together. A host is always at the `a` end."""

    a: Ints
    b: Ints
    links: Ints
    gbps: Floats
    slowest: Floats
    signature: Colours
    """Equal for trunks whose links have the same speeds."""
    to_host: Mask
    link_ids: Ints
    """The live links."""
    of_link: Ints
    """The trunk of each of `link_ids`."""

    @classmethod
    def of(cls, fabric: Fabric) -> "Trunks":
        topology, link_ids = fabric.topology, np.flatnonzero(fabric.routable)
        one, other = topology.port_device[2 * link_ids], topology.port_device[2 * link_ids + 1]
        swap = topology.is_host[other] | (~topology.is_host[one] & (other < one))
        a, b = np.where(swap, other, one), np.where(swap, one, other)
        trunk, first = numbered(a * topology.n_devices + b)
        speed = fabric.gbps[link_ids]
        slowest = np.full(len(first), np.inf)
        np.minimum.at(slowest, trunk, speed)
        signature = sum_by(trunk, mix(speed.view(np.uint64)), len(first))
        links, gbps = np.bincount(trunk), np.bincount(trunk, speed).astype(np.float64)
        return cls(a[first], b[first], links, gbps, slowest, signature, topology.is_host[a[first]], link_ids, trunk)


class Symmetry:
    """Colours of the devices of one fabric. Hosts share a colour if they have the same links to the same switches."""

    def __init__(self, fabric: Fabric, trunks: Trunks, apart: Ints | None = None) -> None:
        """Switches with different values of `apart` never share a colour."""
        topology, n = fabric.topology, fabric.topology.n_devices
        self._trunks = trunks
        fixed = np.zeros(n, np.bool_)
        fixed[trunks.b[trunks.to_host]] = True
        near, far = np.concatenate([trunks.a, trunks.b]), np.concatenate([trunks.b, trunks.a])
        signature = np.tile(trunks.signature, 2)
        seen = fixed[far]
        colours = sum_by(near[seen], mix(far[seen], signature[seen]), n)
        label = np.where(topology.is_host, -2, -1 if apart is None else apart)
        self._start = mix(colours, label, np.where(fixed, np.arange(n), -1))
        # Only links among the upper switches can tell more apart, and they are a small part of the fabric.
        upper = ~fixed & ~topology.is_host
        self._upper = np.flatnonzero(upper)
        position = np.cumsum(upper) - 1
        inner = upper[near] & upper[far]
        self._near, self._far, self._signature = position[near[inner]], position[far[inner]], signature[inner]
        self._inner = np.flatnonzero(inner[: len(trunks.a)])

    @cached_property
    def colours(self) -> Colours:
        """The fewest colours that keep routing exact."""
        return self._whole(self._refine(self._start[self._upper]))

    def single_failures(self) -> tuple[Colours, Colours, Colours]:
        """`colours, switch_class, trunk_class`. Failures of one class have the same effect.

        Each class has a member whose devices have colours of their own, so it can fail without folding again.
        """
        trunks, upper = self._trunks, self.colours[self._upper]
        # Equal colours do not prove equal failures: a ring of six looks like two of three until one is singled out.
        own, facing = np.zeros(len(upper), np.uint64), np.zeros(len(self._near), np.uint64)
        for switch in np.intersect1d(self._near, np.flatnonzero(~_alone(upper))):
            refined = self._single_out(upper, [switch])
            own[switch] = refined.sum()
            facing[self._near == switch] = refined[self._far[self._near == switch]]
        switch_class = self._whole(mix(upper, own))
        trunk_class = mix(mix(switch_class[trunks.a]) + mix(switch_class[trunks.b]), trunks.signature)
        trunk_class[self._inner] += mix(facing).reshape(2, -1).sum(axis=0, dtype=np.uint64)

        everyone, half = np.arange(len(upper)), len(self._inner)
        upper = self._represent(upper, switch_class[self._upper], everyone, everyone)
        upper = self._represent(upper, trunk_class[self._inner], self._near[:half], self._far[:half])
        return self._whole(upper), switch_class, trunk_class

    def _represent(self, colours: Colours, classes: Colours, a: Ints, b: Ints) -> Colours:
        while True:
            alone = _alone(colours)
            ends_alone = alone[a].astype(np.int64) + alone[b]
            lacking = ~np.isin(classes, classes[ends_alone == 2])
            if not lacking.any():
                return colours
            chosen = np.argmax(np.where(lacking, ends_alone, -1))
            colours = self._single_out(colours, [a[chosen], b[chosen]])

    def _single_out(self, colours: Colours, switches: list[int]) -> Colours:
        mark = np.zeros(len(colours), np.int64)
        mark[switches] = np.arange(1, len(switches) + 1)
        return self._refine(mix(colours, mark))

    def _refine(self, colours: Colours) -> Colours:
        count = len(np.unique(colours))
        while len(self._near):
            colours = mix(colours, sum_by(self._near, mix(colours[self._far], self._signature), len(colours)))
            before, count = count, len(np.unique(colours))
            if count == before:
                break
        return colours

    def _whole(self, upper: Colours) -> Colours:
        colours = self._start.copy()
        colours[self._upper] = upper
        return colours


def _alone(colours: Colours) -> Mask:
    number, _ = numbered(colours)
    return np.bincount(number)[number] == 1
