"""Whether the data can be trusted: what was rejected, and which device supplies which signal."""

import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.views.freshness import Freshness
from fabricscope.analytics.views.health import Indicator
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.silent_devices import gaps, heard_before
from fabricscope.ingest.store import Store
from fabricscope.model.status import ServiceStatus
from fabricscope.model.tables import REJECTS
from fabricscope.model.text import listed, plural
from fabricscope.model.units import MINUTE

# SONiC reads watermarks once a minute, so a shorter look would miss them.
RECENT_NS = 3 * MINUTE
SILENT_SAMPLES = 5
SUPPLIES: dict[str, dict[str, tuple[str, ...]]] = {
    "Bytes": {"queues": ("tx_bytes",), "ports": ("tx_bytes",)},
    "Pause time": {"queues": ("pfc_rx_pause_ns", "pfc_tx_pause_ns")},
    "Pause frames": {"queues": ("pfc_rx_frames", "pfc_tx_frames")},
    "Buffer": {"queues": ("peak_bytes", "depth_bytes")},
    "ECN": {"queues": ("ecn_marked_packets",)},
    "Drops": {
        "queues": ("dropped_packets",),
        "priorities": ("ingress_drops",),
        "ports": ("tx_discards", "rx_discards"),
    },
    "Link state": {"ports": ("up",)},
    "Errors": {"ports": ("rx_errors", "fec_corrected", "fec_uncorrected")},
    "CNP": {"ports": ("cnp_sent", "cnp_handled")},
    "Credit wait": {"ports": ("xmit_wait",)},
}


def coverage(period: Period) -> pl.DataFrame:
    """device, role, state, last_ns, interval_ns, resets, and whether it lately supplied each signal. Trouble first.

    The state is that at the end of the range. A device that was last heard before the range began is silent.
    """
    parts = []
    recent = period
    if period.window.length_ns > (look_ns := max(RECENT_NS, SILENT_SAMPLES * period.sample_ns)):
        recent = Period(period.store, Window(period.window.end_ns - look_ns, period.window.end_ns))
    for table in ("queues", "ports"):
        seen = ", ".join(
            f'{" + ".join(f"count({column})" for column in tables.get(table, ())) or 0} > 0 AS "{name}"'
            for name, tables in SUPPLIES.items()
        )
        parts += [
            period.query(
                f"SELECT device, max(ts_ns) AS last_ns, count(*) FILTER (reset) AS resets FROM {table} GROUP BY device"
            ),
            recent.query(f"SELECT device, median(interval_ns) AS interval_ns, {seen} FROM {table} GROUP BY device"),
        ]
    heard = pl.concat(parts, how="diagonal_relaxed").group_by("device")
    known = heard.agg(pl.max("last_ns", "interval_ns"), pl.sum("resets"), pl.col(SUPPLIES).any())
    devices = period.topology.devices.select("device", "role").join(known, on="device", how="full", coalesce=True)
    # A topology says which devices are expected. Without one, all that have ever reported are.
    cabled = not period.topology.devices.is_empty()
    if not cabled or devices["last_ns"].has_nulls():
        devices = devices.join(heard_before(period), on="device", how="left" if cabled else "full", coalesce=True)
        devices = devices.with_columns(pl.coalesce("last_ns", "before_ns"), pl.coalesce("interval_ns", "every_ns"))
        devices = devices.drop("before_ns", "every_ns")
    patience = SILENT_SAMPLES * pl.col("interval_ns").fill_null(period.sample_ns)
    state = (
        pl.when(pl.col("last_ns").is_null())
        .then(pl.lit("never reported"))
        .when(period.window.end_ns - pl.col("last_ns") > patience)
        .then(pl.lit("silent"))
        .otherwise(pl.lit("reporting"))
    )
    devices = devices.with_columns(pl.col(SUPPLIES).fill_null(False), state=state)
    trouble = pl.col("state").replace_strict({"silent": 0, "never reported": 1, "reporting": 2})
    return devices.sort(trouble, pl.col("role") == "host", "role", pl.col("device").str.len_chars(), "device")


def silences(period: Period, devices: pl.DataFrame) -> pl.DataFrame:
    """device, start_ns and end_ns of each time that one sent nothing. Those that last come first, without an end."""
    lasting = devices.filter(state="silent").select("device", start_ns="last_ns").sort("start_ns", descending=True)
    return pl.concat([lasting, gaps(period)], how="diagonal_relaxed")


def coverage_by_role(devices: pl.DataFrame) -> pl.DataFrame:
    """How many devices each role has, how many report, and how many supply each signal."""
    roles = devices.group_by(pl.col("role").fill_null("not in the topology"))
    return roles.agg(pl.col(SUPPLIES).sum(), devices=pl.len(), reporting=(pl.col("state") == "reporting").sum()).sort(
        "role"
    )


def rejects(store: Store) -> pl.DataFrame:
    """source, reason, count, and the newest example of each, most frequent first.

    Rejects have no event time, so these are all in the store. Reasons that differ only in a value count as one.
    """
    kind = pl.col("reason").str.replace_all(r"""'[^']*'|"[^"]*"|\d+""", "")
    marked = kind.alias("kind"), pl.lit(1, pl.Int64).alias("count")
    kinds = REJECTS.empty().with_columns(marked)
    # A batch at a time, since a bad feed can leave more rejects than fit in memory.
    for batch in store.tables[REJECTS.name].scan():
        rows = pl.concat([kinds, batch.with_columns(marked)]).sort("received_ns", maintain_order=True)
        grouped = rows.group_by("source", "kind").agg(pl.exclude("source", "kind", "count").last(), pl.sum("count"))
        kinds = grouped.select(rows.columns)
    return kinds.drop("kind").sort("count", "source", descending=[True, False])


def lag_of(status: ServiceStatus) -> int | None:
    known = [part.lag for part in status.partitions if part.lag is not None]
    return sum(known) if known else None


def lag_reading(fresh: Freshness) -> Indicator:
    name, running = "Consumer lag", [one for one in fresh.current if one.running]
    lags = [lag for one in running if (lag := lag_of(one)) is not None]
    if not lags:
        return Indicator(
            name, "unknown", "no data", "The broker has not answered" if running else "No service is running"
        )
    if any(one.catching_up for one in running):
        return Indicator(name, "degraded", f"{sum(lags):,}", "Messages not read yet; catching up")
    return Indicator(name, "healthy" if fresh.mode == "live" else "unknown", f"{sum(lags):,}", "Messages not read yet")


def reporting_reading(devices: pl.DataFrame, silences: pl.DataFrame) -> Indicator:
    """Many fabrics poll only their switches, so a host that has never been heard is no fault."""
    name, state = "Devices reporting", devices["state"]
    heard, silent = (state == "reporting").sum(), devices.filter(state="silent")["device"]
    unheard = devices.filter(pl.col("role") != "host", state="never reported")["device"]
    back = silences.drop_nulls("end_ns")["device"].unique(maintain_order=True)
    if not heard and silent.is_empty():
        return Indicator(name, "unknown", "no data", "No counters in this range")
    value = f"{heard:,} of {devices.height:,}"
    troubles = {"Silent": silent, "Silent for a time": back, "Never reported": unheard}
    if detail := ". ".join(f"{what}: {listed(names, 1)}" for what, names in troubles.items() if len(names)):
        return Indicator(name, "warning" if len(silent) else "degraded", value, detail)
    rest = devices.height - int(heard)
    return Indicator(name, "healthy", value, f"{plural(rest, 'host')} never reported" if rest else "None was silent")
