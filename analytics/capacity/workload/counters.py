"""Each port's rates and state over a stretch of time. Rows are summed up as they are read, so their number is free."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.outlook import LinkNews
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

    def otherwise(self, other: "Rates") -> "Rates":
        """Fills in what is unknown, in place."""
        unknown = np.isnan(self.mean)
        for own, others in zip(self, other, strict=True):
            np.copyto(own, others, where=unknown)
        return self


class LinkStates(NamedTuple):
    gbps: Floats
    """The slower of what its ends last reported, else nominal."""
    down: Mask
    """At the end."""
    seen_up: Mask
    """Whether no end that reports was down all the time."""


class _Sums:
    """Of the samples' intervals, times their values to the powers of 0, 1 and 2."""

    def __init__(self, n_ports: int, powers: int = 3) -> None:
        self._sums = [np.zeros(n_ports) for _ in range(powers)]

    def add(self, ports: Ints, values: Floats, weights: Floats) -> None:
        known = ~np.isnan(values * weights)
        ports, values, weights = ports[known], values[known], weights[known]
        for total in self._sums:
            np.add.at(total, ports, weights)
            weights = weights * values

    def means(self) -> list[Floats]:
        """Over time, and then over the values themselves. They take the place of the sums."""
        sums = self._sums
        with np.errstate(invalid="ignore"):
            for power in range(len(sums) - 1, 0, -1):
                sums[power] /= sums[power - 1]
        del sums[0]
        return sums

    def rates(self) -> Rates:
        mean, busy = self.means()
        return Rates(mean, np.fmax(busy, mean, out=busy))


class _Latest:
    """The newest value that each port gave."""

    def __init__(self, n_ports: int) -> None:
        self.values, self._at_ns = np.full(n_ports, np.nan), np.zeros(n_ports, np.int64)

    def add(self, ports: Ints, values: Floats, at_ns: Ints) -> None:
        known = ~np.isnan(values)
        np.maximum.at(self._at_ns, ports[known], at_ns[known])
        newest = known & (at_ns == self._at_ns[ports])
        self.values[ports[newest]] = values[newest]


def of_ports(
    store: Store, topology: Topology, window: Window, news: Sequence[LinkNews] = ()
) -> tuple[Rates, LinkStates]:
    """A port's rates are from its own count, else from its peer's.

    `news` is later than the window, or older than it and still true, and so stands over what ports said in it.
    """
    n = topology.n_ports
    sent, received, up, speed, ever_up = _Sums(n), _Sums(n), _Latest(n), _Latest(n), np.zeros(n, np.bool_)
    columns = ["tx_gbps", "rx_gbps", "interval_ns", "up", "speed_gbps"]
    for ports, rows in samples(store, PORTS.name, topology, window, ["ts_ns", *columns]):
        tx, rx, interval_ns, is_up, gbps = (rows[name].cast(pl.Float64).to_numpy() for name in columns)
        sent.add(ports, tx, interval_ns)
        received.add(ports ^ 1, rx, interval_ns)
        up.add(ports, is_up, rows["ts_ns"].to_numpy())
        speed.add(ports, np.where(gbps > 0, gbps, np.nan), rows["ts_ns"].to_numpy())
        ever_up[ports[is_up == 1]] = True
    gbps = np.fmin(np.fmin(speed.values[::2], speed.values[1::2]), topology.speed_gbps[::2])
    down, never_up = up.values == 0, (up.values == 0) & ~ever_up
    states = LinkStates(gbps, down[::2] | down[1::2], ~(never_up[::2] | never_up[1::2]))
    _tell(states, topology, news)
    return sent.rates().otherwise(received.rates()), states


def _tell(states: LinkStates, topology: Topology, news: Sequence[LinkNews]) -> None:
    told = pl.DataFrame(news, {"device": pl.String, "port": pl.String, "gbps": pl.Float64}, orient="row")
    ports = topology.port_ids(told)
    links, runs_at = ports[ports != ABSENT] >> 1, told["gbps"].to_numpy()[ports != ABSENT]
    states.down[links] = False
    states.down[links[runs_at == 0]] = True
    np.fmin.at(states.gbps, links[runs_at > 0], runs_at[runs_at > 0])


def of_queues(store: Store, topology: Topology, window: Window) -> tuple[Rates, Floats]:
    """The rates of each port's queues together, which may leave some classes out, and the most that one was paused."""
    n = topology.n_ports
    sent, held = defaultdict[int, _Sums](partial(_Sums, n)), defaultdict[int, _Sums](partial(_Sums, n, 2))
    columns = ["gbps", "paused_fraction", "interval_ns"]
    for ports, rows in samples(store, QUEUES.name, topology, window, ["queue", *columns]):
        gbps, share, interval_ns = (rows[name].cast(pl.Float64).to_numpy() for name in columns)
        for queue in rows["queue"].unique():
            own = (rows["queue"] == queue).to_numpy()
            sent[queue].add(ports[own], gbps[own], interval_ns[own])
            held[queue].add(ports[own], share[own], interval_ns[own])
    mean, busy, paused = (np.full(n, np.nan) for _ in range(3))
    for queue in sorted(sent):
        rates, paused = sent.pop(queue).rates(), np.fmax(paused, *held.pop(queue).means())
        mean, busy = np.fmax(mean + rates.mean, np.fmax(mean, rates.mean)), np.fmax(busy, rates.busy)
    return Rates(mean, np.fmax(busy, mean)), paused


def samples(
    store: Store, table: str, topology: Topology, window: Window, columns: list[str]
) -> Iterator[tuple[Ints, pl.DataFrame]]:
    """The rows of cabled ports, with the port of each."""
    folder = store.tables[table]
    schema = {"ts_ns": INTEGER, "device": NAME, "port": NAME} | {name: folder.table.schema[name] for name in columns}
    with folder.explained():
        for rows in folder.row_groups(folder.listing().near(*window)["path"], pl.Schema(schema)):
            inside = rows.filter(pl.col("ts_ns").is_between(*window))
            ports = topology.port_ids(inside)
            yield ports[ports != ABSENT], inside[columns].filter(ports != ABSENT)
