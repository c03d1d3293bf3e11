"""Gives back the gNMI path that gnmic or Telegraf flattened into a metric's name.

Both turn all punctuation into `_`. gnmic keeps the whole path, after any prefix, and Telegraf only its end, after the
subscription's name. So a name is matched from its end, against the elements of each rule.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fabricscope.ingest.readers.metrics.paths import plain, split_path
from fabricscope.ingest.readers.settings import PathRule

# An element may follow the name of the YANG module that defines it.
_MODULE = r"(?:(?:openconfig|oc|srl_nokia|arista|nvidia|jnx|junos|ietf)(?:_[a-z0-9]+){1,5}?_)?"
# More words than these before a path's end are no subscription's name, but the rest of some other path.
_MOST_WORDS_BEFORE = 3


class Guess(NamedTuple):
    path: str
    whole: bool
    """The name has every list of the path, so it can be nothing else."""
    keys: tuple[str, ...]
    """The tags of those lists' keys, as gnmic spells them."""


class _Pattern(NamedTuple):
    leaf: str
    expression: str
    lists: frozenset[str]
    keys: tuple[str, ...]


class GnmiNames:
    def __init__(self, rules: Sequence[PathRule]) -> None:
        paths = (split_path(rule.path) for rule in rules if rule.path.startswith("/"))
        self._patterns = [_pattern(elements) for elements in paths if elements]
        self.keys = [key for pattern in self._patterns for key in pattern.keys]
        """The labels that hold the keys of the paths' lists."""

    def guesses(self, metric: str) -> list[Guess]:
        """The one that accounts for most of the name comes first."""
        name, found = metric.lower(), []
        for pattern in self._patterns:
            if not name.endswith(pattern.leaf) or not (match := re.search(pattern.expression, name)):
                continue
            elements, before = [each for each in match.groups() if each], name[: match.start()].split("_")
            whole = bool(pattern.lists) and pattern.lists <= set(elements)
            # On its own, `bytes` is also the end of `red_drop_bytes`.
            vague = elements == [pattern.leaf] and "_" not in pattern.leaf
            if whole or len(before) <= (1 if vague else _MOST_WORDS_BEFORE):
                found.append((len("_".join(elements)), Guess("/".join(elements), whole, pattern.keys)))
            if not whole and match.start() == 0 and len(elements) > 1:
                # The subscription may be called like an element.
                found.append((0, Guess("/".join(elements[1:]), False, pattern.keys)))
        return [guess for _, guess in sorted(found, key=lambda each: -each[0])]


@lru_cache(maxsize=4096)
def tag_names(labels: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    """Telegraf puts the whole path before a key whose name has been taken."""
    return tuple(next((key for key in keys if label.endswith(f"_{key}")), label) for label in labels)


def _pattern(elements: list[tuple[str, dict[str, str]]]) -> _Pattern:
    *above, leaf = (_flat(name) for name, _ in elements)
    optional = "".join(f"(?:{_MODULE}({name})_)?" for name in above)
    lists = frozenset(_flat(name) for name, keys in elements if keys)
    keys = tuple(_flat(f"{name}_{key}") for name, keys in elements for key in keys)
    # A module's name must not swallow the start of a longer leaf that ends in this word.
    module = _MODULE if "_" in leaf else ""
    return _Pattern(leaf, f"(?:^|_){optional}{module}({leaf})$", lists, keys)


def _flat(name: str) -> str:
    return re.sub(r"\W", "_", plain(name))
