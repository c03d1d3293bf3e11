"""Arrays of measurements."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabricscope.model.keys import Scalar

Reals = NDArray[np.float32]
"""NaN is unknown."""


def first_known(values: Any, *otherwise: Any) -> Reals:
    for other in otherwise:
        values = np.where(np.isnan(values), other, values)
    return np.asarray(values, np.float32)


def drawn_from(values: NDArray[Scalar], most: int) -> NDArray[Scalar]:
    """All of them if they are few. Otherwise a fixed random choice, as any stride might pick only one plane."""
    if len(values) <= most:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), most, replace=False))]


def middle_of(values: NDArray[Any]) -> float:
    """The median, or 0 of nothing. It reorders `values`, with one partition where `np.median` makes three."""
    if not len(values):
        return 0.0
    values.partition(middle := len(values) // 2)
    return (float(values[middle]) + float(values[middle] if len(values) % 2 else values[:middle].max())) / 2
