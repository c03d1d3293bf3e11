"""Ready answers to the usual questions: one SQL file each in `named/`, whose first line is the question."""

import difflib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from fabricscope.analytics.lossless import SEEN_PFC
from fabricscope.analytics.sql.window import Window
from fabricscope.model.errors import InputError

# Strings, quoted names and comments are matched only so that what is inside them is left alone.
_RANGE = re.compile(
    r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|\$\$.*?\$\$"""
    r"|\$in_range\(\s*(?P<column>[\w.]+)\s*\)|\$(?P<time>start|middle|end)_ns\b",
    re.DOTALL,
)


@dataclass(frozen=True)
class NamedQuery:
    name: str
    question: str
    template: str

    def sql(self, window: Window) -> str:
        """Plain SQL, for the user to read and change."""
        return for_range(self.template, window)


def uses_range(query: str) -> bool:
    return any(match["column"] or match["time"] for match in _RANGE.finditer(query))


def for_range(query: str, window: Window) -> str:
    """Fills in `$in_range(column)`, `$start_ns`, `$middle_ns` and `$end_ns`."""
    times = {"start": window.start_ns, "middle": window.start_ns + window.length_ns // 2, "end": window.end_ns}

    def filled(match: re.Match[str]) -> str:
        return window.on(match["column"]) if match["column"] else str(times.get(match["time"], match[0]))

    return _RANGE.sub(filled, query)


@cache
def named_queries() -> dict[str, NamedQuery]:
    """In the order of their files' numbers, which is the order in which they get asked."""
    found = {}
    for file in sorted((files("fabricscope.analytics.sql") / "named").iterdir(), key=lambda one: one.name):
        if match := re.fullmatch(r"\d+_(\w+)\.sql", file.name):
            text = file.read_text(encoding="utf-8").replace("$seen_pfc", SEEN_PFC)
            found[match[1]] = NamedQuery(match[1], text.splitlines()[0].removeprefix("-- "), text)
    return found


def named_query(name: str) -> NamedQuery:
    if name not in named_queries():
        close = difflib.get_close_matches(name, named_queries(), n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(named_queries())}"
        raise InputError(f"no query is named {name!r}; {hint}")
    return named_queries()[name]
