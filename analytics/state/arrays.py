"""Arrays with an entry for each port or series, which grow as more of them report."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)
Reals = NDArray[np.float32]
"""NaN is unknown."""
Records = NDArray[Any]


def extended(array: NDArray[Scalar], size: int, fill: Any, expected: int = 0) -> NDArray[Scalar]:
    """`array` with `size` entries. It keeps room for more than `expected`, which takes no memory until it is used."""
    used, room = len(array), array.base
    if used >= size:
        return array
    if not isinstance(room, np.ndarray) or room.dtype != array.dtype or len(room) < size:
        room = np.empty((room_for(size, expected), *array.shape[1:]), array.dtype)
        as_bytes(room)[:used] = as_bytes(array)
    as_bytes(room)[used:size] = as_bytes(np.asarray(fill, array.dtype))
    return room[:size]


def room_for(size: int, expected: int) -> int:
    return max(2 * size, expected + expected // 8)


def as_bytes(array: Records) -> Records:
    """NumPy copies records a field at a time, which takes eight times as long."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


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
