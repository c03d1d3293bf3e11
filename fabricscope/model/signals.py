"""Each thing that a sample can measure, declared once. Storage, rates, SQL, docs and the detectors' view follow."""

from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from fabricscope.model.schema import BOOLEAN, FLOAT, INTEGER, Column
from fabricscope.model.units import SECOND

LINE_GBPS = "line_gbps"
"""In a formula: the nominal speed of the port's link."""

# How samples combine over time. rate: a mean. count: events, which add up. level: a spot reading. peak: the highest
# since the previous sample. All go stale after a few missed polls, but for a state, which holds until it changes.
OverTime = Literal["rate", "count", "level", "peak", "state"]
LINK_STATE = ("up", "speed_gbps")
"""The signals of a port that are states."""


@dataclass(frozen=True, eq=False)
class Signal:
    table: str
    column: Column | None
    """As it is received; none if it is worked out from other counters."""
    rate: Column | None = None
    """What is worked out for each sample, and stored beside it."""
    scale: float = 0
    """A counter's rate is its increase for each nanosecond, times this. With 0, it is the increase itself."""
    formula: pl.Expr | None = None
    """Over those figures, each under the name of its counter. By default, the signal's own."""
    over_time: OverTime | None = None
    """Detectors see only the signals that have one."""
    across_queues: Literal["max", "sum"] = "max"
    abnormal_above: float | None = None
    """Beyond this, the port is shown to the detectors."""
    alarming_above: float | None = None
    """Beyond this, so are the other ports of its device."""
    can_be_normal: bool = False
    """A port on which it is nearly always abnormal is calm, unless it is alarming or far above its baseline."""
    has_baseline: bool = False
    """Its normal is learnt for each series."""

    @property
    def name(self) -> str:
        """As detectors know it."""
        return next(column.name for column in (self.rate, self.column) if column)

    @property
    def unit(self) -> str:
        return next(column.unit for column in (self.rate, self.column) if column)

    @property
    def is_counter(self) -> bool:
        return self.column is not None and self.column.role == "counter"


def counter(table: str, name: str, description: str, unit: str, rate: str = "", per: str = "", **more: Any) -> Signal:
    """`rate` names its increase in each sample or, with `per="s"`, in each second."""
    column = Column(name, INTEGER, f"{description}, cumulative", "counter", unit)
    derived = Column(rate, FLOAT if per else INTEGER, description, unit=f"{unit}/s" if per else unit) if rate else None
    return Signal(table, column, derived, SECOND if per else 0, **more)


def gauge(table: str, name: str, description: str, unit: str, dtype: pl.DataType = INTEGER, **more: Any) -> Signal:
    return Signal(table, Column(name, dtype, description, unit=unit), **more)


def _bytes(table: str, name: str, description: str, rate: str, meaning: str) -> Signal:
    column = Column(name, INTEGER, f"{description}, cumulative", "counter", "B")
    gbps = Column(rate, FLOAT, meaning, unit="Gb/s")
    return Signal(table, column, gbps, scale=8, over_time="rate", across_queues="sum", has_baseline=True)


def _pause_time(name: str, what: str, rate: str) -> Signal:
    column = Column(name, INTEGER, f"Time that {what}, cumulative", "counter", "ns")
    share = Column(rate, FLOAT, f"Share of the time that {what.replace(' by pause', '')}", unit="fraction")
    # Some chips add a whole pause when it ends, so one interval can hold more than its length.
    formula, learnt = pl.col(name).clip(upper_bound=1), rate == "paused_fraction"
    return Signal(
        "queues", column, share, 1, formula, "rate", abnormal_above=0, alarming_above=0.01, has_baseline=learnt
    )


def _throttling(kind: str, cause: str) -> Signal:
    column = Column(
        f"{kind}_throttled_ns", INTEGER, f"Time that {cause} held the clock down, cumulative", "counter", "ns"
    )
    share = Column(f"{kind}_throttled_fraction", FLOAT, f"Share of the time that {cause} held it down", unit="fraction")
    return Signal("gpus", column, share, 1, pl.col(column.name).clip(upper_bound=1))


_EVENTS: dict[str, Any] = {"over_time": "count", "abnormal_above": 0, "alarming_above": 0}
# At 400 Gb/s, this many pause frames a second can hold a port for 1% of the time.
_PAUSES: dict[str, Any] = {"per": "s", "over_time": "rate", "abnormal_above": 0, "alarming_above": 100}
DEEP_BYTES = 100_000
_PACKETS, _MARKS = pl.col("tx_packets"), pl.col("ecn_marked_packets")
_IN, _OUT = pl.col("rx_discards"), pl.col("tx_discards")

