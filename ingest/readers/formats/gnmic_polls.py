"""A whole poll of gnmic's event messages at once.

gnmic writes compact JSON with its keys in one order, and repeats each sample's tags and paths at every interval. So a
poll is cut into columns, without parsing JSON, and a sample that was seen before goes straight to its series. Any
other message takes the ordinary way, which alone decides what is rejected.
"""

import json
import re
import secrets
from array import array
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np

from fabricscope.ingest.kafka.messages import Messages
from fabricscope.ingest.readers import json_text
from fabricscope.ingest.readers.formats import gnmi
from fabricscope.ingest.readers.metrics.conversion import LARGEST, SATURATED, converted, whole_factor
from fabricscope.ingest.readers.metrics.paths import Target
from fabricscope.ingest.readers.metrics.sample_rows import as_integer
from fabricscope.ingest.readers.metrics.samples import Samples
from fabricscope.ingest.readers.metrics.series_state import NO_SERIES, Routed
from fabricscope.ingest.readers.reading import MALFORMED, InputReading
from fabricscope.ingest.validation.cells import EARLIEST_DATE_NS, latest_ns
from fabricscope.model.topology import Ints

# Printable ASCII without quotes, escapes, commas or braces, so that each separator below means what it seems to.
_TEXT = r'"[ !#-+\--\[\]-z|~]*"'
_VALUE = rf"(?:{_TEXT}|-?(?:0|[1-9][0-9]{{0,19}})(?:\.[0-9]+)?|true|false)"
_EVENT = (
    rf'\{{"name":{_TEXT},"timestamp":[1-9][0-9]{{18}},"tags":\{{{_TEXT}:{_TEXT}(?:,{_TEXT}:{_TEXT})*\}},'
    rf'"values":\{{{_TEXT}:{_VALUE}(?:,{_TEXT}:{_VALUE})*\}}\}}'
)
_REGULAR, _SCALAR = re.compile(rf"\[{_EVENT}(?:,{_EVENT})*\]|{_EVENT}".encode()), re.compile(_VALUE.encode())
_PAIRS = json.JSONDecoder(object_pairs_hook=tuple)
_LONGEST_VALUE = 1024
# Most of a switch's leaves may be unmapped. Beyond this, tags keep changing and old routes are of no use.
_STEPS_A_SERIES, _SPARE_STEPS = 16, 50_000
# In place of a shape's first step.
_UNSEEN, _NO_ROUTE = -1, -2
# What became of a value that is no plain integer.
_A_VALUE, _NO_READING, _REFUSED = range(3)


class _Cut(NamedTuple):
    """A poll's regular messages, as samples: runs of events with one time and one set of tags."""

    data: bytes
    first_sample: Ints
    """Of each message, and one more for the end. A message that is not regular has no samples."""
    shapes: list[int]
    """Of each sample, a 64-bit hash of its tags and paths."""
    times_ns: Ints
    first_value: Ints
    leaves: Ints
    """Of each value: the number that it spells if it is plain digits, its start and its stop."""


class _Plan(NamedTuple):
    routed: Routed
    kinds: Ints
    """Of each value."""
    refused: list[int]
    """The messages that must go the ordinary way, and then the end."""
    unseen: list[bool]
    """Of each message, whether it has a shape that had not been seen."""


