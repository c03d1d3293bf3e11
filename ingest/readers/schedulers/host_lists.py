"""Slurm's short form of a list of nodes, such as `r[1-2]n[01-04,09],login`."""

import math
import re
from functools import lru_cache

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

MOST_HOSTS = 200_000

_BRACKETS = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_NAME = re.compile(rf"(?:[\w.-]|{_BRACKETS})++")


@lru_cache(maxsize=4096)
def expand(hosts: str) -> tuple[str, ...]:
    """Raises ValueError. The library has operators and groups that Slurm lacks, and no limit of its own."""
    names = _NAME.findall(hosts)
    if ",".join(names) != hosts or not names:
        raise ValueError(f"{hosts[:60]!r} is not a list of hosts")
    if sum(math.prod(map(_size, re.findall(_BRACKETS, name))) for name in names) > MOST_HOSTS:
        raise ValueError(f"{hosts[:60]!r} names more than {MOST_HOSTS:,} hosts")
    try:
        return tuple(dict.fromkeys(host for name in names for host in NodeSet(name, resolver=RESOLVER_NOGROUP)))
    except NodeSetException as error:
        raise ValueError(f"{hosts[:60]!r} is not a list of hosts: {error}") from None


def _size(brackets: str) -> int:
    return sum(abs(int(last or first) - int(first)) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", brackets))
