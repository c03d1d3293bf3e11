"""How bursty the marked queues of a fabric are, and whether that has changed since ECN was last tuned."""

import polars as pl
from pydantic import BaseModel, ConfigDict

from fabricscope.analytics.capacity.workload.timings import query_window
from fabricscope.ingest.store import Store
from fabricscope.model.tables import QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import format_bytes, format_time

TUNING_STATE = "ecn-tuning"
FEWEST_SAMPLES = 20
# Queues this short are a few packets, whose ratio from one day to the next means nothing.
SHALLOW_BYTES = 50_000

# Fewer bursts than this are an accident, and not a habit of the traffic.
_FEWEST_BURSTS = 5

# A histogram of each queue's watermarks, in steps of 2%. A queue that is mostly held is the victim of some fault, and
# its depth says nothing about the traffic.
_WATERMARKS_SQL = f"""
    SELECT device, port, queue, count(*) AS samples, max(peak_bytes) AS peak_bytes,
           sum(gbps * interval_ns) AS bits, sum(interval_ns)::DOUBLE AS busy_ns
    FROM samples WHERE gbps > 0 AND peak_bytes IS NOT NULL AND coalesce(paused_fraction, 0) < 0.5
    GROUP BY device, port, queue, floor(50 * ln(greatest(peak_bytes, {SHALLOW_BYTES // 10})))"""


class Burstiness(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    device: str
    port: str
    """A port whose queue builds to `peak_bytes`."""
    queue: int
    """The queue that carries most bytes."""
    speed_gbps: float
    peak_bytes: float
    """The depth that a large burst builds: the 90th percentile of the watermarks that show a burst."""
    utilization: float
    """Mean load of that port while it is in use."""
    bursts: int
    samples: int
    """Busy samples of all switch ports, `bursts` of which show a queue."""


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
    bins = query_window(store, QUEUES.name, "ts_ns", start_ns, end_ns, _WATERMARKS_SQL)
    bins = bins.join(ports.filter(pl.col("speed_gbps") > 0, pl.col("speed_gbps").is_not_nan()), on=["device", "port"])
    bins = bins.filter(pl.col("queue") == pl.col("queue").sort_by(pl.col("bits").sum().over("queue"), "queue").last())
    if bins["samples"].sum() < FEWEST_SAMPLES:
        return None
    bursts = int(bins.filter(pl.col("peak_bytes") >= SHALLOW_BYTES)["samples"].sum())
    deepest_first = bins.sort("peak_bytes", "device", "port", descending=[True, False, False])
    deep = deepest_first.filter(pl.col("samples").cum_sum() >= max(_FEWEST_BURSTS, bursts / 10)).row(0, named=True)
    own = bins.filter(device=deep["device"], port=deep["port"])
    return Burstiness(
        **{name: deep[name] for name in ("device", "port", "queue", "speed_gbps", "peak_bytes")},
        utilization=own.select(pl.col("bits").sum() / pl.col("busy_ns").sum()).item() / deep["speed_gbps"],
        bursts=bursts,
        samples=int(bins["samples"].sum()),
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
