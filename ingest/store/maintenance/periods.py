"""The periods that maintenance cuts time into. Files are merged, rolled up and expired a period at a time."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.store.maintenance.table_files import File


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    """Outside it."""


class Periods:
    """Multiples of a length since the epoch. Those already rolled up keep their bounds if the length is changed."""

    def __init__(self, length_ns: int, settled: Iterable[Span] = ()) -> None:
        self._length_ns = length_ns
        self._edges = [edge for span in sorted(set(settled)) for edge in span]

    def around(self, time_ns: int) -> Span:
        time_ns = min(time_ns, AFTER_ALL - 1)
        at = bisect_right(self._edges, time_ns)
        if at % 2:
            return Span(self._edges[at - 1], self._edges[at])
        start_ns = time_ns // self._length_ns * self._length_ns
        before, after = self._edges[max(at - 1, 0) : at], self._edges[at : at + 1]
        return Span(max([start_ns, *before]), min([start_ns + self._length_ns, AFTER_ALL, *after]))

    def straddles(self, file: File) -> bool:
        if file.first_ns is None or file.last_ns is None:
            return False
        return file.untimed > 0 or self.around(file.first_ns) != self.around(file.last_ns)

    def group(self, files: Iterable[File]) -> dict[Span | None, list[File]]:
        """Files that straddle nothing, oldest first. Those without times come under None."""
        groups: dict[Span | None, list[File]] = {}
        for file in sorted(files, key=lambda one: (one.first_ns or 0, one.written_ns)):
            groups.setdefault(None if file.first_ns is None else self.around(file.first_ns), []).append(file)
        return groups
