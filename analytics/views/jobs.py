"""How a job's collectives and steps went. Every quantile is taken from the durations themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from fabricscope.analytics.tails import MIN_DURATIONS, instances_sql, tails_sql
from fabricscope.analytics.views.period import Period
from fabricscope.analytics.views.signals import POINTS, bucket_of
from fabricscope.ingest.store import Store
from fabricscope.model.tables import ALL_TO_ALL, COLLECTIVES, COMPUTE, NO_TRANSFERS, SYNCHRONISING_OPS
from fabricscope.model.text import sql_literal

TAIL_POINTS = 90
RANK_ROWS, STEP_COLUMNS = 64, 120
BINS_A_DOUBLING = 64
MOST_BINS = 60
# A range of at least this many stored windows is drawn from them, and not worked out again.
_FEWEST_STORED = 30


@dataclass(frozen=True)
class Collective:
    """What one row of `tails` is about."""

    job: str
    communicator: str | None
    op: str
    bytes: int | None

    @property
    def is_uneven(self) -> bool:
        """Its ranks send different amounts, so it has no size."""
        return self.op == ALL_TO_ALL and self.bytes is None

    @property
    def where(self) -> str:
        return self.in_any_size if self.is_uneven else self._matching("job", "communicator", "op", "bytes")

    @property
    def in_any_size(self) -> str:
        return self._matching("job", "communicator", "op")

    def _matching(self, *names: str) -> str:
        return " AND ".join(
            f"{name} IS NULL" if (value := getattr(self, name)) is None else f"{name} = {sql_literal(value)}"
            for name in names
        )


def names(period: Period) -> list[str]:
    return period.query("SELECT DISTINCT job FROM collectives ORDER BY job")["job"].to_list()


def tails(period: Period, job: str | None = None) -> pl.DataFrame:
    """Over the whole window, worst first; those with too few durations to judge come last."""
    rows = period.query(tails_sql("true" if job is None else f"job = {sql_literal(job)}"))
    return rows.sort(pl.col("status") != "unknown", "ratio", descending=True, nulls_last=True, maintain_order=True)


def tails_over_time(period: Period, collective: Collective | None = None) -> pl.DataFrame:
    """Rows of `tails` with their middles as ts_ns, in windows wide enough for a meaningful P99."""
    where = collective.where if collective else f"op NOT IN {NO_TRANSFERS}"
    stored_ns, stored_n = period.query(f"SELECT max(end_ns - start_ns), median(n) FROM tails WHERE {where}").row(0)
    if stored_ns and stored_n >= MIN_DURATIONS and period.window.length_ns >= _FEWEST_STORED * stored_ns:
        # Where several stored windows fall on one point, each figure is the worst of theirs.
        rows = period.query(
            f"""SELECT job, communicator, op, bytes, min(start_ns) AS start_ns, max(end_ns) AS end_ns,
                       max(p50_ns) AS p50_ns, max(p99_ns) AS p99_ns, max(max_ns) AS max_ns,
                       max(ratio) FILTER (status <> 'unknown') AS ratio,
                       coalesce(arg_max(status, ratio) FILTER (status <> 'unknown'), 'unknown') AS status
                FROM tails WHERE {where} AND start_ns IS NOT NULL
                GROUP BY job, communicator, op, bytes, start_ns // {period.window.bucket_ns(POINTS, stored_ns)}"""
        )
    else:
        instances = instances_sql(where, "count(duration_ns)")
        counts = f"SELECT sum(durations) AS n FROM ({instances}) GROUP BY job, communicator, op, bytes"
        usual_n = period.query(f"SELECT median(n) FROM ({counts})").item() or 0
        points = min(TAIL_POINTS, int(usual_n / (1.5 * MIN_DURATIONS)))
        width_ns = period.window.bucket_ns(points) if points > 1 else None
        rows = period.query(tails_sql(where, width_ns)).drop_nulls("start_ns")
    rows = rows.filter(pl.col("bytes").is_null()) if collective and collective.is_uneven else rows
    middle = pl.col("start_ns") + (pl.col("end_ns") - pl.col("start_ns")) // 2
    return rows.with_columns(ts_ns=middle.clip(period.window.start_ns, period.window.end_ns)).sort("ts_ns")