class Routes:
    """Where the values of each shape of sample went."""

    def __init__(self) -> None:
        self._seed = np.uint64(secrets.randbits(64))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._first_steps: dict[int, int] = {}
        self._steps = array("q", (0, NO_SERIES, 0))
        """For each value of each shape: its device, series and kind. The first stands in where there is no route."""
        self._kinds: list[tuple[str, Target | None]] = [("", None)]
        self._kind_numbers: dict[tuple[str, int], int] = {}
        self._rules = array("q", (0, 0, 0))
        """For each kind: its rank, `whole_factor`, and the largest number that may be multiplied by that."""

    def unread(self, messages: Messages, reading: InputReading) -> Iterator[bytes]:
        """Reads the messages whose samples are all known. It yields the others in their turn, to be read."""
        if b'{"name":' not in messages.data:
            for reading.position, value in messages:
                yield value
            return
        counters = reading.session.samples
        if len(self._steps) // 3 + len(self._first_steps) > _STEPS_A_SERIES * counters.series + _SPARE_STEPS:
            self._start_afresh()
        cut = _cut_up(messages, reading.settings.limits.message_bytes, self._seed)
        first_sample, at, patience = cut.first_sample.tolist(), 0, 0
        while at < len(messages):
            plan, missed = self._plan(cut), 0
            for stop in plan.refused:
                while at < stop:
                    at = self._record(cut, plan, at, stop, reading)
                    if at < stop:
                        reading.position, value = messages[at]
                        yield value
                        at += 1
                if at != stop or at == len(messages):
                    continue
                shapes = cut.shapes[first_sample[at] : first_sample[at + 1]]
                known = all(map(self._first_steps.__contains__, shapes))
                # Its shapes were learnt since the plan was made. Planning again is dear, so it gets ever rarer.
                if known and plan.unseen[at] and (missed := missed + 1) > patience:
                    patience = 2 * patience + 1
                    break
                reading.position, value = messages[at]
                yield value
                if not known and _REGULAR.fullmatch(value):
                    self._learn(value, shapes, counters)
                at += 1

    def finish(self) -> None:
        """Nothing is held back."""

    def _record(self, cut: _Cut, plan: _Plan, start: int, stop: int, reading: InputReading) -> int:
        """Of these messages, as many as the series' state allows. Returns the next."""
        first = int(cut.first_sample[start])
        reached = reading.routed_counters(plan.routed, first, int(cut.first_sample[stop]))
        counts = np.bincount(plan.kinds[cut.first_value[first] : cut.first_value[reached]])
        for kind in np.flatnonzero(counts).tolist():
            if self._kinds[kind][1] is None:
                reading.unmapped(self._kinds[kind][0], int(counts[kind]))
        return start + int(np.searchsorted(cut.first_sample[start:stop], reached))

    def _plan(self, cut: _Cut) -> _Plan:
        firsts = np.fromiter(map(self._first_steps.get, cut.shapes, repeat(_UNSEEN)), np.int64, len(cut.shapes))
        sample_of = np.repeat(np.arange(len(firsts)), np.diff(cut.first_value))
        steps = (firsts - cut.first_value[:-1])[sample_of] + np.arange(len(sample_of))
        steps[(firsts < 0)[sample_of]] = 0
        devices, series, kinds = np.frombuffer(self._steps, np.int64).reshape(-1, 3).take(steps, axis=0).T.copy()
        ranks, factors, largest = np.frombuffer(self._rules, np.int64).reshape(-1, 3).take(kinds, axis=0).T.copy()
        numbers = cut.leaves[:, 0]
        # An unmapped value must be sound JSON too.
        odd = np.flatnonzero((steps > 0) & ((numbers < 0) | (numbers > largest) | (numbers == SATURATED)))
        values, doubtful = numbers * factors, firsts < 0
        values[odd], outcomes = self._convert(cut, odd, kinds[odd])
        series[odd[outcomes == _NO_READING]] = NO_SERIES
        doubtful[sample_of[odd[outcomes == _REFUSED]]] = True
        sizes, together = np.diff(cut.first_sample), np.zeros(len(firsts), np.int64)
        together[cut.first_sample[:-1][sizes > 0]] = sizes[sizes > 0]
        refused = np.flatnonzero((sizes == 0) | _in_any(doubtful, cut.first_sample))
        routed = Routed(devices[cut.first_value[:-1]], cut.times_ns, cut.first_value, together, series, ranks, values)
        unseen = _in_any(firsts == _UNSEEN, cut.first_sample)
        return _Plan(routed, kinds, [*refused.tolist(), len(sizes)], unseen.tolist())

    def _convert(self, cut: _Cut, odd: Ints, kinds: Ints) -> tuple[Ints, Ints]:
        """Values and outcomes. Each spelling, such as `"UP"`, is converted once."""
        from fabricscope.ingest.readers.formats.gnmic_scan import hash_values

        leaves = cut.leaves[odd]
        hashes = hash_values(np.frombuffer(cut.data, np.uint8), leaves, kinds, self._seed)
        _, examples, spellings = np.unique(hashes, return_index=True, return_inverse=True)
        results = [
            _outcome(cut.data[start:stop], self._kinds[kind][1])
            for (_, start, stop), kind in zip(leaves[examples].tolist(), kinds[examples].tolist(), strict=True)
        ]
        values, outcomes = np.array(results, np.int64).reshape(-1, 2)[spellings].T
        return values, outcomes

    def _learn(self, message: bytes, shapes: list[int], counters: Samples) -> None:
        """After the message was read the ordinary way, which made its series."""
        # As pairs, since a dictionary would hide a path that comes twice.
        events = _PAIRS.decode((message if message.startswith(b"[") else b"[%b]" % message).decode())
        runs = groupby(events, key=lambda event: event[1:3])
        for shape, ((_, (_, written)), run) in zip(shapes, runs, strict=True):
            if shape in self._first_steps:
                continue
            tags, paths = dict(written), [path for *_, (_, leaves) in run for path, _ in leaves]
            device = gnmi.plain_device(tags.get("source"), paths)
            route = counters.route(device, tags, paths) if device else None
            self._first_steps[shape] = len(self._steps) // 3 if route else _NO_ROUTE
            if route:
                for path, (target, series) in zip(paths, route[1], strict=True):
                    self._steps.fromlist([route[0], series, self._kind(path, target)])

    def _kind(self, path: str, target: Target | None) -> int:
        rank = target.rank if target else -1
        if (kind := self._kind_numbers.setdefault((path, rank), len(self._kinds))) == len(self._kinds):
            self._kinds.append((path, target))
            factor = whole_factor(target) if target else 1
            self._rules.extend((rank, factor, (LARGEST - 1) // factor) if 0 < factor < LARGEST else (rank, 0, -1))
        return kind


def _cut_up(messages: Messages, limit_bytes: int, seed: np.uint64) -> _Cut:
    # Numba takes a moment to load, which readers of files need not wait for.
    from fabricscope.ingest.readers.formats.gnmic_scan import LEAST_LEAF_BYTES, scan

    data, starts = messages.data, messages.starts
    stops = np.where(messages.stops - starts <= limit_bytes, messages.stops, starts)
    samples, leaves = np.empty((2, len(data) // LEAST_LEAF_BYTES + 1, 3), np.int64)
    plausible_ns = (EARLIEST_DATE_NS, latest_ns())
    first_sample = scan(np.frombuffer(data, np.uint8), starts, stops, seed, plausible_ns, samples, leaves)
    shapes, times_ns, first_value = samples[: first_sample[-1] + 1].T.copy()
    return _Cut(data, first_sample, shapes[:-1].tolist(), times_ns, first_value, leaves[: first_value[-1]])


def _in_any(of_samples: Any, first_sample: Ints) -> Any:
    """Of each message, whether it is true of any of its samples."""
    return np.diff(np.concatenate(([0], np.cumsum(of_samples)))[first_sample]) > 0


def _outcome(text: bytes, target: Target | None) -> tuple[int, int]:
    if len(text) > _LONGEST_VALUE or (given := _scalar(text)) is None:
        return 0, _REFUSED
    try:
        if target is None or (value := converted(given, target, None)) is None:
            return 0, _NO_READING
        # A counter that may be stuck depends on its last value.
        return (
            (0, _REFUSED) if converted(given, target, value) is None else (as_integer(value, target.column), _A_VALUE)
        )
    except MALFORMED:
        return 0, _REFUSED


@lru_cache(maxsize=4096)
def _scalar(text: bytes) -> Any:
    return json_text.DECODER.decode(text.decode()) if _SCALAR.fullmatch(text) else None
