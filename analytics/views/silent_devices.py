"""When devices sent no counters: the gaps inside a range, and when those that are missing from it were last heard."""

import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.views.period import Period
from fabricscope.model.derived_tables import ROLLUPS

# As for the telemetry_gap incident: silence for more than this many of a device's own intervals.
GAP_SAMPLES = 4.5


def gaps(period: Period) -> pl.DataFrame:
    """device, start_ns and end_ns: the samples on either side of each silence that ended in the range."""
    # Samples are folded into slots too short to hold a gap, so that only the slots need sorting.
    slot_ns = max(3 * period.sample_ns, period.window.length_ns // 100_000)
    samples = " UNION ALL ".join(f"SELECT device, ts_ns, interval_ns FROM {table}" for table in ROLLUPS)
    found = period.query(
        f"""WITH slots AS (
                SELECT device, min(ts_ns) AS end_ns, max(ts_ns) AS last_ns, max(interval_ns) AS interval_ns
                FROM ({samples}) GROUP BY device, ts_ns // {slot_ns}
            ), pauses AS (
                SELECT *, lag(last_ns) OVER (PARTITION BY device ORDER BY end_ns) AS start_ns FROM slots
            ), usual AS (
                SELECT device, greatest(quantile_disc(interval_ns, 0.5), quantile_disc(end_ns - start_ns, 0.5)) AS every
                FROM pauses GROUP BY device
            )
            SELECT device, start_ns, end_ns FROM pauses JOIN usual USING (device)
            WHERE end_ns - coalesce(start_ns, {period.window.start_ns}) > {GAP_SAMPLES} * every"""
    )
    if found["start_ns"].has_nulls():  # it began before the range, unless the device is new
        found = found.join(heard_before(period), on="device", how="left")
        found = found.select("device", pl.coalesce("start_ns", "before_ns"), "end_ns").drop_nulls()
    return found.sort("end_ns", "device", descending=[True, False])


def heard_before(period: Period) -> pl.DataFrame:
    """device, before_ns and every_ns: its last sample before the range, and that sample's interval.

    Roll-ups answer for as much of the past as they cover, though without an interval.
    """
    store, start_ns, parts = period.store, period.window.start_ns, []
    past = Period(store, Window(0, start_ns - 1))
    for table, rollup in ROLLUPS.items():
        rolled = past.query(
            f"""SELECT device, max(last_ns) AS before_ns, max(end_ns) AS end_ns
                FROM {rollup.name} WHERE end_ns <= {start_ns} GROUP BY device"""
        )
        rest = Period(store, Window(rolled.select(pl.max("end_ns")).item() or 0, start_ns - 1))
        parts += [
            rolled.drop("end_ns"),
            rest.query(
                f"""SELECT device, max(ts_ns) AS before_ns, arg_max(interval_ns, ts_ns) AS every_ns
                    FROM {table} GROUP BY device"""
            ),
        ]
    return pl.concat(parts, how="diagonal").group_by("device").max()