def waiting(period: Period) -> set[str]:
    """The jobs with a rank that has entered a collective and not left it."""
    return set(period.query("SELECT DISTINCT job FROM collectives WHERE duration_ns IS NULL")["job"])


def untimed(store: Store) -> int:
    """How many durations have no start time, and so belong to no range but the whole store."""
    return store.tables[COLLECTIVES.name].listing().nulls("start_ns")


def worst_ratios(windows: pl.DataFrame) -> pl.DataFrame:
    """line (the job), ts_ns and value: the worst ratio among a job's collectives that have enough durations."""
    judged = windows.filter(pl.col("status") != "unknown")
    return judged.group_by("ts_ns", line="job").agg(value=pl.max("ratio")).sort("ts_ns", "line")


def step_times(period: Period, jobs: Sequence[str]) -> pl.DataFrame:
    """line (the job), ts_ns and value: the longest step, from its first rank's start to its last rank's end."""
    return period.query(
        f"""WITH steps AS (
                SELECT job, min(start_ns) AS began_ns, max(start_ns + duration_ns) AS ended_ns, count(duration_ns) AS n
                FROM collectives WHERE job IN ({", ".join(map(sql_literal, jobs)) or "NULL"}) AND step IS NOT NULL
                GROUP BY job, attempt, step
                -- The first and last step may be cut short by the range, or still be running.
                WINDOW own AS (PARTITION BY job)
                QUALIFY n >= median(n) OVER own OR began_ns NOT IN (min(began_ns) OVER own, max(began_ns) OVER own)
            )
            SELECT job AS line, max(ended_ns) AS ts_ns, max(ended_ns - began_ns)::DOUBLE AS value
            FROM steps WHERE ended_ns IS NOT NULL
            GROUP BY job, {bucket_of("ended_ns", period.window.bucket_ns(POINTS))} ORDER BY ts_ns"""
    )


def waiting_and_transfer(period: Period, collective: Collective) -> pl.DataFrame:
    """ts_ns, transfer_ns and waiting_ns: what the mean rank spent on each. Empty for ops whose ranks leave apart."""
    return period.query(
        f"""WITH instances AS (
                SELECT min(start_ns) AS first_ns, min(duration_ns) AS shortest_ns, avg(duration_ns) AS mean_ns
                FROM collectives WHERE {collective.where} AND op IN {SYNCHRONISING_OPS}
                GROUP BY attempt, seq HAVING count(duration_ns) >= coalesce(max(n_ranks), count(*))
            )
            SELECT max(first_ns) AS ts_ns, avg(shortest_ns) AS transfer_ns, avg(mean_ns - shortest_ns) AS waiting_ns
            FROM instances WHERE first_ns IS NOT NULL
            GROUP BY {bucket_of("first_ns", period.window.bucket_ns(TAIL_POINTS))} ORDER BY ts_ns"""
    )


