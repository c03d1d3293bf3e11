"""Ready answers to the usual questions: one SQL file each in `named/`, whose first line is the question."""

import difflib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from analytics.lossless import SEEN_PFC
from analytics.sql.window import Window
from fabricmodel.errors import InputError


@dataclass(frozen=True)
class NamedQuery:
    name: str
    question: str
    template: str

    def sql(self, window: Window) -> str:
        """Plain SQL, for the user to read and change."""
        text = re.sub(r"\$in_range\((\w+)\)", lambda match: window.on(match[1]), self.template)
        middle = window.start_ns + window.length_ns // 2
        return (
            text.replace("$start_ns", str(window.start_ns))
            .replace("$end_ns", str(window.end_ns))
            .replace("$middle_ns", str(middle))
            .replace("$seen_pfc", SEEN_PFC)
        )


@cache
def named_queries() -> dict[str, NamedQuery]:
    """In the order of their files' numbers, which is the order in which they get asked."""
    found = {}
    for file in sorted((files("analytics.sql") / "named").iterdir(), key=lambda one: one.name):
        if match := re.fullmatch(r"\d+_(\w+)\.sql", file.name):
            text = file.read_text(encoding="utf-8")
            found[match[1]] = NamedQuery(match[1], text.splitlines()[0].removeprefix("-- "), text)
    return found


def named_query(name: str) -> NamedQuery:
    if name not in named_queries():
        close = difflib.get_close_matches(name, named_queries(), n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(named_queries())}"
        raise InputError(f"no query is named {name!r}; {hint}")
    return named_queries()[name]
