"""What logs and exporters show to be wrong with GPUs, sign by sign."""

from collections.abc import Iterator
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from fabricscope.analytics.detectors.gpus import xids
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.model.units import MINUTE, SECOND

# Bits of `clock_reasons`. A power cap is left out: every busy GPU meets it.
_IDLE, _POWER_CAP = 0x1, 0x4
_SLOWDOWNS = {0x20 | 0x40: "heat", 0x80: "the power supply's brake", 0x8: "a hardware slowdown"}
_BUSY, _HOT_C, _MOSTLY, _CRAWLING = 0.5, 85, 0.2, 0.5
_ERRORS = (
    "last_xid",
    "ecc_uncorrected",
    "uncorrected",
    "failed_rows",
    "recoveries",
    "nvlink_errors_per_s",
    "remap_failed",
)
_JUDGED = [
    *_ERRORS,
    "healthy",
    "utilization",
    "clock_mhz",
    "clock_reasons",
    "thermal_throttled_fraction",
    "temperature_c",
]

Row = dict[str, Any]


class Limits(Settings):
    clock_below: float = Field(0.8, gt=0, lt=1)
    """A busy GPU is throttled below this share of the clock of its host's other GPUs, or of its own best."""
    nvlink_errors_a_minute: float = Field(60, gt=0)
    """NVLink corrects an error now and then by design. This many are a fault."""
    open_for: Duration = 15 * MINUTE
    """How long after its last error a GPU counts as broken, unless it is seen to work again."""


class Sign(NamedTuple):
    effect: Literal["stops", "slows", "may slow", "unknown"]
    """On its job. It is unknown for an error that was already there when the GPU was first heard."""
    ts_ns: int
    interval_ns: int
    """It began within this long before. A log's line has none."""
    device: str
    gpu: int | None
    what: str
    remedy: str
    reading: tuple[str, float, str, float | None]
    """What was measured, its value, unit and normal."""
    logged: bool = False
    pci: str | None = None
    part: str = "GPU"


