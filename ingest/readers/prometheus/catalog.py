"""Remembers where each series' samples go, so that its labels are looked at once."""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fabricscope.ingest.readers.metrics.paths import Target, queue_number
from fabricscope.ingest.readers.prometheus.exporters import Exporters, Labels, Named
from fabricscope.ingest.readers.prometheus.facts import STAND_IN, Facts, is_fact
from fabricscope.ingest.readers.prometheus.matrix import Matrix, parsed_labels
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.schedulers.pods import POD_METRICS
from fabricscope.ingest.readers.source import LimitError
from fabricscope.model.schema import Table
from fabricscope.model.tables import GPUS
from fabricscope.model.topology import Ints

UNUSED = -1


class Rendering(NamedTuple):
    """How a series' samples become values."""

    target: Target
    text: str | None
    true_at: int


class Places(NamedTuple):
    """By series. A cell is one column of one port. A feed is one counter that goes into a cell."""

    rendering: Ints
    key: Ints
    """Among the keys of its table."""
    cell: Ints
    feed: Ints
    rank: Ints
    """Of the feeds of a cell, only those with the lowest are used."""


class Catalog:
    def __init__(self, exporters: Exporters, facts: Facts) -> None:
        self._exporters, self._facts = exporters, facts
        self._ids: dict[str, dict[bytes, int]] = {}
        self._places = array("q")
        self._order: list[tuple[int, str, bytes]] = []
        self._preference = np.empty(0, np.int64)
        self._renderings: dict[tuple[Any, ...], int] = {}
        self._keys: dict[str, dict[tuple[Any, ...], int]] = {}
        self._key_frames: dict[str, pl.DataFrame] = {}
        self._cells: dict[tuple[int, str], int] = {}
        self._feeds: dict[tuple[Any, ...], int] = {}
        self._sum_ranks: dict[tuple[str, str], int] = {}
        self.renderings: list[Rendering] = []
        self.pods: dict[int, Labels] = {}
        """The series of kube-state-metrics."""
        self.with_twins: set[int] = set()
        """The series whose label is a reading too. That has the next id."""
        self.programs: set[str] = set()

    def __len__(self) -> int:
        return len(self._order)

    @property
    def places(self) -> Places:
        return Places(*np.array(self._places, np.int64).reshape(-1, len(Places._fields)).T.copy())

    def labels(self, series: int) -> dict[str, str]:
        return parsed_labels(self._order[series][2])

    def keys(self, table: Table) -> pl.DataFrame:
        keys, known = self._keys[table.name], self._key_frames.get(table.name)
        if known is None or known.height < len(keys):
            schema = {name: table.schema[name] for name in table.series_keys}
            self._key_frames[table.name] = pl.DataFrame(list(keys), schema, orient="row")
        return self._key_frames[table.name]

    def preference(self) -> Ints:
        """By series, in an order that does not depend on which was seen first."""
        if len(self._preference) < len(self):
            self._preference = np.argsort(sorted(range(len(self)), key=self._order.__getitem__))
        return self._preference

    def unknown(self, matrices: Sequence[Matrix]) -> dict[tuple[str, bytes], Labels]:
        return {
            (matrix.origin, text): parsed_labels(text)
            for matrix in matrices
            for known in [self._ids.setdefault(matrix.origin, {})]
            for text in matrix.labels
            if text not in known
        }

    def add(self, series: dict[tuple[str, bytes], Labels], reading: InputReading) -> None:
        if len(self) + len(series) > (limit := reading.settings.limits.series):
            raise LimitError(f"there are more than {limit:,} series", "series")
        unmapped = Counter[str]()
        for (origin, text), labels in series.items():
            metric, place = labels["__name__"], None
            if metric in POD_METRICS:
                self.pods[len(self)] = labels
            elif named := self._exporters.name(labels):
                place = self._place(named, labels, reading)
            elif not is_fact(metric):
                unmapped[metric] += 1
            self._ids[origin][text] = len(self)
            second = place and self._exporters.name_beside(labels)
            if second:
                self.with_twins.add(len(self))
            for each in (place, self._place(second, labels, reading)) if second else (place,):
                self._places.extend(each or [UNUSED] * len(Places._fields))
                # Where a longer name ends like a known one, it is some other counter.
                self._order.append((len(metric), origin, text))
        for metric, count in unmapped.items():
            reading.unmapped(metric, count)

    def ids(self, matrix: Matrix) -> Ints:
        return np.fromiter(map(self._ids[matrix.origin].__getitem__, matrix.labels), np.int64, len(matrix.labels))

    def _place(self, named: Named, labels: Labels, reading: InputReading) -> tuple[int, ...] | None:
        target, rule = named.target, named.target.rule
        if (key := self._key(named, labels, reading)) is None:
            return None
        self.programs.add(named.program)
        if (number := _number(self._renderings, (target.rank, named.text, named.true_at))) == len(self.renderings):
            self.renderings.append(Rendering(target, named.text, named.true_at))
        row = _number(self._keys.setdefault(target.table.name, {}), key)
        cell = _number(self._cells, (row, rule.column))
        feed = _number(self._feeds, (cell, target.rank, *map(named.tags.get, target.instance_tags)))
        # Counters are summed only with those of their own source, or two exporters would count each loss twice.
        source = rule.column, rule.path.rpartition("/")[0]
        return number, row, cell, feed, self._sum_ranks.setdefault(source, target.rank) if rule.add else target.rank

    def _key(self, named: Named, labels: Labels, reading: InputReading) -> tuple[Any, ...] | None:
        target, tags = named.target, named.tags
        if not (given := named.device or labels.get(STAND_IN)) and reading.path is None:
            reading.unmapped(f"{labels['__name__']} (no label names its device)")
            return None
        device = self._facts.device(reading.detail("device", given))
        part = tags[target.port_tag]
        if target.table is GPUS:
            if part.isdecimal() and len(part) < 6:
                return device, int(part)
            reading.unmapped(f"gpu {part}")
            return None
        if target.queue_tag is None and target.queue is None:
            return device, self._facts.port(device, part)
        spelled = tags[target.queue_tag] if target.queue_tag else str(target.queue)
        if (queue := queue_number(spelled, reading.settings.aliases)) is None:
            reading.unmapped(f"queue {spelled} (give its number in readers.aliases.queues)")
            return None
        return device, self._facts.port(device, part), queue


def _number(numbers: dict[Any, int], key: Any) -> int:
    return numbers.setdefault(key, len(numbers))
