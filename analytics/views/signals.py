"""What switches measure, over time and place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from fabricscope.analytics.views.period import Period
from fabricscope.model.text import sql_literal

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
    formula: str | None = None
    """SQL for its value, where that is not simply a column's."""

    @property
    def value(self) -> str:
        if self.formula:
            return self.formula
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
        Signal(
            "ingress_drops", "Ingress drops", "priorities", ("ingress_dropped",), "count", "For lack of buffer", "sum"
        ),
        Signal("corrected", "FEC corrections", "ports", ("corrected",), "count", "Codewords that FEC repaired", "sum"),
        Signal("retransmits", "Retransmits", "ports", ("retransmits_per_s",), "per s", "Packets that a NIC sent again"),
        Signal("discards", "Discards", "ports", ("discards",), "count", "Packets discarded, in and out", "sum"),
        Signal("uncorrected", "FEC failures", "ports", ("uncorrected",), "count", "Codewords beyond repair", "sum"),
        Signal("errors", "Frame errors", "ports", ("errors",), "count", "Frames received with errors", "sum"),
        Signal("flaps", "Link changes", "ports", ("transitions",), "count", "Changes between up and down", "sum"),
        Signal(
            "down", "Link down", "ports", ("up",), "state", "Whether a sample found it down", formula="(NOT up)::INT"
        ),
    )
}
_STAND_INS = {
    "pause": ("pause_frames", "credit_wait"),
    "paused": ("pause_frames", "credit_wait"),
    "ecn": ("ecn_rate",),
    "drops": ("discards",),
    "ingress_drops": ("discards",),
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

    def on(self, table: str) -> str:
        """A SQL condition."""
        given = {"device": self.device, "port": self.port, "queue": self.queue if table == "queues" else None}
        return " AND ".join(f"{name} = {sql_literal(one)}" for name, one in given.items() if one is not None) or "true"


EVERYWHERE = Place()


def bucket_of(column: str, width_ns: int) -> str:
    """A sample tells of the time before it, so a bucket is named by its end."""
    return f"({column} + {width_ns - 1}) // {width_ns} * {width_ns}"


def over_time(period: Period, signals: Sequence[Signal]) -> dict[Signal, pl.DataFrame]:
    """line (empty), ts_ns and value: the fabric's worst queue in each bucket."""
    return _series(period, signals, lambda table: f"(SELECT *, NULL::VARCHAR AS line FROM {table})")


def of_ends(period: Period, signals: Sequence[Signal], ends: Mapping[str, Place]) -> dict[Signal, pl.DataFrame]:
    """The same with a line for each named place."""

    def rows(table: str) -> str:
        line = " ".join(f"WHEN {place.on(table)} THEN {sql_literal(name)}" for name, place in ends.items())
        devices = ", ".join(sql_literal(place.device or "") for place in ends.values())
        return f"(SELECT *, CASE {line} END AS line FROM {table} WHERE device IN ({devices}) AND line IS NOT NULL)"

    return _series(period, signals, rows)


def over_time_by_group(period: Period, signals: Sequence[Signal], groups: pl.DataFrame) -> dict[Signal, pl.DataFrame]:
    """The same for each `line` of `groups` (device, port, line). Ports that it leaves out have an empty line."""
    listed = ", ".join(f"unnest(${name}::VARCHAR[]) AS {name}" for name in groups.columns)
    join = f"LEFT JOIN (SELECT {listed}) USING (device, port)"
    return _series(period, signals, lambda table: f"{table} {join}", **groups.to_dict(as_series=False))


def _series(
    period: Period, signals: Sequence[Signal], rows_of: Callable[[str], str], **parameters: object
) -> dict[Signal, pl.DataFrame]:
    found: dict[Signal, pl.DataFrame] = {}
    for table in {signal.table for signal in signals}:
        mine = [signal for signal in signals if signal.table == table]
        values = ", ".join(f'{signal.folded} AS "{signal.key}"' for signal in mine)
        rows = period.query(
            f"""SELECT line, {bucket_of("ts_ns", period.bucket_ns(POINTS))} AS bucket_ns, max(ts_ns) AS ts_ns, {values}
                FROM {rows_of(table)} GROUP BY line, bucket_ns ORDER BY bucket_ns""",
            **parameters,
        )
        found |= {
            signal: rows.select("line", "bucket_ns", "ts_ns", value=signal.key).drop_nulls("value") for signal in mine
        }
    return {signal: found[signal] for signal in signals}


def heat(period: Period, signal: Signal, place: Place = EVERYWHERE) -> pl.DataFrame:
    """`name`, `ts_ns` and `value` for each part of the place: the fabric's devices, or a device's ports."""
    return period.query(
        f"""SELECT {"port" if place.device else "device"} AS name,
                   {bucket_of("ts_ns", period.bucket_ns(HEAT_COLUMNS))} AS ts_ns, {signal.folded} AS value
            FROM {signal.table} WHERE {place.on(signal.table)} GROUP BY 1, 2"""
    )


def queues_of(period: Period, place: Place) -> list[int]:
    """The queues of a port, the most troubled first."""
    order = "max(greatest(paused_fraction, pausing_fraction)) DESC, max(greatest(peak_bytes, depth_bytes)) DESC"
    found = period.query(f"SELECT queue FROM queues WHERE {place.on('ports')} GROUP BY queue ORDER BY {order}, queue")
    return found["queue"].to_list()


def ports_of(period: Period, device: str) -> list[str]:
    """Those that report."""
    where = Place(device).on("ports")
    return period.query(f"SELECT port FROM queues WHERE {where} UNION SELECT port FROM ports WHERE {where}")[
        "port"
    ].to_list()
