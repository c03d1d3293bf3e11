"""Three rules in common use, run on the same rows as the detectors. Each alerts once an episode."""

from collections.abc import Callable

import polars as pl
import pyarrow.dataset as ds

from fabricscope.analytics.tails import WARNING_ABOVE, tails_of
from fabricscope.model.incident import Root
from fabricscope.model.schema import Batch
from fabricscope.model.tables import COLLECTIVES, QUEUES
from fabricscope.studies.evaluation.scoring import Alert

PAUSE_FRAMES_PER_S = 1000
TAIL_WINDOW_POLLS = 10


def watchdog(rows: Batch, poll_ns: int) -> list[Alert]:
    """SONiC's rule: a queue that is not empty, sent nothing and was paused for over 99% of the poll."""
    stalled = (pl.col("depth_bytes") > 0) & (pl.col("gbps") == 0)
    # Chips without pause durations use the arrival of pause frames instead.
    paused = pl.coalesce(pl.col("paused_fraction") > 0.99, pl.col("pfc_rx_per_s") > 0)
    return _queue_episodes(rows[QUEUES.name], stalled & paused)


def pause_rate(rows: Batch, poll_ns: int) -> list[Alert]:
    return _queue_episodes(rows[QUEUES.name], pl.col("pfc_rx_per_s") > PAUSE_FRAMES_PER_S)


def tail_ratio(rows: Batch, poll_ns: int) -> list[Alert]:
    tails = tails_of(ds.dataset(rows[COLLECTIVES.name].to_arrow()), window_ns=TAIL_WINDOW_POLLS * poll_ns)
    windows = tails.group_by("job", "end_ns").agg(firing=(pl.col("ratio") > WARNING_ABOVE).any()).sort("end_ns")
    onsets = windows.filter(_begins(["job"]))
    return [Alert("tail_latency", Root(job=job), end_ns) for job, end_ns in onsets.select("job", "end_ns").iter_rows()]


def _queue_episodes(queues: pl.DataFrame, rule: pl.Expr) -> list[Alert]:
    judged = queues.select("ts_ns", *QUEUES.series_keys, firing=rule).drop_nulls("firing").sort("ts_ns")
    onsets = judged.filter(_begins(QUEUES.series_keys)).select("ts_ns", "device", "port")
    return [Alert("pause_storm", Root(device=device, port=port), at_ns) for at_ns, device, port in onsets.iter_rows()]


def _begins(series: list[str]) -> pl.Expr:
    return pl.col("firing") & ~pl.col("firing").shift(fill_value=False).over(series)


BASELINES: dict[str, Callable[[Batch, int], list[Alert]]] = {
    "watchdog rule": watchdog,
    "pause rate": pause_rate,
    "P99/P50 > 5": tail_ratio,
}
