"""The load generator: a simulated tile, repeated under other names to any number of ports and for any length of time.

Every device is polled once an interval, at its own moment. Tiles differ in their counters' origins, by up to 1% in
their traffic and by up to 2 ms in each timestamp, so that the repetition does not flatter compression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from benchmarks.recording import FAULT_TICKS, TICKS, TICKS_A_POLL, TILE_PORTS, TILE_RANKS, Recording, record
from fabricscope.ingest.event_time.times import event_time
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch, Table
from fabricscope.model.tables import COLLECTIVES, PLACEMENT, PORTS, PROBES, QUEUES, TABLES
from fabricscope.model.topology import Ints
from fabricscope.model.units import MS, SECOND, format_duration
from fabricscope.synth.faults.stage import TrueFault

LABEL = "tiled simulated telemetry"
EPOCH_NS = 1_767_225_600 * SECOND
FAULTS = ("pause_storm", "slow_receiver", "link_down", "corruption", "straggler")
TIMED = (QUEUES, PORTS, COLLECTIVES, PROBES)
QUIET_POLLS, POLLS_TO_SHOW = 3, 5
"""No fault starts in the first polls, in which baselines are learnt, or too late to be seen."""

_TILES_A_JOB = 32
_FULLY_REPORTING = 8  # one healthy tile in this many also has `ports` and `probes`
_TRAFFIC = ("tx_bytes", "rx_bytes", "tx_packets")
_DEVICE_COLUMNS = "^(device|a_device|b_device|host|src|dst)$"


@dataclass(frozen=True)
class _Group:
    """Tiles that run one job, and so play one recording in step."""

    recording: Recording
    tiles: range
    begin_tick: int
    slots: Ints
    """For each port, the tick of an interval at which its device is polled."""


@dataclass(frozen=True)
class _Series:
    """Of one table, in the order in which they are polled."""

    keys: pl.DataFrame
    phase_ns: Ints
    source: Ints
    """The row among all groups' ports that each one copies."""
    traffic: np.ndarray
    laps: Ints


