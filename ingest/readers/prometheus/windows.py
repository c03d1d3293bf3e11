"""Reads a stretch of time from servers, in windows that fit both their limits and our memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from fabricscope.ingest.readers.prometheus.assembly import assembler_of
from fabricscope.ingest.readers.prometheus.client import Server, TooLargeError
from fabricscope.ingest.readers.prometheus.matrix import Matrix
from fabricscope.ingest.readers.prometheus.selectors import Selector, selectors_for
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.model.units import HOUR, MINUTE, SECOND

_WINDOW_SAMPLES = 3_000_000
_FIRST_SPAN_NS, _LONGEST_SPAN_NS, _GROWTH = MINUTE, 2 * HOUR, 8
_AT_ONCE = 3
_HOUSEKEEPING = re.compile(r"(go|process|prometheus|promhttp|scrape|vm)_.*|up|ALERTS.*")


class Window(NamedTuple):
    end_ns: int
    matrices: list[Matrix]


_Answer = list[tuple[Selector, Matrix]]


class Windows:
    """What it learns of a server's limits, it keeps."""

    def __init__(self, reading: InputReading) -> None:
        self._reading = reading
        self.metrics: dict[Server, set[str]] = {}
        """Those that a rule may apply to."""
        self.selectors: dict[Server, list[Selector]] = {}
        self._span_ns, self._longest_ns = _FIRST_SPAN_NS, _LONGEST_SPAN_NS

    def discover(self, server: Server, low_ns: int, high_ns: int) -> None:
        reading, assembler = self._reading, assembler_of(self._reading.session)
        known = self.metrics.setdefault(server, set())
        new = set(server.label_values("__name__", low_ns, high_ns)) - known
        wanted = set(filter(assembler.wants, new))
        for metric in sorted(new - wanted):
            if not _HOUSEKEEPING.fullmatch(metric):
                reading.unmapped(metric)
        if wanted or not known:
            known |= wanted
            self.selectors[server] = selectors_for(known, assembler, reading.settings.prometheus.match)

    def read(self, servers: Sequence[Server], low_ns: int, high_ns: int) -> Iterator[Window]:
        """After `low_ns`, and up to `high_ns`. The next window is fetched while one is in use."""
        pool, ready = ThreadPoolExecutor(_AT_ONCE, "prometheus"), None
        try:
            while low_ns < high_ns:
                end_ns = min(high_ns, low_ns + self._span_ns)
                asked = {server: self._submit(pool, server, low_ns, end_ns) for server in servers}
                if ready:
                    yield ready
                matrices = self._gather(asked, end_ns - low_ns)
                ready, low_ns = (None, low_ns) if matrices is None else (Window(end_ns, matrices), end_ns)
            if ready:
                yield ready
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _submit(self, pool: ThreadPoolExecutor, server: Server, low_ns: int, high_ns: int) -> list[Future[_Answer]]:
        values_of = cache(partial(server.label_values, low_ns=low_ns, high_ns=high_ns))
        return [pool.submit(_fetch, server, each, low_ns, high_ns, values_of) for each in self.selectors[server]]

    def _gather(self, asked: dict[Server, list[Future[_Answer]]], span_ns: int) -> list[Matrix] | None:
        """None if the window was too long."""
        answers, samples = {server: _Answer() for server in asked}, 0
        try:
            for server, futures in asked.items():
                for future in futures:
                    answers[server] += future.result()
                    samples += sum(len(matrix.series) for _, matrix in future.result())
                    if samples > 3 * _WINDOW_SAMPLES and span_ns > _FIRST_SPAN_NS:
                        self._span_ns = max(span_ns // _GROWTH, _FIRST_SPAN_NS)
                        return None
        except TooLargeError:
            if span_ns <= SECOND:
                raise
            self._span_ns = self._longest_ns = max(span_ns // 2, SECOND)
            return None
        finally:
            for future in (future for futures in asked.values() for future in futures):
                future.cancel()
        self.selectors |= {server: [selector for selector, _ in answer] for server, answer in answers.items()}
        fitting_ns = max(span_ns * _WINDOW_SAMPLES // max(samples, 1), _FIRST_SPAN_NS)
        self._span_ns = min(fitting_ns, self._span_ns * _GROWTH, self._longest_ns)
        return [matrix for answer in answers.values() for _, matrix in answer]


def _fetch(
    server: Server, selector: Selector, low_ns: int, high_ns: int, values_of: Callable[[str], Sequence[str]]
) -> _Answer:
    try:
        return [(selector, server.samples(str(selector), low_ns, high_ns))]
    except TooLargeError as error:
        # A limit on samples is best met with a shorter window, but one on series never is.
        by_series = high_ns - low_ns <= _FIRST_SPAN_NS or len(selector.values) > 1 or "series" in str(error)
        if not (parts := selector.split(values_of) if by_series else []):
            raise
    return [each for part in parts for each in _fetch(server, part, low_ns, high_ns, values_of)]
