"""What the logs of each job have said, since it last started or took a step."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.state.logs.members import MOST_RANKS, Members, Process, members_of
from fabricscope.model.schema import Batch
from fabricscope.model.units import HOUR, SECOND

FAILURES = (
    *("timeout", "progress", "watchdog_stuck", "peer_lost", "completion_error", "no_route", "size_mismatch"),
    *("crash", "exit", "unresponsive"),
)
_KEPT_JOBS, _KEPT_FAILURES, _KEPT_CALLS = 2000, 500_000, 16
# Ranks' lines are this far out of step, so an earlier step or start is no recovery.
_OUT_OF_STEP_NS = 10 * SECOND
# A job that has died says nothing more.
_GIVEN_UP_NS = HOUR


@dataclass
class RasReport:
    ts_ns: int
    counts: dict[tuple[Any, ...], Event] = field(default_factory=dict)
    """By communicator, op and rank within it."""

    def is_like(self, other: "RasReport") -> bool:
        return self.counts.keys() == other.counts.keys() and all(
            one.seq == other.counts[key].seq for key, one in self.counts.items()
        )


@dataclass
class JobLog:
    name: str
    attempt: int = 0
    size: int | None = None
    """Of its largest communicator."""
    highest_rank: int = -1
    joined: dict[Process, Event] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)
    """The host of each."""
    failures: dict[tuple[Any, ...], Event] = field(default_factory=dict)
    """The first of each sort, in order."""
    calls: dict[tuple[Any, ...], deque[Event]] = field(default_factory=dict)
    """The latest of each process in each communicator."""
    reports: deque[RasReport] = field(default_factory=lambda: deque(maxlen=8))
    abridged: bool = False
    """Lines that several ranks wrote were shown only once."""
    failed_ns: int = 0
    """Its latest failure."""
    heard_ns: int = 0
    arrived_ns: int = 0
    """When its latest line came, which is later than it says if its zone was not known."""
    revision: int = 0

    def members(self) -> Members:
        others = [*self.failures.values(), *(calls[-1] for calls in self.calls.values())]
        others += self.reports[-1].counts.values() if self.reports else ()
        return members_of(
            self.joined.values(), others, self.size if (self.size or 0) > self.highest_rank else None, self.addresses
        )

    def hosts(self) -> set[str]:
        """All that its lines name."""
        named = {one.device for one in (*self.joined.values(), *self.failures.values()) if one.device}
        return {self.addresses.get(name, name) for name in named}.union(self.addresses.values())

    def add(self, event: Event) -> None:
        if (attempt := event.attempt) is not None and attempt != self.attempt:
            if attempt < self.attempt:
                return
            self.attempt, self.size, self.highest_rank = attempt, None, -1
            self.forget()
        kind, self.heard_ns = event.kind, max(self.heard_ns, event.ts_ns)
        goes_on = kind == "step" or (kind == "joined" and event.source != "ras")
        if goes_on:
            self.ran_at(event.ts_ns)
        if kind == "step":
            return
        self.revision += 1
        if event.n_ranks and event.n_ranks <= MOST_RANKS:
            self.size = max(self.size or 0, event.n_ranks)
        if event.rank is not None and event.rank < MOST_RANKS:
            self.highest_rank = max(self.highest_rank, event.rank)
        if kind == "report" or (kind == "progress" and event.source == "ras"):
            self._add_count(event)
        elif kind == "joined" and event.pid is not None:
            self._add_member(event)
        elif kind == "address" and event.peer and event.device:
            self.addresses[event.peer] = event.device
        elif kind == "call":
            owner = event.communicator, event.process, event.group_rank
            self.calls.setdefault(owner, deque(maxlen=_KEPT_CALLS)).append(event)
        elif kind in FAILURES and len(self.failures) < _KEPT_FAILURES:
            who = event.process, event.rank, event.group_rank
            self.failures.setdefault((kind, who, event.communicator, event.seq, event.peer, event.code), event)
            self.failed_ns = max(self.failed_ns, event.ts_ns)
        self.abridged |= kind == "abridged"

    def ran_at(self, time_ns: int) -> None:
        """Whatever went wrong before that is over."""
        troubled_ns = max(self.failed_ns, self.reports[-1].ts_ns if self.reports else 0)
        if (self.failures or self.reports) and time_ns > troubled_ns + _OUT_OF_STEP_NS:
            self.forget()

    def forget(self) -> None:
        """It runs again, or is long gone."""
        self.failures, self.calls, self.revision = {}, {}, self.revision + 1
        self.reports.clear()

    def _add_member(self, event: Event) -> None:
        known = self.joined.get(event.process)
        if known is None or (event.n_ranks or 0) > (known.n_ranks or 0):
            self.joined[event.process] = event
        # Those of earlier starts.
        if len(self.joined) > 4 * max(self.size or 0, 1000):
            del self.joined[next(iter(self.joined))]

    def _add_count(self, event: Event) -> None:
        if not self.reports or event.ts_ns > self.reports[-1].ts_ns:
            self.reports.append(RasReport(event.ts_ns))
            # Whoever still does not answer is in the new report too.
            self.failures = {key: one for key, one in self.failures.items() if one.kind != "unresponsive"}
        if event.kind == "progress" and event.seq is not None:
            self.reports[-1].counts[event.communicator, event.op, event.group_rank] = event


class JobLogs:
    def __init__(self) -> None:
        self.by_name: dict[str, JobLog] = {}
        """The one that was heard from last is last."""
        self.troubled: dict[str, JobLog] = {}
        """Those with anything to judge."""
        self._taken: Batch | None = None

    def follow(self, rows: Batch, now_ns: int) -> "JobLogs":
        """Each detector calls it, and a snapshot's rows are taken once."""
        if rows is self._taken:
            return self
        self._taken = rows
        for event in events_in(rows):
            if event.job is not None:
                log = self.by_name[event.job] = (
                    self.by_name.pop(event.job) if event.job in self.by_name else JobLog(event.job)
                )
                log.add(event)
                self.troubled[event.job], log.arrived_ns = log, now_ns
        while len(self.by_name) > _KEPT_JOBS:
            self.troubled.pop(self.by_name.pop(next(iter(self.by_name))).name, None)
        for log in self.troubled.values():
            if now_ns - log.arrived_ns > _GIVEN_UP_NS:
                log.forget()
        self.troubled = {name: log for name, log in self.troubled.items() if log.failures or log.calls or log.reports}
        return self