# fmt: off
BUILT_IN = (
    _bytes("queues", "tx_bytes", "Bytes sent", "gbps", "Throughput"),
    Signal("queues", None, Column("utilization", FLOAT, "Throughput over the link's nominal speed", unit="fraction"),
           formula=pl.col("tx_bytes") / pl.col(LINE_GBPS)),
    counter("queues", "tx_packets", "Packets sent", "packets", per="s"),
    counter("queues", "ecn_marked_packets", "Packets marked with ECN", "packets", "ecn_marked_per_s", per="s",
            over_time="rate", abnormal_above=0, can_be_normal=True, has_baseline=True),
    Signal("queues", None, Column("ecn_fraction", FLOAT, "Share of the packets sent that were marked", unit="fraction"),
           formula=pl.when(_PACKETS > 0).then((_MARKS / _PACKETS).clip(upper_bound=1)),
           over_time="level", alarming_above=0.01, has_baseline=True),
    counter("queues", "dropped_packets", "Packets dropped", "packets", "drops", **_EVENTS),
    counter("queues", "pfc_rx_frames", "Pause frames received", "frames", "pfc_rx_per_s", **_PAUSES),
    counter("queues", "pfc_tx_frames", "Pause frames sent", "frames", "pfc_tx_per_s", **_PAUSES),
    _pause_time("pfc_rx_pause_ns", "this egress was held by pause", "paused_fraction"),
    _pause_time("pfc_tx_pause_ns", "this port held its neighbour", "pausing_fraction"),
    gauge("queues", "depth_bytes", "Bytes queued at that instant", "B",
          over_time="level", abnormal_above=DEEP_BYTES, alarming_above=DEEP_BYTES, has_baseline=True),
    gauge("queues", "peak_bytes", "Most bytes queued since the previous sample", "B",
          over_time="peak", abnormal_above=DEEP_BYTES, can_be_normal=True, has_baseline=True),

    gauge("ports", "up", "Whether the link is up", "", BOOLEAN, over_time="state"),
    gauge("ports", "speed_gbps", "Speed that the port reports", "Gb/s", FLOAT, over_time="state"),
    _bytes("ports", "rx_bytes", "Bytes received", "rx_gbps", "Throughput in"),
    _bytes("ports", "tx_bytes", "Bytes sent", "tx_gbps", "Throughput out"),
    counter("ports", "rx_errors", "Frames received with errors", "frames", "errors", **_EVENTS),
    counter("ports", "rx_discards", "Packets discarded on the way in", "packets", "discarded_in", over_time="count"),
    counter("ports", "tx_discards", "Packets discarded on the way out", "packets"),
    Signal("ports", None, Column("discards", INTEGER, "Packets discarded, in and out", unit="packets"),
           formula=pl.coalesce(_IN + _OUT, _IN, _OUT)),
    counter("ports", "fec_corrected", "FEC codewords corrected", "codewords", "corrected", over_time="count"),
    counter("ports", "fec_uncorrected", "FEC codewords that could not be corrected", "codewords", "uncorrected",
            **_EVENTS),
    counter("ports", "link_transitions", "Changes between up and down", "changes", "transitions", **_EVENTS),
    counter("ports", "cnp_sent", "Congestion notifications sent", "packets", "cnp_sent_per_s", per="s"),
    counter("ports", "cnp_handled", "Congestion notifications acted on", "packets", "cnp_handled_per_s", per="s"),
    counter("ports", "retransmits", "Retransmissions", "packets", "retransmits_per_s", per="s",
            over_time="rate", abnormal_above=100),
    counter("ports", "xmit_wait", "InfiniBand ticks with data to send and no credit", "ticks", "xmit_wait_per_s",
            per="s", over_time="rate", abnormal_above=0, alarming_above=1e7),

    gauge("priorities", "stormed", "Whether the PFC watchdog has shut the queue", "", BOOLEAN,
          over_time="state", abnormal_above=0, alarming_above=0),
    counter("priorities", "watchdog_storms", "Storms that the watchdog detected", "storms", "storms", **_EVENTS),
    counter("priorities", "watchdog_restores", "Times that the watchdog restored the queue", "restores"),
    counter("priorities", "watchdog_drops", "Packets that the watchdog dropped on the way out", "packets",
            "storm_drops", over_time="count"),
    counter("priorities", "ingress_drops", "Packets dropped for lack of ingress buffer", "packets", "ingress_dropped",
            **_EVENTS),
    counter("priorities", "pause_transitions", "Pauses received that then ended", "transitions"),
    counter("priorities", "estimated_rx_pause_ns", "Paused time as the switch estimates it, which can be far too high",
            "ns"),
    gauge("priorities", "ingress_peak_bytes", "Watermark of the shared ingress buffer", "B"),
    gauge("priorities", "headroom_peak_bytes", "Watermark of the headroom", "B"),

    gauge("gpus", "pci_address", "Domain, bus and device: 0x3b00 for the kernel's 0000:3b:00", "PCI"),
    gauge("gpus", "utilization", "Share of the time that a kernel ran", "fraction", FLOAT),
    gauge("gpus", "temperature_c", "Temperature of the chip", "C", FLOAT),
    gauge("gpus", "power_w", "Power drawn", "W", FLOAT),
    gauge("gpus", "clock_mhz", "Clock of the compute units", "MHz", FLOAT),
    gauge("gpus", "clock_reasons", "NVIDIA's bits for what holds the clock down: 0x4 power cap, 0x60 heat", ""),
    _throttling("thermal", "heat"),
    _throttling("power", "the power limit"),
    counter("gpus", "ecc_corrected", "Memory errors that were corrected", "errors", "corrected"),
    counter("gpus", "ecc_uncorrected", "Memory errors that could not be corrected", "errors", "uncorrected"),
    counter("gpus", "remapped_rows", "Memory rows replaced after corrected errors", "rows"),
    counter("gpus", "uncorrectable_remapped_rows", "Memory rows replaced after uncorrectable errors", "rows",
            "failed_rows"),
    gauge("gpus", "remap_failed", "Whether a bad memory row could not be replaced", "", BOOLEAN),
    counter("gpus", "pcie_replays", "PCIe packets sent again", "packets", "replays"),
    counter("gpus", "nvlink_errors", "NVLink CRC errors and replays", "errors", "nvlink_errors_per_s", per="s"),
    counter("gpus", "nvlink_recoveries", "Times that an NVLink was retrained", "recoveries", "recoveries"),
    gauge("gpus", "last_xid", "The driver's latest error code, which stays after a recovery; 0 for none", ""),
    gauge("gpus", "healthy", "The verdict of AMD's exporter", "", BOOLEAN),
)
# fmt: on