class Signs:
    """It remembers little of a sound GPU: when its host was last heard, its host's best clock, and its address."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[int, int]] = {}
        """By host: its latest time, and the time since the one before, or 0."""
        self._best_mhz: dict[str, float] = {}
        self._at_address: dict[tuple[str, int | None], int] = {}
        self._shown: dict[tuple[str, int], tuple[Any, ...]] = {}
        """The gauges that stay set long after the error, while any of them is."""
        self._nvlink: dict[tuple[str, int], tuple[int, float]] = {}
        """When errors were last counted, and how many of them time has not yet excused."""
        self.cleared: list[tuple[str, int]] = []
        """The GPUs whose gauges the latest rows showed to be clear again."""

    def in_events(self, events: pl.DataFrame) -> Iterator[Sign]:
        for row in events.filter(pl.col("kind") == "joined").drop_nulls(["device", "pci", "gpu"]).iter_rows(named=True):
            # A job numbers only the GPUs that it may use, so an exporter knows better.
            self._at_address.setdefault((row["device"], xids.pci_number(row["pci"])), row["gpu"])
        for row in xids.faults_in(events).iter_rows(named=True):
            device, code, pci = row["device"] or "", row["code"], row["pci"]
            if row["kind"] == "sxid":
                what, reading = f"had a fatal error (SXid {code})", ("SXid", code or 0, "count", None)
                yield Sign("stops", row["ts_ns"], 0, device, None, what, xids.REBOOT, reading, True, pci, "NVSwitch")
            else:
                gpu = self._at_address.get((device, xids.pci_number(pci or "")), row["gpu"])
                yield Sign("stops", row["ts_ns"], 0, device, gpu, *_of_xid(code), True, pci)

    def in_samples(self, rows: pl.DataFrame, limits: Limits) -> Iterator[Sign]:
        """Rows of `gpus`, with their rates. Scrapes are spread out, so a few rows come at every snapshot."""
        self.cleared, devices = [], rows["device"].to_list()
        values = {name: rows.get_column(name).to_numpy().astype(np.float64) for name in _JUDGED}
        reasons = np.nan_to_num(values["clock_reasons"]).astype(np.int64)
        busy = ~(values["utilization"] < _BUSY) & (reasons & _IDLE == 0)
        working_mhz = [mhz if mhz >= 0 else None for mhz in np.where(busy, values["clock_mhz"], np.nan).tolist()]
        poll_of = list(zip(rows["ts_ns"].to_list(), devices, strict=True))
        polls: dict[tuple[int, str], list[float]] = {poll: [] for poll in sorted(set(poll_of))}
        for poll, mhz in zip(poll_of, working_mhz, strict=True):
            polls[poll] += [] if mhz is None else [mhz]
        intervals = {(device, ns): self._hear(device, ns, max(own, default=0)) for (ns, device), own in polls.items()}
        peers_mhz = {poll: median(own) for poll, own in polls.items() if own}
        if new := [device for (device, _), interval_ns in intervals.items() if not interval_ns]:
            placed = rows.filter(pl.col("device").is_in(new)).select("device", "pci_address", "gpu").drop_nulls()
            self._at_address |= {(device, address): gpu for device, address, gpu in placed.iter_rows()}
        marked, odd = {device for device, _ in self._shown}, _is_odd(values, reasons).tolist()
        suspects = [
            at
            for at, (poll, mhz) in enumerate(zip(poll_of, working_mhz, strict=True))
            if odd[at] or poll[1] in marked or (mhz is not None and mhz < limits.clock_below * peers_mhz[poll])
        ]
        for at in sorted(suspects, key=lambda at: poll_of[at][0]):
            row = rows.row(at, named=True)
            row |= {"busy": busy[at], "working_mhz": working_mhz[at], "peers_mhz": peers_mhz.get(poll_of[at])}
            interval_ns = intervals[row["device"], row["ts_ns"]]
            found = (*self._in_gauges(row, not interval_ns), *self._in_counters(row, limits))
            for effect, *told in (*found, *self._in_clock(row, limits)):
                yield Sign(effect, row["ts_ns"], interval_ns, row["device"], row["gpu"], *told)

    def heard_ns(self, device: str) -> int:
        return self._heard[device][0]

    def interval_ns(self, device: str) -> int:
        """Between the host's samples, or 0 if it has not had two."""
        return self._heard.get(device, (0, 0))[1]

    def _hear(self, device: str, ts_ns: int, mhz: float | None) -> int:
        last_ns, interval_ns = self._heard.get(device, (ts_ns, 0))
        self._heard[device] = (ts_ns, ts_ns - last_ns) if ts_ns > last_ns else (last_ns, interval_ns)
        self._best_mhz[device] = max(self._best_mhz.get(device, 0), mhz or 0)
        return self.interval_ns(device)

    def _in_gauges(self, row: Row, is_first: bool) -> Iterator[tuple[Any, ...]]:
        gpu, xid = (row["device"], row["gpu"]), row["last_xid"]
        before = self._shown.pop(gpu, (0, False, True))
        given = (xid, row["remap_failed"], row["healthy"])
        now = tuple(old if new is None else new for old, new in zip(before, given, strict=True))
        if now != (0, False, True):
            self._shown[gpu] = now
        elif before != now:
            self.cleared.append(gpu)
        if xid != before[0] and xid in xids.HARDWARE:
            yield "unknown" if is_first else "stops", *_of_xid(xid)
        if is_first and (count := row["ecc_uncorrected"]):
            yield "unknown", *_of_memory(count)
        if row["remap_failed"]:
            reading = ("remapping failed", 1, "count", 0)
            yield "stops", "has a bad memory row that it cannot remap", "replace the GPU", reading
        if row["healthy"] is False:
            yield "stops", "is reported as unhealthy by its exporter", xids.RESET, ("healthy", 0, "count", 1)

    def _in_counters(self, row: Row, limits: Limits) -> Iterator[tuple[Any, ...]]:
        if count := row["uncorrected"] or row["failed_rows"]:
            yield "stops", *_of_memory(count)
        if count := row["recoveries"]:
            yield "stops", "had to retrain an NVLink", xids.RESET, ("NVLink recoveries", count, "count", 0)
        if per_s := row["nvlink_errors_per_s"]:
            gpu, ts_ns, allowed = (row["device"], row["gpu"]), row["ts_ns"], limits.nvlink_errors_a_minute
            last_ns, unexcused = self._nvlink.get(gpu, (ts_ns, 0))
            since_ns = max(ts_ns - last_ns, row["interval_ns"])
            unexcused = max(0, unexcused + per_s * row["interval_ns"] / SECOND - allowed * since_ns / MINUTE)
            self._nvlink[gpu] = ts_ns, min(unexcused, 2 * allowed)
            if unexcused > allowed:
                what = f"counts {per_s:,.0f} NVLink errors a second"
                yield "slows", what, "run NVLink diagnostics", ("NVLink errors", per_s, "per s", 0)

    def _in_clock(self, row: Row, limits: Limits) -> Iterator[tuple[Any, ...]]:
        mhz, peers_mhz, reason = row["working_mhz"], row["peers_mhz"], _slowdown(row)
        remedy = "check its cooling" if reason == "heat" else "check its power limit, clock settings and cooling"
        if row["clock_mhz"] is None and reason and row["busy"]:
            yield "slows", f"is throttled by {reason}", remedy, ("throttled", 1, "count", 0)
        # With a reason for it, all of a host's GPUs may be slow together.
        usual_mhz = self._best_mhz[row["device"]] if reason else peers_mhz
        if mhz is not None and mhz < limits.clock_below * usual_mhz and (reason or row["utilization"] is not None):
            capped = (row["clock_reasons"] or 0) & _POWER_CAP or (row["power_throttled_fraction"] or 0) > _MOSTLY
            why = f" by {reason}" if reason else " by its power limit" if capped else ""
            heat = f", at {row['temperature_c']:.0f} C" if row["temperature_c"] else ""
            what = f"is throttled{why} to {mhz:,.0f} MHz of {usual_mhz:,.0f}{heat}"
            # A GPU with heavier work than its neighbours meets its power limit sooner, and is sound.
            effect = "slows" if reason or mhz < _CRAWLING * usual_mhz else "may slow"
            yield effect, what, remedy, ("clock", mhz, "MHz", usual_mhz)


