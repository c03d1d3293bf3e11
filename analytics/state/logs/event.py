"""A row of `events` as detectors take it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from fabricscope.model.schema import Batch
from fabricscope.model.tables import EVENTS
from fabricscope.model.topology import Ints
from fabricscope.model.units import MINUTE

_ROUTINE = ("step", "call", "joined", "address", "member")
_ROUTINE_EVERY_NS = 10 * MINUTE


class Event(NamedTuple):
    ts_ns: int
    kind: str
    source: str | None
    device: str | None
    port: str | None
    pci: str | None
    gpu: int | None
    pid: int | None
    job: str | None
    attempt: int | None
    rank: int | None
    peer: str | None
    code: int | None
    message: str | None
    communicator: str | None
    group_rank: int | None
    n_ranks: int | None
    op: str | None
    seq: int | None
    completed: int | None
    elements: int | None
    step: int | None
    duration_ns: int | None

    @property
    def process(self) -> tuple[str | None, int | None]:
        return self.device, self.pid


def events_in(rows: Batch, *kinds: str) -> Iterator[Event]:
    """Those of some kinds, or all."""
    if (frame := rows.get(EVENTS.name)) is None:
        return iter(())
    frame = frame.filter(frame["kind"].is_in(kinds)) if kinds else frame
    return map(Event._make, frame[list(Event._fields)].iter_rows())


def due_times(events: pl.DataFrame, times: Ints) -> Ints:
    """When detectors are to see each event. Routine ones wait for the next that is not, or a month's steps would
    each take a snapshot."""
    order = np.argsort(times, kind="stable")
    ordered, routine = times[order], events["kind"].is_in(_ROUTINE).to_numpy()[order]
    latest = np.minimum(-(-ordered // _ROUTINE_EVERY_NS) * _ROUTINE_EVERY_NS, ordered[-1])
    due = np.empty_like(times)
    due[order] = np.minimum.accumulate(np.where(routine, latest, ordered)[::-1])[::-1]
    return due
