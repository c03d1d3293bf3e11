"""Which devices can reach each other. Link `i` has the ports `2i` and `2i + 1`."""

import numpy as np

from fabricscope.model.topology import Ints, Mask


def components(count: int, a: Ints, b: Ints) -> Ints:
    """For each of `count` things, the first one that the links `a[i]`-`b[i]` connect it to.

    SciPy would do, but takes longer to import than a small analysis takes to run.
    """
    first = np.arange(count)
    while len(a):
        np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(first, above := first[first]):
            first = above
        apart = first[a] != first[b]
        a, b = first[a[apart]], first[b[apart]]
    return first


def islands(port_device: Ints, is_host: Mask, down: Mask) -> Ints:
    """For each device, the first device of its island. A host forwards nothing, so it is an island by itself."""
    blocked = is_host[port_device] | down
    joins = ~(blocked[::2] | blocked[1::2])
    return components(len(is_host), port_device[::2][joins], port_device[1::2][joins])
