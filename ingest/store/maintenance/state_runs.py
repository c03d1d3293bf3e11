"""Turns samples of ports into the runs in which each port said the same of its state, or of its speed.

Only a run's ends are kept. So if another value turns up later for a time inside one, it holds until that run's end.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS
from fabricscope.model.keys import NAME, KeyIndex, extended
from fabricscope.model.schema import INTEGER
from fabricscope.model.topology import Floats, Ints

STATES, ENDS = ("up", "speed_gbps"), ("first_ns", "last_ns")


class Runs:
    def __init__(self) -> None:
        self._index, self._names = KeyIndex(), [pl.DataFrame(schema={"device": NAME, "port": NAME})]
        self._states = {name: _Said() for name in STATES}

    def add(self, rows: pl.DataFrame) -> None:
        rows = rows.filter(pl.any_horizontal(pl.col(STATES).is_not_null()))
        ports, firsts = self._index.admit(names := rows["device", "port"])
        self._names.append(names[firsts])
        for name, said in self._states.items():
            said.add(len(self._index), ports, rows["ts_ns"].to_numpy(), rows[name].cast(pl.Float64).to_numpy())

    def rows(self, expired_ns: int) -> Iterable[pl.DataFrame]:
        """Of `port_states`."""
        names = pl.concat(self._names, rechunk=True)
        for name, said in self._states.items():
            for runs in said.runs(expired_ns).iter_slices(ROW_GROUP_ROWS):
                yield names[runs["id"]].hstack(runs.select(*ENDS, pl.col("value").alias(name)))


class _Said:
    """Of one state. Most ports always say the same, so the times of that `usual` value are kept apart, in arrays."""

    def __init__(self) -> None:
        self._usual, self._varies = np.empty(0), np.empty(0, np.bool_)
        self._first_ns, self._last_ns, self._met_ns = (np.empty(0, np.int64) for _ in range(3))
        """`_met_ns` is where the new samples begin, since older runs are added after them."""
        self._varied = [pl.DataFrame(schema={"id": INTEGER, "ts_ns": INTEGER, "value": pl.Float64})]

    def add(self, n_ports: int, ports: Ints, at_ns: Ints, values: Floats) -> None:
        self._usual, self._varies = extended(self._usual, n_ports, np.nan), extended(self._varies, n_ports, False)
        self._first_ns, self._met_ns = (extended(one, n_ports, AFTER_ALL) for one in (self._first_ns, self._met_ns))
        self._last_ns = extended(self._last_ns, n_ports, BEFORE_ALL)
        told = ~np.isnan(values)
        ports, at_ns, values = ports[told], at_ns[told], values[told]
        new = np.isnan(self._usual[ports])
        self._usual[ports[new]] = values[new]
        np.minimum.at(self._met_ns, ports[new], at_ns[new])
        self._varies[ports[values != self._usual[ports]]] = True
        odd = self._varies[ports]
        self._varied.append(pl.DataFrame({"id": ports[odd], "ts_ns": at_ns[odd], "value": values[odd]}))
        np.minimum.at(self._first_ns, ports[~odd], at_ns[~odd])
        np.maximum.at(self._last_ns, ports[~odd], at_ns[~odd])

    def runs(self, expired_ns: int) -> pl.DataFrame:
        """Without those that were superseded before the oldest sample."""
        port, time = pl.col("id"), pl.col("ts_ns")
        steady, others = (np.flatnonzero((self._last_ns > BEFORE_ALL) & one) for one in (~self._varies, self._varies))
        times = (self._first_ns, self._met_ns, self._last_ns)
        usual = (pl.DataFrame({"id": others, "ts_ns": one[others], "value": self._usual[others]}) for one in times)
        said = pl.concat([*self._varied, *usual]).sort(port, time)
        varied = said.group_by(run=pl.struct(port, "value").rle_id(), maintain_order=True).agg(
            port.first(), first_ns=time.first(), last_ns=time.last(), value=pl.first("value")
        )
        superseded = port.eq_missing(port.shift(-1)) & (pl.col("first_ns").shift(-1) < expired_ns)
        whole = pl.DataFrame({"first_ns": self._first_ns, "last_ns": self._last_ns, "value": self._usual})[steady]
        return pl.concat([whole.insert_column(0, pl.Series("id", steady)), varied.drop("run").filter(~superseded)])
