"""What switches measure, over time and place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from analytics.sql.period import Period

POINTS = 240
HEAT_COLUMNS = 60


@dataclass(frozen=True)
class Signal:
    key: str
    label: str
    table: str
    columns: tuple[str, ...]
    """Its value is the greatest of these that is known."""
    unit: str
    meaning: str
    fold: str = "max"
    """How samples combine. The worst is kept, since an average hides the one queue that matters."""

    @property
    def value(self) -> str:
        return self.columns[0] if len(self.columns) == 1 else f"greatest({', '.join(self.columns)})"

    @property
    def folded(self) -> str:
        return f"{self.fold}({self.value})::DOUBLE"

    def present(self, period: Period) -> bool:
        return any(period.has(self.table, column) for column in self.columns)


_FRAMES = "Frame counts do not tell how long a queue stood still"
SIGNALS = {
    signal.key: signal
    for signal in (
        Signal(
            "pause",
            "Paused time",
            "queues",
            ("paused_fraction", "pausing_fraction"),
            "fraction",
            "Share of the time that a link stood paused, as either end saw it",
        ),
        Signal(
            "paused",
            "Pause received",
            "queues",
            ("paused_fraction",),
            "fraction",
            "Share of the time that a queue was held by its neighbour",
        ),
        Signal(
            "pausing",
            "Pause sent",
            "queues",
            ("pausing_fraction",),
            "fraction",
            "Share of the time that a port held its neighbour",
        ),
        Signal("pause_frames", "Pause frames", "queues", ("pfc_rx_per_s", "pfc_tx_per_s"), "per s", _FRAMES),
        Signal(
            "credit_wait",
            "Credit wait",
            "ports",
            ("xmit_wait_per_s",),
            "per s",
            "InfiniBand ticks with data to send and no credit",
        ),
        Signal("buffer", "Buffer", "queues", ("peak_bytes", "depth_bytes"), "B", "Most bytes waiting in a queue"),
        Signal(
            "ecn",
            "ECN marks",
            "queues",
            ("ecn_fraction",),
            "fraction",
            "Share of the packets that were marked. Marks alone are no fault",
        ),
        Signal("ecn_rate", "ECN marks a second", "queues", ("ecn_marked_per_s",), "per s", "Marks alone are no fault"),
        Signal("load", "Load", "queues", ("utilization",), "fraction", "A queue's throughput over its link's speed"),
        Signal("throughput", "Throughput", "queues", ("gbps",), "Gb/s", "What a queue sent"),
        Signal("port_throughput", "Port throughput", "ports", ("tx_gbps",), "Gb/s", "What a port sent"),
        Signal("drops", "Drops", "queues", ("drops",), "count", "Packets dropped", "sum"),
        Signal("errors", "Frame errors", "ports", ("errors",), "count", "Frames received with errors", "sum"),
        Signal("flaps", "Link changes", "ports", ("transitions",), "count", "Changes between up and down", "sum"),
    )
}
_STAND_INS = {
    "pause": ("pause_frames", "credit_wait"),
    "paused": ("pause_frames", "credit_wait"),
    "ecn": ("ecn_rate",),
    "load": ("throughput", "port_throughput"),
}


def best(period: Period, *keys: str) -> list[Signal]:
    """Each signal, or the nearest one that these devices do report."""
    choices = ([SIGNALS[one] for one in (key, *_STAND_INS.get(key, ()))] for key in keys)
    return [next((signal for signal in ranked if signal.present(period)), ranked[0]) for ranked in choices]


@dataclass(frozen=True)
class Place:
    """A device, one of its ports, or one queue of that. Without a device it is the whole fabric."""

    device: str | None = None
    port: str | None = None
    queue: int | None = None

    def on(self, table: str) -> tuple[str, dict[str, str | int]]:
        """A SQL condition and its parameters."""
        given = {"device": self.device, "port": self.port, "queue": self.queue if table == "queues" else None}
        named = {name: value for name, value in given.items() if value is not None}
        return " AND ".join(f"{name} = ${name}" for name in named) or "true", named


EVERYWHERE = Place()


def bucket_of(column: str, width_ns: int) -> str:
    """A sample tells of the time before it, so a bucket is named by its end."""
    return f"({column} + {width_ns - 1}) // {width_ns} * {width_ns}"


def over_time(period: Period, signals: Sequence[Signal], place: Place = EVERYWHERE) -> dict[Signal, pl.DataFrame]:
    """`ts_ns` and `value`: the worst queue of the place in each bucket."""
    return _series(period, signals, place, "NULL::VARCHAR", "", {})


def of_ends(period: Period, signals: Sequence[Signal], ends: Mapping[str, Place]) -> dict[Signal, pl.DataFrame]:
    """The same with a `line` for each named place."""
    series = {name: over_time(period, signals, place) for name, place in ends.items()}
    return {
        signal: pl.concat(one[signal].with_columns(line=pl.lit(name)) for name, one in series.items())
        for signal in signals
    }


def over_time_by_group(period: Period, signals: Sequence[Signal], groups: pl.DataFrame) -> dict[Signal, pl.DataFrame]:
    """The same for each `line` of `groups` (device, port, line). Ports that it leaves out have an empty line."""
    join = """LEFT JOIN (SELECT unnest($devices::VARCHAR[]) AS device, unnest($members::VARCHAR[]) AS port,
                                unnest($lines::VARCHAR[]) AS line) USING (device, port)"""
    lists = {"devices": groups["device"], "members": groups["port"], "lines": groups["line"]}
    return _series(period, signals, EVERYWHERE, "line", join, {name: one.to_list() for name, one in lists.items()})


def _series(
    period: Period, signals: Sequence[Signal], place: Place, line: str, join: str, parameters: dict[str, list[str]]
) -> dict[Signal, pl.DataFrame]:
    found: dict[Signal, pl.DataFrame] = {}
    for table in {signal.table for signal in signals}:
        mine = [signal for signal in signals if signal.table == table]
        where, named = place.on(table)
        values = ", ".join(f'{signal.folded} AS "{signal.key}"' for signal in mine)
        rows = period.query(
            f"""SELECT {line} AS line, max(ts_ns) AS ts_ns, {values} FROM {table} {join} WHERE {where}
                GROUP BY 1, {bucket_of("ts_ns", period.bucket_ns(POINTS))} ORDER BY 2""",
            **named,
            **parameters,
        )
        found |= {signal: rows.select("line", "ts_ns", value=signal.key).drop_nulls("value") for signal in mine}
    return {signal: found[signal] for signal in signals}


def heat(period: Period, signal: Signal, place: Place = EVERYWHERE) -> pl.DataFrame:
    """`name`, `ts_ns` and `value` for each part of the place: the fabric's devices, or a device's ports."""
    where, named = place.on(signal.table)
    return period.query(
        f"""SELECT {"port" if place.device else "device"} AS name,
                   {bucket_of("ts_ns", period.bucket_ns(HEAT_COLUMNS))} AS ts_ns, {signal.folded} AS value
            FROM {signal.table} WHERE {where} GROUP BY 1, 2""",
        **named,
    )


def queues_of(period: Period, place: Place) -> list[int]:
    """The queues of a port, the most troubled first."""
    where, named = Place(place.device, place.port).on("queues")
    order = "max(greatest(paused_fraction, pausing_fraction)) DESC, max(greatest(peak_bytes, depth_bytes)) DESC"
    found = period.query(f"SELECT queue FROM queues WHERE {where} GROUP BY queue ORDER BY {order}, queue", **named)
    return found["queue"].to_list()
