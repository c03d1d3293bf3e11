"""Parallel links taken together, and the hashes by which links and devices are compared."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints, Mask, Topology

Colours = NDArray[np.uint64]


def mix(*parts: NDArray[np.generic]) -> Colours:
    """A 64-bit hash of each row (SplitMix64). Sums of hashes stand for multisets."""
    state = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        _stir(state, np.array(part).view(np.uint64) if part.dtype == np.float64 else part.astype(np.uint64))
    return state


@compiled
def _stir(states: Colours, part: Colours) -> None:
    for at in range(len(states)):
        state = states[at] + part[at] + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        states[at] = state ^ (state >> np.uint64(31))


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
    def of(cls, topology: Topology, speeds: Floats, routable: Mask) -> "Trunks":
        link_ids = np.flatnonzero(routable)
        one, other = topology.port_device[2 * link_ids], topology.port_device[2 * link_ids + 1]
        swap = topology.is_host[other] | (~topology.is_host[one] & (other < one))
        a, b = np.where(swap, other, one), np.where(swap, one, other)
        trunk, first = numbered(a * topology.n_devices + b)
        speed = speeds[link_ids]
        slowest = np.full(len(first), np.inf)
        np.minimum.at(slowest, trunk, speed)
        signature = sum_by(trunk, mix(speed), len(first))
        links, gbps = np.bincount(trunk), np.bincount(trunk, speed).astype(np.float64)
        return cls(a[first], b[first], links, gbps, slowest, signature, topology.is_host[a[first]], link_ids, trunk)