class Tiles:
    """`faults` has a kind for each faulty tile. They start at random moments; `truth` says where and when."""

    def __init__(
        self,
        ports: int,
        polls: int,
        faults: Sequence[str] = FAULTS,
        interval_ns: int = 10 * SECOND,
        epoch_ns: int = EPOCH_NS,
        seed: int = 0,
    ) -> None:
        count = -(-ports // TILE_PORTS)
        if count < len(faults):
            raise ValueError(f"{len(faults)} faults need {len(faults) * TILE_PORTS:,} ports")
        if faults and polls <= QUIET_POLLS + POLLS_TO_SHOW:
            raise ValueError(f"faults need more than {QUIET_POLLS + POLLS_TO_SHOW} polls")
        self.ports, self.polls, self.interval_ns, self.epoch_ns = count * TILE_PORTS, polls, interval_ns, epoch_ns
        self._seed, self._tick_ns, rng = seed, interval_ns // TICKS_A_POLL, np.random.default_rng(seed)
        self._tile = record(None, self._tick_ns)
        self._shift_ns = rng.integers(self._tick_ns, size=count)
        self._names = pl.select(pl.format("t{}-", pl.int_range(count))).to_series()
        self._full = (np.arange(count) < len(faults)) | (np.arange(count) % _FULLY_REPORTING == 0)

        def group(kind: str | None, tiles: range, begin_tick: int) -> _Group:
            slots = rng.integers(TICKS_A_POLL, size=self._tile.topology.n_devices)[self._tile.topology.port_device]
            return _Group(record(kind, self._tick_ns), tiles, int(begin_tick), slots)

        onsets = QUIET_POLLS * TICKS_A_POLL, (polls - POLLS_TO_SHOW) * TICKS_A_POLL
        self._groups = [
            group(kind, range(tile, tile + 1), rng.integers(*onsets) - FAULT_TICKS.start)
            for tile, kind in enumerate(faults)
        ] + [
            group(None, range(first, min(count, first + _TILES_A_JOB)), -rng.integers(TICKS))
            for first in range(len(faults), count, _TILES_A_JOB)
        ]
        self._group_of = np.repeat(np.arange(len(self._groups)), [len(group.tiles) for group in self._groups])
        self._series = {
            QUEUES.name: self._polled(np.arange(count), rng),
            PORTS.name: self._polled(np.flatnonzero(self._full), rng),
        }

    def __str__(self) -> str:
        return (
            f"{LABEL}: {self.ports:,} ports, {self.polls} polls {format_duration(self.interval_ns)} apart, "
            f"{len(self.truth)} faults"
        )

    @cached_property
    def static(self) -> Batch:
        """The topology, switch settings and placement."""
        every = pl.DataFrame({"tile": np.arange(len(self._names))})
        tiled = {name: every.join(rows, how="cross") for name, rows in self._tile.static.items()}
        return {name: self._renamed(TABLES[name], rows) for name, rows in tiled.items()}

    @property
    def truth(self) -> list[TrueFault]:
        return [self._placed(group, fault) for group in self._groups if (fault := group.recording.fault)]

    def poll(self, number: int) -> Batch:
        """The rows of one interval, each table in event time."""
        rng = np.random.default_rng([self._seed, number])
        rows = {table.name: self._counters(table, number) for table in (QUEUES, PORTS)}
        rows |= {table.name: self._events(table, number) for table in (COLLECTIVES, PROBES)}
        late = pl.Series(rng.integers(50_000, size=rows[COLLECTIVES.name].height))
        rows[COLLECTIVES.name] = rows[COLLECTIVES.name].with_columns(
            pl.col("start_ns") + late, pl.col("duration_ns") - late
        )
        return {name: frame.sort(event_time(TABLES[name]), maintain_order=True) for name, frame in rows.items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.poll, range(self.polls))

    def _polled(self, tiles: Ints, rng: np.random.Generator) -> _Series:
        tile, port = np.repeat(tiles, TILE_PORTS), np.tile(np.arange(TILE_PORTS), len(tiles))
        source = self._group_of[tile] * TILE_PORTS + port
        topology = self._tile.topology
        phase_ns = np.concatenate([group.slots for group in self._groups])[source] * self._tick_ns
        phase_ns += self._shift_ns[tile]
        order = np.lexsort((topology.port_device[port], phase_ns))
        keys = topology.ports[port[order]].with_columns(device=self._names.gather(tile[order]) + pl.col("device"))
        # Both ends of a link agree on its traffic.
        traffic = np.repeat(rng.uniform(0.99, 1, len(tile) // 2), 2)
        laps = rng.integers(10_000, 30_000, len(tile))
        return _Series(keys.rechunk(), phase_ns[order], source[order], traffic[order], laps)

    def _counters(self, table: Table, number: int) -> pl.DataFrame:
        series, first_tick = self._series[table.name], number * TICKS_A_POLL
        read = [one.recording.values(table, first_tick + one.slots - one.begin_tick) for one in self._groups]
        values, lap = np.concatenate(read).T.copy(), self._tile.lap(table).T.astype(np.int64)
        port, columns = series.source % TILE_PORTS, []
        for name, row, gain in zip(table.names("counter", "value"), values, lap, strict=True):
            value = row[series.source] * series.traffic if name in _TRAFFIC else row[series.source]
            column = pl.Series(name, np.floor(value), nan_to_null=True).cast(pl.Int64)
            columns.append(column + pl.Series(gain[port] * series.laps) if gain.any() else column)
        jitter_ns = series.phase_ns % 1_000_003 * (7919 * number + 104_729) % (2 * MS)
        ts_ns = self.epoch_ns + number * self.interval_ns + series.phase_ns - jitter_ns
        return table.complete(series.keys.with_columns(*columns, ts_ns=ts_ns, queue=3))

    def _events(self, table: Table, number: int) -> pl.DataFrame:
        played = []
        for index, group in enumerate(self._groups):
            zero_ns = self._zero_ns(group)
            start_ns = self.epoch_ns + number * self.interval_ns - zero_ns
            rows = group.recording.events(table, start_ns, start_ns + self.interval_ns)
            played.append(rows.with_columns(pl.col(table.time) + zero_ns, group=pl.lit(index, pl.Int64)))
        tiles = np.flatnonzero(self._full | (table is COLLECTIVES))
        members = pl.DataFrame({"tile": tiles, "group": self._group_of[tiles]})
        return self._renamed(table, pl.concat(played).join(members, on="group", maintain_order="left_right"))

    def _renamed(self, table: Table, rows: pl.DataFrame) -> pl.DataFrame:
        tile = rows["tile"].to_numpy()
        rows = rows.with_columns((pl.lit(self._names.gather(tile)) + pl.col(_DEVICE_COLUMNS)).name.keep())
        if table in (COLLECTIVES, PLACEMENT):
            spans = np.array([(one.tiles.start, len(one.tiles)) for one in self._groups])[self._group_of[tile]]
            rows = rows.with_columns(
                job=self._names.gather(spans[:, 0]) + pl.col("job"),
                rank=pl.col("rank") + pl.Series((tile - spans[:, 0]) * TILE_RANKS),
                n_ranks=spans[:, 1] * TILE_RANKS,
            )
        return table.complete(rows)

    def _zero_ns(self, group: _Group) -> int:
        return self.epoch_ns + group.begin_tick * self._tick_ns + int(self._shift_ns[group.tiles.start])

    def _placed(self, group: _Group, fault: TrueFault) -> TrueFault:
        prefix, zero_ns = self._names[group.tiles.start], self._zero_ns(group)
        names = {key: prefix + name for key in ("device", "peer_device", "job") if (name := getattr(fault, key))}
        return replace(fault, **names, start_ns=zero_ns + fault.start_ns, end_ns=zero_ns + fault.end_ns)


def names_fault(incident: Incident, fault: TrueFault) -> bool:
    """The right kind at the right root. A link may be named by either end."""
    root = incident.root
    if fault.ranks:
        return (incident.kind, root.job, root.ranks) == (fault.kind, fault.job, fault.ranks)
    ends = [(fault.device, fault.port), *([(fault.peer_device, fault.peer_port)] * fault.kind.startswith("link"))]
    return incident.kind == fault.kind and (root.device, root.port) in ends


def misdiagnoses(incidents: Sequence[Incident], truth: Sequence[TrueFault]) -> list[str]:
    """Empty if each fault is one incident, and there is no other."""
    counts = [(fault, sum(names_fault(one, fault) for one in incidents)) for fault in truth]
    others = [one for one in incidents if not any(names_fault(one, fault) for fault in truth)]
    return [f"{fault.kind} at {fault.device} was named {n} times" for fault, n in counts if n != 1] + [
        f"{one.kind} at {one.root} was not injected" for one in others
    ]
