"""Arrays with an entry for each port or series, which grow as more of them report."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)
Reals = NDArray[np.float32]
"""NaN is unknown."""
Records = NDArray[Any]


def extended(array: NDArray[Scalar], size: int, fill: Any) -> NDArray[Scalar]:
    """`array` with `size` entries. It keeps room for more, which takes no memory until it is used."""
    used, room = len(array), array.base
    if used >= size:
        return array
    if not isinstance(room, np.ndarray) or room.dtype != array.dtype or len(room) < size:
        room = np.empty((2 * size, *array.shape[1:]), array.dtype)
        room[:used] = array
    room[used:size] = fill
    return room[:size]


def drawn_from(values: NDArray[Scalar], most: int) -> NDArray[Scalar]:
    """All of them if they are few. Otherwise a fixed random choice, as any stride might pick only one plane."""
    if len(values) <= most:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), most, replace=False))]


def middle_of(values: Records) -> float:
    """The median, or 0 of nothing. It reorders `values`, with one partition where `np.median` makes three."""
    if not len(values):
        return 0.0
    values.partition(middle := len(values) // 2)
    return (float(values[middle]) + float(values[middle] if len(values) % 2 else values[:middle].max())) / 2
