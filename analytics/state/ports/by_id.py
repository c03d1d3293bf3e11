"""Arrays with an entry for each port or device, which grow as more report and follow them to a new topology."""

import mmap

import numpy as np

from fabricscope.model.keys import extended
from fabricscope.model.topology import Ints


class ById:
    """Each keyword becomes an attribute: an array of that type, whose entries begin as that value."""

    def __init__(self, **at_first: np.generic) -> None:
        self._at_first, self._size = at_first, 0
        for name, first in at_first.items():
            setattr(self, name, np.empty(0, first.dtype))

    def __len__(self) -> int:
        return self._size

    def __bool__(self) -> bool:
        return True

    def grow(self, size: int) -> None:
        for name, first in self._at_first.items() if size > self._size else ():
            fresh = not self._size and not first
            setattr(self, name, _untouched(size, first.dtype) if fresh else extended(getattr(self, name), size, first))
        self._size = max(size, self._size)

    def move(self, new_ids: Ints, size: int) -> None:
        """To another numbering, in which those that are gone have a negative id."""
        old, self._size = {name: getattr(self, name) for name in self._at_first}, 0
        ById.__init__(self, **self._at_first)
        ById.grow(self, size)
        for name, values in old.items():
            kept = np.flatnonzero((new_ids[: len(values)] >= 0) & (values != self._at_first[name]))
            getattr(self, name)[new_ids[kept]] = values[kept]


def _untouched(size: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory until they are written. NumPy's own come from used memory, or in huge pages."""
    return np.frombuffer(mmap.mmap(-1, size * dtype.itemsize, mmap.MAP_PRIVATE), dtype)
