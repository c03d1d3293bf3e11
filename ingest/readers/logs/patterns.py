"""The patterns that turn a line into events, and the quick search for the lines that are worth trying them on."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

import polars as pl

from fabricscope.ingest.readers.settings import LogPattern
from fabricscope.model.settings import packaged_yaml

LONGEST_LINE = 4000
"""Characters. Of a longer line only the start is read."""

_COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
_PROMPT_OR_DATE = r"\$ |# | UTC(?: 20[0-9][0-9])? *$"
# A search for more than 64 words loses its vector instructions, and takes three times as long.
_WORDS_A_SEARCH = 56
_ANY_DIGIT = str.maketrans("123456789", "000000000")
_KEPT_LAST = 16


class Patterns:
    def __init__(self, added: tuple[LogPattern, ...], added_prefixes: tuple[str, ...]) -> None:
        data = packaged_yaml(__package__, "patterns.yaml")
        built_in = [
            LogPattern(about=about, source=source, **pattern)
            for about in ("device", "job")
            for source, patterns in data[about].items()
            for pattern in patterns
        ]
        self._all = [(pattern, re.compile(pattern.match)) for pattern in (*added, *built_in)]
        self._prefixes = [re.compile(prefix) for prefix in data["prefixes"]]
        self._added_prefixes = [re.compile(prefix) for prefix in added_prefixes]
        self._prefixes_in = lru_cache(4096)(self._find_prefixes)
        self._words: dict[str, list[int]] = {}
        for number, (pattern, _) in enumerate(self._all):
            for word in pattern.contains:
                self._words.setdefault(word, []).append(number)
        parts = [*map(pl.escape_regex, self._words), _PROMPT_OR_DATE]
        searches = ("|".join(parts[at : at + _WORDS_A_SEARCH]) for at in range(0, len(parts), _WORDS_A_SEARCH))
        self._has_a_word = pl.any_horizontal(map(pl.col("line").str.contains, searches))

    def candidates(self, lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of rows with a `line`: those to read now, and those of which only the last of each `owner` are wanted."""
        line = pl.col("line")
        found = lines.filter(self._has_a_word)
        last = [found.clear().with_columns(owner=line)]
        for pattern in (pattern for pattern, _ in self._all if pattern.once_for or pattern.last_of):
            if not (ours := found["line"].str.contains_any(list(pattern.contains))).any():
                continue
            own, found = found.filter(ours), found.filter(~ours)
            if pattern.last_of:
                owner = pl.concat_str((line.str.extract(part, 0) for part in pattern.last_of), ignore_nulls=True)
                last.append(own.with_columns(owner=owner))
            else:
                part = line.str.extract(str(pattern.once_for), 0)
                # Such a line may be wanted for another pattern too.
                others = [word for word in self._words if word not in pattern.contains]
                own = own.filter(part.ne_missing(part.shift()) | line.str.contains_any(others))
                found = pl.concat([found, own]).sort("number")
        words = line.str.extract_many(list(self._words), overlapping=True)
        return found.with_columns(words=words), pl.concat(last)

    def matches(
        self, line: str, words: Iterable[str] | None = None
    ) -> Iterator[tuple[LogPattern, str, dict[str, Any]]]:
        """Each with the text before it, and its fields. Ranks that write at once leave several messages on a line.

        `words` are those that `candidates` found in it.
        """
        line = line[:LONGEST_LINE]
        line = re.sub(_COLOUR, "", line) if "\x1b" in line else line
        words = filter(line.__contains__, self._words) if words is None else words
        for number in sorted({number for word in words for number in self._words[word]}):
            (pattern, regex), start = self._all[number], 0
            for match in regex.finditer(line):
                before = line[start : match.start("message") if match.groupdict().get("message") else match.start()]
                fields = self._prefix_fields(before) | {"message": match[0]} | _filled(match) | dict(pattern.set)
                yield pattern, before, fields
                start = match.end()

    def _find_prefixes(self, shape: str) -> list[re.Pattern[str]]:
        """Most lines' prefixes differ only in their digits, which no built-in one tells apart."""
        return [prefix for prefix in self._prefixes if prefix.search(shape)] + self._added_prefixes

    def _prefix_fields(self, before: str) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for prefix in self._prefixes_in(before.translate(_ANY_DIGIT)):
            at = 0
            while at <= len(before) and (match := prefix.search(before, at)):
                fields, at = fields | _filled(match), max(match.end(), at + 1)
        return fields


def last_lines(held: pl.DataFrame) -> pl.DataFrame:
    """The last few of each owner."""
    return held.filter(pl.int_range(pl.len(), 0, -1).over("owner") <= _KEPT_LAST)


@cache
def patterns_for(added: tuple[LogPattern, ...], added_prefixes: tuple[str, ...]) -> Patterns:
    return Patterns(added, added_prefixes)


def _filled(match: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in match.groupdict().items() if value}
