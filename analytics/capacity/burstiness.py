"""How bursty the marked queues of a fabric are, and whether that has changed since ECN was last tuned."""

import math

import polars as pl
from pydantic import BaseModel, ConfigDict

from analytics.capacity.telemetry import query_window
from fabricmodel.tables import QUEUES
from fabricmodel.topology import Topology
from fabricmodel.units import format_bytes, format_time
from ingest.store import Store

TUNING_STATE = "ecn-tuning"
FEWEST_SAMPLES = 20
# Queues this short are a few packets, whose ratio from one day to the next means nothing.
SHALLOW_BYTES = 50_000

# A queue that is mostly held is a victim of some fault, and its depth says nothing about the traffic.
_QUEUES_SQL = """
    SELECT device, port, queue, count(*) FILTER (busy AND peak_bytes IS NOT NULL) AS samples,
           quantile_cont(peak_bytes, 0.95) FILTER (busy) AS peak_bytes, sum(gbps * interval_ns) AS sent,
           sum(gbps * interval_ns) / sum(interval_ns) AS mean_gbps
    FROM (SELECT *, gbps > 0 AND coalesce(paused_fraction, 0) < 0.5 AS busy FROM samples WHERE gbps IS NOT NULL)
    GROUP BY ALL"""


class Burstiness(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    device: str
    port: str
    """A port whose queue builds to `peak_bytes`."""
    queue: int
    """The queue that carries most bytes."""
    speed_gbps: float
    peak_bytes: float
    """The depth that a burst builds: the 95th percentile of busy samples, at the 95th percentile of switch ports."""
    utilization: float
    """Mean load of the ports that are in use."""
    samples: int


class Tuning(BaseModel):
    """What `tune` last saw and advised for a store."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    end_ns: int
    seen: Burstiness
    expected_peak_bytes: float
    """Once the advice is applied. Thresholds move the queue themselves, and that is no drift."""


def measure_burstiness(store: Store, topology: Topology, start_ns: int, end_ns: int) -> Burstiness | None:
    """None without enough busy samples of `peak_bytes` on switch ports of known speed."""
    ports = topology.ports.with_columns(speed_gbps=topology.speed_gbps).filter(~topology.is_host[topology.port_device])
    queues = query_window(store, QUEUES.name, "ts_ns", start_ns, end_ns, _QUEUES_SQL)
    queues = queues.join(ports.filter(pl.col("speed_gbps").is_not_nan()), on=["device", "port"])
    queues = queues.filter(
        pl.col("queue") == pl.col("queue").sort_by(pl.col("sent").sum().over("queue"), "queue").last()
    )
    queues = queues.drop_nulls("peak_bytes").sort("peak_bytes", "speed_gbps")
    if queues["samples"].sum() < FEWEST_SAMPLES:
        return None
    deep = queues.row(math.ceil(0.95 * (queues.height - 1)), named=True)
    return Burstiness(
        **{name: deep[name] for name in ("device", "port", "queue", "speed_gbps", "peak_bytes")},
        utilization=queues.select((pl.col("mean_gbps") / pl.col("speed_gbps")).mean()).item(),
        samples=int(queues["samples"].sum()),
    )


def drift(tuning: Tuning, now: Burstiness, factor: float) -> str | None:
    """A sentence if bursts are `factor` times deeper or shallower than both before the tuning and expected after."""
    low, high = sorted(max(peak, SHALLOW_BYTES) for peak in (tuning.seen.peak_bytes, tuning.expected_peak_bytes))
    if low / factor < max(now.peak_bytes, SHALLOW_BYTES) < high * factor:
        return None
    return (
        f"Bursts now build queues of {format_bytes(now.peak_bytes)}, against {format_bytes(tuning.seen.peak_bytes)} "
        f"when ECN was tuned on data up to {format_time(tuning.end_ns)}: run `fabricscope tune` on this store again."
    )