def distributions(periods: Sequence[Period], collective: Collective) -> list[pl.DataFrame]:
    """low_ns, high_ns and share for each period, in the same logarithmic bins."""
    sql = f"""SELECT floor(log2(greatest(duration_ns, 1)) * {BINS_A_DOUBLING})::BIGINT AS bin, count(*) AS n
              FROM collectives WHERE {collective.where} AND duration_ns IS NOT NULL GROUP BY bin"""
    counts = [period.query(sql) for period in periods]
    merged = (pl.concat(counts).select(pl.max("bin") - pl.min("bin")).item() or 0) // MOST_BINS + 1
    return [
        one.group_by(pl.col("bin") // merged * merged)
        .agg(pl.sum("n"))
        .sort("bin")
        .select(
            low_ns=2.0 ** (pl.col("bin") / BINS_A_DOUBLING),
            high_ns=2.0 ** ((pl.col("bin") + merged) / BINS_A_DOUBLING),
            share=pl.col("n") / pl.sum("n"),
        )
        for one in counts
    ]


@dataclass(frozen=True)
class RankHeat:
    cells: pl.DataFrame
    """rank, step and value. A cell covers the ranks and steps from these on, and holds the worst of them."""
    rows: dict[int, list[int]]
    """The ranks of each row, by the first of them."""
    folded: bool


def ranks_of(period: Period, job: str, collective: Collective | None = None) -> list[int]:
    """Those of the collective's communicator, or else of the whole job."""
    where = collective.in_any_size if collective else f"job = {sql_literal(job)}"
    return period.query(f"SELECT DISTINCT rank FROM collectives WHERE {where} ORDER BY rank")["rank"].to_list()


def compute_heat(period: Period, job: str, ranks: Sequence[int]) -> RankHeat:
    """Compute time for each of these ranks and each step."""
    return _heat(period, f"job = {sql_literal(job)} AND op = '{COMPUTE}'", ranks, "max(duration_ns)")


def collective_heat(period: Period, collective: Collective, lateness: bool) -> RankHeat:
    """Time in the collective for each of its ranks and steps, or how long after the first rank each arrived.

    Ranks leave a collective together, so a shorter duration is a later arrival, whatever the hosts' clocks say.
    """
    late = "max(max(duration_ns)) OVER (PARTITION BY attempt, seq) - min(duration_ns)"
    # The ranks of one all-to-all can differ in size, and all of them belong to it.
    instance = f"bool_or(bool_or({collective.where})) OVER (PARTITION BY attempt, seq)"
    ranks = ranks_of(period, collective.job, collective)
    return _heat(period, collective.in_any_size, ranks, late if lateness else "max(duration_ns)", instance)


def _heat(period: Period, where: str, ranks: Sequence[int], value: str, instance: str = "true") -> RankHeat:
    height = (max(len(ranks), 1) - 1) // RANK_ROWS + 1
    rows = {ranks[at]: list(ranks[at : at + height]) for at in range(0, len(ranks), height)}
    cells = period.query(
        f"""WITH instances AS (
                SELECT ranks, min(coalesce(step, seq)) AS steps, {value} AS value, {instance} AS wanted
                FROM collectives
                JOIN (SELECT unnest($ranks::BIGINT[]) AS rank, unnest($firsts::BIGINT[]) AS ranks) USING (rank)
                WHERE {where} AND duration_ns IS NOT NULL GROUP BY attempt, seq, ranks
            )
            SELECT ranks AS rank, steps AS step, max(value)::DOUBLE AS value
            FROM instances WHERE wanted GROUP BY ALL""",
        ranks=list(ranks),
        firsts=[first for first, members in rows.items() for _ in members],
    )
    # Profilers record a few steps now and then, so columns count the steps that there are.
    width = (max(cells["step"].n_unique(), 1) - 1) // STEP_COLUMNS + 1
    first_of_column = pl.min("step").over((pl.col("step").rank("dense") - 1) // width)
    return RankHeat(cells.group_by("rank", first_of_column).agg(pl.max("value")), rows, height * width > 1)


def has_compute(period: Period, job: str) -> bool:
    some = f"SELECT 1 FROM collectives WHERE job = {sql_literal(job)} AND op = '{COMPUTE}' LIMIT 1"
    return not period.query(some).is_empty()


def compare(periods: Sequence[Period], collective: Collective) -> list[dict[str, float | None]]:
    """The row of `tails` for each period; empty where the collective did not run."""
    found = (period.query(tails_sql(collective.where)) for period in periods)
    return [rows.row(0, named=True) if rows.height else {} for rows in found]
