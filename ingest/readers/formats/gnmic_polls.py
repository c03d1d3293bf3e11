"""A whole poll of gnmic's event messages at once.

gnmic writes compact JSON with its keys in one order, and repeats each sample's tags and paths at every interval. So a
poll is cut into columns, without parsing JSON, and a sample that was seen before goes straight to its series. Any
other message takes the ordinary way, which alone decides what is rejected.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from ingest.cells import EARLIEST_DATE_NS, latest_ns
from ingest.readers import json_text
from ingest.readers.formats import gnmi
from ingest.readers.reading import Reading
from ingest.readers.samples import Route, Samples

# Printable ASCII without quotes, escapes, commas or braces, so that each separator below means what it seems to.
_TEXT = r'"[ !#-+\--\[\]-z|~]*"'
_VALUE = rf"(?:{_TEXT}|-?(?:0|[1-9][0-9]{{0,19}})(?:\.[0-9]+)?|true|false)"
_EVENT = (
    rf'\{{"name":{_TEXT},"timestamp":[1-9][0-9]{{18}},"tags":\{{{_TEXT}:{_TEXT}(?:,{_TEXT}:{_TEXT})*\}},'
    rf'"values":\{{{_TEXT}:{_VALUE}(?:,{_TEXT}:{_VALUE})*\}}\}}'
)
_REGULAR, _SCALAR = re.compile(rf"\[{_EVENT}(?:,{_EVENT})*\]|{_EVENT}".encode()), re.compile(_VALUE.encode())
_STARTS = (b'[{"name":', b'{"name":')
_LONGEST_VALUE = 1024
_SPARE_ROUTES = 50_000


class Poll(NamedTuple):
    """Its regular messages, as samples: runs of events with one time and one set of tags."""

    first_sample: list[int]
    """Of each message, and one more for the end. A message that is not regular has no samples."""
    shapes: list[int | None]
    """Of each sample, a 64-bit hash of its tags and paths; None if a value is of no plain kind."""
    times_ns: list[int]
    first_value: list[int]
    values: list[Any]


class Routes:
    """Where the values of each shape of sample went."""

    def __init__(self) -> None:
        self._routes: dict[int | None, Route | None] = {}
        self._size = 0
        self._seed = np.uint64(secrets.randbits(64))

    def unread(self, messages: Sequence[tuple[int, bytes]], reading: Reading) -> Iterator[bytes]:
        """Reads the messages whose samples are all known. It yields the others in their turn, to be read."""
        limit_bytes = reading.settings.limits.message_bytes
        first_sample, shapes, times_ns, first_value, values = _cut_up(messages, limit_bytes, self._seed)
        for (reading.position, message), (start, stop) in zip(messages, pairwise(first_sample), strict=True):
            routes = list(map(self._routes.get, shapes[start:stop]))
            if routes and all(routes):
                for at, route in enumerate(routes, start):
                    assert route
                    reading.routed_counters(route, times_ns[at], values[first_value[at] : first_value[at + 1]])
            else:
                yield message
                if not self._routes.keys() >= set(shapes[start:stop]) and _REGULAR.fullmatch(message):
                    self._learn(message, shapes[start:stop], reading.session.samples)

    def finish(self) -> None:
        """Nothing is held back."""

    def _learn(self, message: bytes, shapes: list[int | None], counters: Samples) -> None:
        """After the message was read the ordinary way, which made its series."""
        if self._size > 2 * counters.series + _SPARE_ROUTES:
            self._routes, self._size = {}, 0
        # As pairs, since a dictionary would hide a path that comes twice.
        events = json.loads(message if message.startswith(b"[") else b"[%b]" % message, object_pairs_hook=tuple)
        runs = groupby(events, key=lambda event: event[1:3])
        for shape, ((_, (_, written)), run) in zip(shapes, runs, strict=True):
            tags, paths = dict(written), [path for *_, (_, leaves) in run for path, _ in leaves]
            device = gnmi.plain_device(tags.get("source"), paths)
            self._routes[shape] = counters.route(device, tags, paths) if device and shape is not None else None
            self._size += len(paths)


def _cut_up(messages: Sequence[tuple[int, bytes]], limit_bytes: int, seed: np.uint64) -> Poll:
    fit = [value if len(value) <= limit_bytes and value.startswith(_STARTS) else b"" for _, value in messages]
    if not (data := b"".join(fit)):
        return Poll([0] * (len(fit) + 1), [], [], [0], [])
    # Numba takes a moment to load, which readers of files need not wait for.
    from ingest.readers.formats.gnmic_scan import LEAST_LEAF_BYTES, NO_NUMBER, scan

    samples, leaves = np.empty((2, len(data) // LEAST_LEAF_BYTES + 1, 3), np.int64)
    ends, plausible_ns = np.cumsum([len(value) for value in fit]), (EARLIEST_DATE_NS, latest_ns())
    first_sample = scan(np.frombuffer(data, np.uint8), ends, seed, plausible_ns, samples, leaves)
    shapes, times_ns, first_value = samples[: first_sample[-1] + 1].T.tolist()
    leaves = leaves[: first_value[-1]]
    values, others = leaves[:, 0].tolist(), np.flatnonzero(leaves[:, 0] == NO_NUMBER)
    for at, (_, start, stop) in zip(others.tolist(), leaves[others].tolist(), strict=True):
        values[at] = _scalar(data[start:stop]) if stop - start <= _LONGEST_VALUE else None
        if values[at] is None:
            shapes[bisect_right(first_value, at) - 1] = None
    return Poll(first_sample.tolist(), shapes, times_ns, first_value, values)


@lru_cache(maxsize=4096)
def _scalar(text: bytes) -> Any:
    return json_text.DECODER.decode(text.decode()) if _SCALAR.fullmatch(text) else None
