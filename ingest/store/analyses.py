"""What each `analyze` has put into a store, so that a later one can tell which rows belong with its own."""

import uuid
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict, Field

from fabricscope.ingest.store.incident_log import is_served
from fabricscope.ingest.store.store import Store
from fabricscope.model.tables import COLLECTIVES, TABLES
from fabricscope.model.units import HOUR

Span = tuple[int, int]
"""The first and last time of some rows."""

LONGEST_SILENCE_NS = HOUR
_STATE = "analysis-"


class WrongClock(BaseModel):
    """The store has a device's rows as they came, so what was found of its clock is kept beside them."""

    table: str
    device: str
    ahead_ns: int
    span: Span
    """Of its stamps. The spans of one clock do not overlap."""
    repeated: dict[int, int] = {}
    """The stamps that it gave on passing through that span again, each with how far ahead it was then."""


class Analysed(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    spans: list[Span] = []
    untimed: bool = False
    """It had collectives without a time."""
    from_text: bool = False
    """Its names may be matched to a topology by their likeness, which those in Parquet are not."""
    interval_ns: int = 0
    """Between the samples of its slower counters; 0 if none was sampled twice."""
    devices: set[str] = set()
    """Those that reported counters."""
    jobs: set[str] = set()
    probers: set[str] = set()
    loggers: set[str] = set()
    """The devices that its events are from. An empty name stands for events that name none."""
    hosts: set[str] = set()
    """Where its ranks ran."""
    clocks: list[WrongClock] = []

    @property
    def senders(self) -> set[str]:
        """Empty if it is from a release that kept no such record."""
        return self.devices | self.jobs | self.probers | self.loggers


def joined(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that no long silence separates as one."""
    found: list[Span] = []
    for first_ns, last_ns in sorted(spans):
        if found and first_ns - found[-1][1] <= LONGEST_SILENCE_NS:
            found[-1] = found[-1][0], max(found[-1][1], last_ns)
        else:
            found.append((first_ns, last_ns))
    return found


def analyses(store: Store) -> list[Analysed]:
    return store.load_all(_STATE, Analysed)


def record_analysis(store: Store, analysed: Analysed) -> None:
    store.save(_STATE + analysed.id, analysed)


def record_earlier_rows(store: Store) -> None:
    """Call it before adding rows: those that `analyze` stored without leaving a record get one."""
    if analyses(store) or is_served(store):
        return
    spans: list[Span] = []
    for name, table in TABLES.items():
        if table.time:
            spans += store.tables[name].files().select(f"min.{table.time}", f"max.{table.time}").drop_nulls().rows()
    for span in joined(spans):
        record_analysis(store, Analysed(spans=[span]))
    if store.tables[COLLECTIVES.name].listing().nulls("start_ns"):
        record_analysis(store, Analysed(untimed=True))