def _is_odd(values: dict[str, Floats], reasons: Ints) -> Mask:
    counted = np.any([values[name] > 0 for name in _ERRORS], axis=0) | (values["healthy"] == 0)
    hot = (values["thermal_throttled_fraction"] > _MOSTLY) | (values["temperature_c"] >= _HOT_C)
    return counted | hot | (reasons & sum(_SLOWDOWNS) > 0)


def _slowdown(row: Row) -> str | None:
    """Why the GPU holds its clock down. The exporter's default counters show only its temperature."""
    told = next((reason for bits, reason in _SLOWDOWNS.items() if (row["clock_reasons"] or 0) & bits), None)
    hot = row["clock_mhz"] is not None and (row["temperature_c"] or 0) >= _HOT_C
    return told or ("heat" if hot or (row["thermal_throttled_fraction"] or 0) > _MOSTLY else None)


def _of_xid(code: int) -> tuple[str, str, tuple[str, float, str, None]]:
    what, remedy = xids.HARDWARE[code]
    return f"{what} (Xid {code})", remedy, ("Xid", code, "count", None)


def _of_memory(count: int) -> tuple[str, str, tuple[str, float, str, float]]:
    return "had an uncorrectable memory error", xids.RESET, ("uncorrectable memory errors", count, "count", 0)
