"""When and where one job ran, and what it reported, by its scheduler, its logs and its timings."""

from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from fabricscope.analytics.sql.window import Window, extent
from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.state.logs.job_logs import JobLog
from fabricscope.analytics.state.logs.members import Members
from fabricscope.analytics.views.fabric_map import link_ends, peers_of
from fabricscope.analytics.why.records import Records, overlapping
from fabricscope.model.tables import COMPUTE, DEVICES, DUMP, EVENTS, JOBS, LINKS, PLACEMENT
from fabricscope.model.topology import Topology, without_domain

_ALARMS = ("timeout", "watchdog_stuck", "completion_error", "size_mismatch", "crash", "unresponsive")
_ENDED_BY_LAUNCHER = (0, 130, 143)


class Timings(NamedTuple):
    first_ns: int | None
    last_ns: int | None
    ranks: int
    collectives: int
    """Finished ones, of the rank with the most."""
    steps: int
    """With a compute time."""


class Seat(NamedTuple):
    host: str
    gpu: int | None = None


def is_alarm(event: Event) -> bool:
    """NCCL also warns of closed connections when a job ends well."""
    if event.kind == "exit":
        return event.code not in _ENDED_BY_LAUNCHER
    return event.kind in _ALARMS or (event.kind == "peer_lost" and event.source != "nccl")


class Run:
    """Without a name it is no job, and has no rows."""

    def __init__(self, records: Records, name: str | None) -> None:
        self.records, self.name = records, name
        self.starts, self._placed = (
            records.during(table.name).filter(pl.col("job").eq_missing(name)).sort("start_ns")
            for table in (JOBS, PLACEMENT)
        )
        rows = records.query("FROM events WHERE job = $job AND kind <> 'step'", job=name or "")
        self.events = list(
            events_in({EVENTS.name: rows.unique(maintain_order=True).sort("ts_ns", maintain_order=True)})
        )
        self.alarms = list(filter(is_alarm, self.events))
        self.steps = records.query(
            """SELECT min(ts_ns) AS ts_ns, step, max(duration_ns) AS duration_ns
               FROM events WHERE job = $job AND kind = 'step' GROUP BY attempt, step""",
            job=name or "",
        )
        self.steps = self.steps.unique().sort("ts_ns", "step")
        self._ranks = records.query(
            f"""SELECT rank, host, min(start_ns) AS start_ns, max(start_ns + coalesce(duration_ns, 0)) AS end_ns,
                       count(duration_ns) FILTER (op NOT IN ('{COMPUTE}', '{DUMP}')) AS collectives,
                       count(duration_ns) FILTER (op = '{COMPUTE}') AS steps
                FROM collectives WHERE job = $job GROUP BY rank, host""",
            job=name or "",
        )

    @cached_property
    def timings(self) -> Timings:
        times, counts = (pl.min("start_ns"), pl.max("end_ns")), pl.max("collectives", "steps").fill_null(0)
        return Timings(*self._ranks.select(*times, pl.n_unique("rank"), counts).row(0))

    @property
    def state(self) -> str | None:
        """Of its latest start, in the scheduler's words."""
        return self.starts["state"][-1] if self.starts.height else None

    @cached_property
    def heard_ns(self) -> int | None:
        """When it last finished a step or a collective."""
        return max(filter(None, [self.timings.last_ns, *self.steps["ts_ns"].tail(1)]), default=None)

    @cached_property
    def span(self) -> Window | None:
        """None if nothing says when it ran. One that has not ended runs to the end of the data."""
        listed = self.starts if self.starts.height else self._placed
        times = [*(one.ts_ns for one in self.events), *self.steps["ts_ns"], *self.timings[:2]]
        goes_on = listed["end_ns"].has_nulls() and (self.starts.height or not any(times))
        if goes_on:
            ends = [whole for whole in map(extent, self.records.stores) if whole.end_ns]
            times += [one.end_ns for one in ends] + [one.start_ns for one in ends if listed["start_ns"].has_nulls()]
        if not (known := [ns for ns in (*times, *listed["start_ns"], *listed["end_ns"]) if ns]):
            return None
        asked = self.records.window
        return Window(max(min(known), asked.start_ns), min(max(known), asked.end_ns))

    def seats(self, at_ns: int) -> dict[int, Seat]:
        """Where each rank was then, as a job that is started again moves. A scheduler's guess at ranks is none."""
        placed = pl.concat(
            rows.select("rank", "host", "start_ns", "end_ns")
            for rows in (self._placed.filter(~pl.col("assumed").fill_null(False)), self._ranks)
        )
        begun = placed.drop_nulls("host").filter((pl.col("start_ns") <= at_ns).fill_null(True)).sort("start_ns")
        seats = {rank: Seat(host) for rank, host in begun["rank", "host"].iter_rows()}
        members = self.members(at_ns)
        return seats | {rank: Seat(host, members.gpus.get(rank)) for rank, host in members.hosts.items()}

    def members(self, at_ns: int) -> Members:
        """As its log had them then."""
        log = JobLog(self.name or "")
        for event in takewhile(lambda one: one.ts_ns <= at_ns, self.events):
            log.add(event)
        return log.members()

    def hosts(self, window: Window | None = None) -> set[str]:
        """Those that it had in that time, or ever."""
        placed = overlapping(self._placed, window) if window else self._placed
        return self._reporting_hosts.union(map(self.host_of, placed["host"].drop_nulls().unique()))

    @cached_property
    def _reporting_hosts(self) -> set[str]:
        # RAS knows a host only by its address.
        logged = (one.device for one in self.events if one.source != "ras")
        return {self.host_of(name) for name in {*self._ranks["host"], *logged} if name}

    def host_of(self, device: str) -> str:
        """The server that a NIC or a full name stands for."""
        return without_domain(self._nodes.get(device) or device)

    def far_end(self, device: str | None, port: str | None) -> tuple[str | None, str | None]:
        return peers_of(self._topology, device or "").get(port or "", (None, None))

    def ports_of(self, hosts: set[str]) -> list[tuple[str, str, str]]:
        """Each host, with the switch and port that one of its cables leads to."""
        own = [name for name in self._topology.names if self.host_of(name) in hosts]
        cables = link_ends(self._topology).filter(pl.col("device").is_in(own))["device", "peer_device", "peer_port"]
        return [(self.host_of(device), switch, port) for device, switch, port in cables.iter_rows()]

    @cached_property
    def _topology(self) -> Topology:
        at_ns = self.span.end_ns if self.span else None
        return Topology.build(self.records.static(LINKS.name), self.records.static(DEVICES.name), at_ns)

    @cached_property
    def _nodes(self) -> dict[str, str]:
        return dict(self._topology.devices.drop_nulls("node")["device", "node"].iter_rows())
