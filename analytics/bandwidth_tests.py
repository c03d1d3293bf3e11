"""What a set of nccl-tests runs says: which were slow beside their like, which hosts explain that, and which failed."""

from collections import Counter

import polars as pl
from pydantic import BaseModel

from fabricscope.model.topology import natural_key

SLOW_BELOW = 0.8
# A median of fewer says nothing about what is normal.
_FEWEST_ALIKE = 3


class SlowRun(BaseModel):
    run: str
    op: str | None
    hosts: list[str]
    bus_gbps: float
    """Mean over the sizes that like runs measured too."""
    usual_gbps: float


class FailedRun(BaseModel):
    run: str
    op: str | None
    hosts: list[str]
    error: str


class HostTally(BaseModel):
    host: str
    bad_runs: int
    """Slow or failed."""
    runs: int


class BandwidthReport(BaseModel):
    runs: int
    compared: int
    """Runs with enough like them to judge by: the same operation, size, ranks and number of hosts."""
    slow: list[SlowRun]
    failed: list[FailedRun]
    hosts: list[HostTally]
    """Those in a bad run, the most often first."""
    suspects: list[str]
    """Hosts that are bad with most of their partners."""
    summary: str


def review_bandwidth_tests(tests: pl.DataFrame, slow_below: float = SLOW_BELOW) -> BandwidthReport:
    """`tests` has the rows of `bandwidth_tests`."""
    hosts = pl.col("hosts").str.split(",").fill_null([])
    runs = tests.group_by("run", "op", maintain_order=True).agg(pl.col("hosts", "error").drop_nulls().first())
    runs = runs.with_columns(hosts)
    scores = _scores(tests.with_columns(n_hosts=hosts.list.len()))
    below = scores.filter(pl.col("bus_gbps") < slow_below * pl.col("usual_gbps"))
    below = below.join(runs, ["run", "op"], nulls_equal=True).sort(pl.col("bus_gbps") / pl.col("usual_gbps"), "run")
    slow = [SlowRun(**row) for row in below.iter_rows(named=True)]
    failed = [FailedRun(**row) for row in runs.drop_nulls("error").iter_rows(named=True)]
    bad = {(run.run, run.op): run.hosts for run in slow} | {(run.run, run.op): run.hosts for run in failed}
    tallies, suspects = _blame(list(bad.values()), runs["hosts"].to_list())
    return BandwidthReport(
        runs=runs.height,
        compared=scores.height,
        slow=slow,
        failed=failed,
        hosts=tallies,
        suspects=suspects,
        summary=_summary(runs.height, scores.height, len(slow), len(failed), tallies, suspects),
    )


def _scores(tests: pl.DataFrame) -> pl.DataFrame:
    """Size by size, since the mean that nccl-tests prints depends on the sweep. One rank has no bus bandwidth."""
    alike = ["op", "bytes", "n_ranks", "n_hosts"]
    measured = tests.filter(pl.col("bytes") > 0, pl.col("bus_gbps").is_not_null())
    return (
        measured.with_columns(usual_gbps=pl.median("bus_gbps").over(alike))
        .filter(pl.col("run").n_unique().over(alike) >= _FEWEST_ALIKE, pl.col("usual_gbps") > 0)
        .group_by("run", "op")
        .agg(pl.mean("bus_gbps", "usual_gbps"))
    )


def _blame(bad: list[list[str]], every: list[list[str]]) -> tuple[list[HostTally], list[str]]:
    """A host's partners share its bad runs, so it takes more than one set of hosts to single it out."""
    bad_runs, runs = (Counter(host for hosts in each for host in hosts) for each in (bad, every))
    bad_sets, sets = (Counter(host for hosts in set(map(tuple, each)) for host in hosts) for each in (bad, every))
    ranked = sorted(bad_runs, key=lambda host: (-bad_sets[host], -bad_runs[host], natural_key(host)))
    alone = {hosts[0] for hosts in bad if len(hosts) == 1}
    suspects = [host for host in ranked if (bad_sets[host] > 1 or host in alone) and 2 * bad_sets[host] > sets[host]]
    return [HostTally(host=host, bad_runs=bad_runs[host], runs=runs[host]) for host in ranked], suspects


def _summary(runs: int, compared: int, slow: int, failed: int, tallies: list[HostTally], suspects: list[str]) -> str:
    judged = f"{slow} of {compared} comparable runs were slow" if compared else "No runs are alike enough to compare"
    text = f"{judged}, and {failed} of {runs} failed."
    if suspects:
        return f"{text} Look at {', '.join(suspects[:8])} first: bad with most partners."
    if len(tallies) > 2:
        most = tallies[0]
        return (
            f"{text} No one host explains them: {most.host} is in most, with {most.bad_runs} of its {most.runs} runs."
        )
    return text
