"""Turns samples of ports into the runs in which each port said the same of its state, or of its speed.

Only a run's ends are kept. If another value turns up for a time inside one, its samples must be added again.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.store.delta.data_files import ROW_GROUP_ROWS
from fabricscope.model.keys import NAME, KeyIndex, extended
from fabricscope.model.schema import INTEGER
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.topology import Floats, Ints, Mask

ENDS = ("first_ns", "last_ns")


class Runs:
    """Takes samples, then `meet`s all the earlier runs, and then `keep`s them."""

    def __init__(self) -> None:
        self._index, self._names = KeyIndex(), [pl.DataFrame(schema={"device": NAME, "port": NAME})]
        self._states = {name: _Said() for name in LINK_STATE}

    def add(self, samples: pl.DataFrame) -> None:
        for said, told in self._told(samples, ["ts_ns"]):
            said.add(told.with_columns(first_ns="ts_ns", last_ns="ts_ns"))

    def meet(self, earlier: pl.DataFrame) -> None:
        for said, told in self._told(earlier, []):
            said.meet(told["id"].to_numpy(), told["value"].to_numpy())

    def keep(self, earlier: pl.DataFrame) -> None:
        for said, told in self._told(earlier, ENDS):
            said.add(told)

    def interrupted(self) -> pl.DataFrame:
        """The `device`, `port` and ends of the runs that have another value inside them."""
        found = pl.concat(said.interrupted() for said in self._states.values())
        return pl.concat(self._names)[found["id"]].hstack(found.drop("id"))

    def rows(self, expired_ns: int) -> Iterable[pl.DataFrame]:
        """Of `port_states`."""
        names = pl.concat(self._names, rechunk=True)
        for name, said in self._states.items():
            for runs in said.runs(expired_ns).iter_slices(ROW_GROUP_ROWS):
                yield names[runs["id"]].hstack(runs.select(*ENDS, pl.col("value").alias(name)))

    def _told(self, rows: pl.DataFrame, times: Iterable[str]) -> Iterable[tuple["_Said", pl.DataFrame]]:
        rows = rows.filter(pl.any_horizontal(pl.col(LINK_STATE).is_not_null()))
        ports, firsts = self._index.admit(names := rows["device", "port"])
        self._names.append(names[firsts])
        for name, said in self._states.items():
            said.grow(len(self._index))
            told = rows.select(*times, id=pl.Series(ports, dtype=INTEGER), value=pl.col(name).cast(pl.Float64))
            yield said, told.filter(pl.col("value").is_not_nan())


class _Said:
    """Of one state. Most ports always say the same, so the run of that `usual` value is kept apart, in arrays."""

    def __init__(self) -> None:
        self._usual, self._varies = np.empty(0), np.empty(0, np.bool_)
        self._first_ns, self._last_ns = np.empty(0, np.int64), np.empty(0, np.int64)
        self._varied = [pl.DataFrame(schema=dict.fromkeys(("id", *ENDS), INTEGER) | {"value": pl.Float64})]

    def grow(self, n_ports: int) -> None:
        self._usual, self._varies = extended(self._usual, n_ports, np.nan), extended(self._varies, n_ports, False)
        self._first_ns = extended(self._first_ns, n_ports, AFTER_ALL)
        self._last_ns = extended(self._last_ns, n_ports, BEFORE_ALL)

    def meet(self, ports: Ints, values: Floats) -> None:
        new = np.isnan(self._usual[ports])
        self._usual[ports[new]] = values[new]
        self._varies[ports[values != self._usual[ports]]] = True

    def add(self, runs: pl.DataFrame) -> None:
        self.meet(ports := runs["id"].to_numpy(), runs["value"].to_numpy())
        odd = self._varies[ports]
        self._varied.append(runs["id", *ENDS, "value"].filter(odd))
        np.minimum.at(self._first_ns, ports[~odd], runs["first_ns"].to_numpy()[~odd])
        np.maximum.at(self._last_ns, ports[~odd], runs["last_ns"].to_numpy()[~odd])

    def interrupted(self) -> pl.DataFrame:
        """The times in which runs with different values overlap."""
        runs = self._of_varying().sort("id", "first_ns", "last_ns")
        reach = pl.col("last_ns").cum_max().over("id")
        blocks = runs.with_columns(block=(pl.col("first_ns") >= reach.shift()).or_(pl.col("id").is_first_distinct()))
        overlapping = blocks.group_by("id", pl.col("block").cum_sum()).agg(
            pl.min("first_ns"), pl.max("last_ns"), values=pl.n_unique("value")
        )
        return overlapping.filter(pl.col("values") > 1)["id", *ENDS]

    def runs(self, expired_ns: int) -> pl.DataFrame:
        """Without those that were superseded before the oldest sample."""
        port, time = pl.col("id"), pl.col("ts_ns")
        said = self._of_varying().unpivot(ENDS, index=["id", "value"], value_name="ts_ns").sort(port, time, "value")
        varied = said.group_by(run=pl.struct(port, "value").rle_id(), maintain_order=True).agg(
            port.first(), first_ns=time.first(), last_ns=time.last(), value=pl.first("value")
        )
        superseded = port.eq_missing(port.shift(-1)) & (pl.col("first_ns").shift(-1) < expired_ns)
        return pl.concat([self._usual_runs(~self._varies), varied.drop("run").filter(~superseded)])

    def _of_varying(self) -> pl.DataFrame:
        return pl.concat([*self._varied, self._usual_runs(self._varies)])

    def _usual_runs(self, chosen: Mask) -> pl.DataFrame:
        ports = np.flatnonzero(chosen & (self._last_ns > BEFORE_ALL))
        columns = {"first_ns": self._first_ns, "last_ns": self._last_ns, "value": self._usual}
        return pl.DataFrame({"id": ports} | {name: one[ports] for name, one in columns.items()})
