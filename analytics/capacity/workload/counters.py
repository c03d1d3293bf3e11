"""Each port's rates over a stretch of time. Rows are summed up as they are read, so their number is free."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.ingest.store import Store
from fabricscope.model.keys import ABSENT, NAME
from fabricscope.model.schema import INTEGER
from fabricscope.model.tables import PORTS, QUEUES
from fabricscope.model.topology import Floats, Ints, Mask, Topology

Window = tuple[int, int]
"""The first and the last time."""


class Rates(NamedTuple):
    """What each port sent, in Gb/s; NaN where that is unknown."""

    mean: Floats
    """Over time."""
    busy: Floats
    """Over bytes: the rate at which the typical byte was sent."""
    since_ns: Floats
    until_ns: Floats
    """The time that its samples cover."""

    def otherwise(self, other: "Rates") -> "Rates":
        """Fills in what is unknown, in place."""
        unknown = np.isnan(self.mean)
        for own, others in zip(self, other, strict=True):
            np.copyto(own, others, where=unknown)
        return self


class _Sums:
    """Of the samples' intervals, times their values to the powers of 0, 1 and 2."""

    def __init__(self, n_ports: int, powers: int = 3) -> None:
        self._sums = [np.zeros(n_ports) for _ in range(powers)]

    def add(self, ports: Ints, values: Floats, weights: Floats) -> Mask:
        """Returns which were known."""
        known: Mask = ~np.isnan(values * weights)
        ports, values, weights = ports[known], values[known], weights[known]
        for total in self._sums:
            np.add.at(total, ports, weights)
            weights = weights * values
        return known

    def means(self) -> list[Floats]:
        """Over time, and then over the values themselves. They take the place of the sums."""
        sums = self._sums
        with np.errstate(invalid="ignore"):
            for power in range(len(sums) - 1, 0, -1):
                sums[power] /= sums[power - 1]
        del sums[0]
        return sums


class _Sent:
    def __init__(self, n_ports: int) -> None:
        self._sums, (self._since_ns, self._until_ns) = _Sums(n_ports), np.full((2, n_ports), np.nan)

    def add(self, ports: Ints, gbps: Floats, interval_ns: Floats, at_ns: Floats) -> None:
        known = self._sums.add(ports, gbps, interval_ns)
        np.fmin.at(self._since_ns, ports[known], (at_ns - interval_ns)[known])
        np.fmax.at(self._until_ns, ports[known], at_ns[known])

    def rates(self) -> Rates:
        mean, busy = self._sums.means()
        return Rates(mean, np.fmax(busy, mean, out=busy), self._since_ns, self._until_ns)


def sent_and_paused(store: Store, topology: Topology, window: Window) -> tuple[Rates, Floats]:
    """By the ports' counters, else by their queues'."""
    queued, paused = _of_queues(store, topology, window)
    return _of_ports(store, topology, window).otherwise(queued), paused


def _of_ports(store: Store, topology: Topology, window: Window) -> Rates:
    """A port's rates are from its own count, else from its peer's."""
    sent, received = _Sent(topology.n_ports), _Sent(topology.n_ports)
    columns = ["tx_gbps", "rx_gbps", "interval_ns", "ts_ns"]
    for ports, rows in samples(store, PORTS.name, topology, window, columns):
        tx, rx, *times = (rows[name].cast(pl.Float64).to_numpy() for name in columns)
        sent.add(ports, tx, *times)
        received.add(ports ^ 1, rx, *times)
    return sent.rates().otherwise(received.rates())


def _of_queues(store: Store, topology: Topology, window: Window) -> tuple[Rates, Floats]:
    """The rates of each port's queues together, which may leave some classes out, and the most that one was paused."""
    n = topology.n_ports
    sent, held = defaultdict[int, _Sent](partial(_Sent, n)), defaultdict[int, _Sums](partial(_Sums, n, 2))
    columns = ["gbps", "paused_fraction", "interval_ns", "ts_ns"]
    for ports, rows in samples(store, QUEUES.name, topology, window, ["queue", *columns]):
        gbps, share, interval_ns, at_ns = (rows[name].cast(pl.Float64).to_numpy() for name in columns)
        for queue in rows["queue"].unique():
            own = (rows["queue"] == queue).to_numpy()
            sent[queue].add(ports[own], gbps[own], interval_ns[own], at_ns[own])
            held[queue].add(ports[own], share[own], interval_ns[own])
    total, paused = Rates(*(np.full(n, np.nan) for _ in Rates._fields)), np.full(n, np.nan)
    for queue in sorted(sent):
        rates, paused = sent.pop(queue).rates(), np.fmax(paused, *held.pop(queue).means())
        np.add(total.mean, rates.mean, out=total.mean, where=~np.isnan(rates.mean))
        np.fmax(total.busy, rates.busy, out=total.busy)
        total.otherwise(rates)
    np.fmax(total.busy, total.mean, out=total.busy)
    return total, paused


def samples(
    store: Store, table: str, topology: Topology, window: Window, columns: list[str]
) -> Iterator[tuple[Ints, pl.DataFrame]]:
    folder = store.tables[table]
    schema = {"ts_ns": INTEGER, "device": NAME, "port": NAME} | {name: folder.table.schema[name] for name in columns}
    with folder.explained():
        for rows in folder.row_groups(folder.listing().near(*window)["path"], pl.Schema(schema)):
            yield cabled(topology, rows.filter(pl.col("ts_ns").is_between(*window)), columns)


def cabled(topology: Topology, rows: pl.DataFrame, columns: list[str]) -> tuple[Ints, pl.DataFrame]:
    """The rows of cabled ports, with the port of each."""
    ports = topology.port_ids(rows)
    return ports[ports != ABSENT], rows[columns].filter(ports != ABSENT)
