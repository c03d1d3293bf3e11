"""An incident names the jobs that it hits, from a scheduler's word alone."""

import polars as pl
import pytest

import fabricscope
from fabricscope.analytics.state.jobs.arrivals import Timings
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.model.tables import PLACEMENT
from tests.analytics import made_up
from tests.readers.harness import SECOND, T0, write

JOBS = {1: "host[0,2]", 2: "host[4-5]", 3: "host1", 4: "host[1,3]"}


def hit(folder, **tables):
    rows = "".join(f"{job}|{T0 // SECOND - 9}|RUNNING|{nodes}|gres/gpu=16\n" for job, nodes in JOBS.items())
    write(folder, "sacct.txt", f"JobID|Start|State|NodeList|AllocTRES\n{rows}")
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.csv")
    incident = fabricscope.analyze(folder).incidents[0]
    return incident.root.device, {job.job: job.gpus for job in incident.jobs}


@pytest.mark.parametrize("nic", ["", " mlx5_3", "-nic3", ".example.net"])
def test_a_node_stands_for_its_nics(tmp_path, nic):
    renamed = pl.col("^(a_)?device$").str.replace(r"^host\d$", f"${{0}}{nic}")
    queues, links = made_up.queues(made_up.STORM).with_columns(renamed), made_up.links().with_columns(renamed)
    assert hit(tmp_path, queues=queues, links=links) == (f"host0{nic}", {"1": 16, "4": 16})


def test_without_cabling_slurms_topology_spares_the_jobs_under_other_leaves(tmp_path):
    dropping = made_up.queues({"leaf2:p3": {"drops": 5000, "paused": 0.01}}).filter(pl.col("device") == "leaf2")
    assert hit(tmp_path, queues=dropping) == ("leaf2", {"1": 16, "2": 16, "4": 16})
    leaves = "".join(f"SwitchName=leaf{leaf} Nodes=host[{2 * leaf}-{2 * leaf + 1}]\n" for leaf in range(3))
    write(tmp_path, "topology.conf", f"{leaves}SwitchName=top Switches=leaf[0-2]\n")
    assert hit(tmp_path, queues=dropping) == ("leaf2", {"2": 16})


def test_a_rank_is_never_blamed_on_a_host_that_was_only_assumed():
    assumed = {"job": "7", "rank": [0, 1, 2, 3], "host": ["a", "a", "b", "b"], "assumed": True}
    jobs = Jobs()
    jobs.place(PLACEMENT.complete(pl.DataFrame(assumed)))
    timed = {"job": "7", "op": "compute", "seq": 0, "rank": [0, 1], "host": ["b", None], "start_ns": T0}
    rows = made_up.COLLECTIVES.complete(pl.DataFrame(timed | {"duration_ns": 1}))
    jobs.add(Timings.of(rows.with_columns(event_ns=pl.col("start_ns"))))
    jobs.update(T0)
    job = jobs.by_name["7"]
    assert (job.ranks, job.placed_ranks, job.hosts.get(0), job.hosts.get(1)) == (2, [], "b", None)
    assert set(job.hosts.values()) == {"a", "b"}
