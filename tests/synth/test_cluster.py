"""The production cluster: its jobs, its failures, coasting against ticks, and what diagnosis makes of it."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

from fabricscope.config import Config
from fabricscope.model.errors import InputError
from fabricscope.model.schema import concat
from fabricscope.model.tables import JOBS, PLACEMENT
from fabricscope.model.units import DAY, HOUR, MINUTE, MS, SECOND
from fabricscope.studies.evaluation.runs import Run, Simulated, score_detectors, truth_of
from fabricscope.synth.cluster import failures
from fabricscope.synth.cluster.failures import CAUSES, Failures
from fabricscope.synth.cluster.parallelism import Split
from fabricscope.synth.scenario import build_scenario
from fabricscope.synth.simulation import Simulation
from tests.synth.runs import facing, growth, run


def small(**cluster):
    """Eight nodes of four GPUs, two nodes to a leaf."""
    return {
        "topology": {"preset": "leaf-spine", "hosts": 32, "rails": 4, "hosts_per_leaf": 2, "spines": 2},
        "routing": {"balance": "spray"},
        "sample_interval": "30s",
        "cluster": {"step": "30s", "largest_job": 0.5, "fault_rate": 0, **cluster},
        "wear": {"checkpoint_every": 10},
        "engine": {"tick": "2us"},
    }


def failing_once(cause, monkeypatch, duration_ns, **cluster):
    monkeypatch.setattr(Failures, "_next_fault", lambda self: self._strike(cause, None))
    return Simulation(build_scenario(small(timeout="5m", noticed_after="10m", **cluster)), 3, duration_ns=duration_ns)


@pytest.fixture(scope="module")
def busy():
    keys = small(job_length="20m", time_limit="30m", fault_rate=2000, repair="5m", timeout="5m", noticed_after="5m")
    simulation, batch = run(keys, duration_ns=2 * HOUR)
    return simulation, concat([simulation.static, batch])


def test_each_rank_is_in_one_communicator_of_each_kind_and_all_but_tensor_keep_to_a_rail():
    exchanges = Split(stages=2, replicas=8, experts=4, tensor=8).exchanges(SECOND, 50)
    assert [(one.name, one.groups.shape[1]) for one in exchanges] == [
        ("tp", 8), ("ep", 4), ("pp", 2), ("dp", 8), ("world", 128)
    ]  # fmt: skip
    for one in exchanges:
        assert sorted(one.groups.ravel()) == list(range(128))
    assert all(len(set(group // 8)) == 1 for group in exchanges[0].groups)
    assert all(len(set(group % 8)) == 1 for one in exchanges[1:4] for group in one.groups)


def test_jobs_queue_and_never_share_a_host_and_their_rows_lie_within_their_attempts(busy):
    simulation, batch = busy
    jobs, placed = JOBS.merge_duplicates(batch["jobs"]), PLACEMENT.merge_duplicates(batch["placement"])
    assert {"COMPLETED", "NODE_FAIL", "REQUEUED", "RUNNING"} <= set(jobs["state"])
    placed = placed.with_columns(pl.col("start_ns").fill_null(0), pl.col("end_ns").fill_null(2**62)).sort("start_ns")
    assert placed.select((pl.col("start_ns") >= pl.col("end_ns").shift().over("host")).all()).item()
    rows = batch["collectives"].join(jobs, on=["job", "attempt"], suffix="_job")
    assert rows.height == batch["collectives"].height
    assert (rows["start_ns"] >= rows["start_ns_job"]).all()
    assert (rows["start_ns"] + rows["duration_ns"] <= rows["end_ns"]).all()
    # Nothing is left of the jobs that have ended.
    world = simulation.world
    assert len(world.network.flows) == sum(len(world.flows_of(one)) for job in simulation.jobs for one in job.transfers)


def test_a_requeued_job_goes_on_from_a_checkpoint(busy):
    steps = busy[1]["collectives"].group_by("job", "attempt").agg(first=pl.min("step"), last=pl.max("step"))
    lost = steps.sort("attempt").select(pl.col("last").shift().over("job") - pl.col("first")).to_series().drop_nulls()
    assert steps["first"].max() > 0
    assert 0 < lost.max() <= 11


def test_bytes_are_conserved_and_within_line_rate(busy):
    simulation, batch = busy
    rows = batch["queues"].sort("ts_ns")
    gbps = 8 * pl.col("tx_bytes").diff().over("device", "port") / pl.col("ts_ns").diff().over("device", "port")
    assert 50 < rows.select(gbps.max()).item() <= 400
    switches = facing(simulation, growth(simulation, batch, "queues")).filter(~pl.col("device").str.starts_with("host"))
    totals = switches.group_by("device").agg(pl.sum("tx_bytes", "tx_bytes_peer"))
    assert totals["tx_bytes"].to_numpy() == pytest.approx(totals["tx_bytes_peer"].to_numpy(), rel=1e-4)


def test_the_same_seed_gives_the_same_cluster_however_time_is_divided():
    scenario = build_scenario(small(fault_rate=5000, timeout="1m", noticed_after="1m"))
    whole, divided, parts = *(Simulation(scenario, 1, duration_ns=20 * MINUTE) for _ in range(2)), []
    while not divided.done:
        parts.append(divided.advance(170 * SECOND))
    for name, rows in whole.advance(HOUR).items():
        ours, theirs = rows, concat(parts)[name]
        if name in ("jobs", "placement"):
            ours, theirs = map({"jobs": JOBS, "placement": PLACEMENT}[name].merge_duplicates, (ours, theirs))
        assert ours.sort(pl.all()).equals(theirs.sort(pl.all()))
    assert whole.truth == divided.truth != []


def test_first_faults_come_at_the_rate_and_in_the_mix_of_the_trace(monkeypatch):
    struck = Counter()
    monkeypatch.setattr(Failures, "_strike", lambda _, name, host: struck.update([name]))
    Simulation(build_scenario(small(fault_rate=200, end="1s"))).world.run(348 * DAY)
    # Four times the trace's server-days, of whose 584 faults 153 were relapses.
    assert sum(cause.faults for cause in CAUSES.values()) == 584
    assert struck.total() == pytest.approx(4 * 431, rel=0.08)
    assert struck["gpu"] / struck.total() == pytest.approx(126 / 584, abs=0.03)


def test_a_relapse_strikes_the_same_host_after_its_repair(monkeypatch):
    monkeypatch.setattr(failures, "RELAPSES", 1)
    monkeypatch.setattr(failures, "SAME_AGAIN", 1)
    simulation = failing_once("unknown", monkeypatch, 3 * HOUR, repair="1m", job_length="10m", spare_nodes=0)
    simulation.world.run(simulation.duration_ns)
    assert len(simulation.truth) > 1
    assert len({fault.device for fault in simulation.truth}) == 1


@pytest.mark.parametrize("faults", [[], [{"kind": "slow_link", "strength": 0.5}]], ids=["healthy", "slow_link"])
def test_coasting_agrees_with_ticks(faults):
    keys = small(step="40ms") | {"sample_interval": "100ms", "wear": {}, "faults": faults}
    (fast, coasted), (slow, ticked) = (run(keys, 2, duration_ns=400 * MS, engine={"fast_forward": on}) for on in (1, 0))
    assert fast.world.clock.ticked_ns < slow.world.clock.ticked_ns / (2 if faults else 100)
    for ours, theirs in zip(fast.jobs, slow.jobs, strict=True):
        assert np.mean(ours.step_times) == pytest.approx(np.mean(theirs.step_times), rel=0.03 if faults else 0.003)
    sent, exact = (growth(fast, one, "ports").sort("device", "port")["tx_bytes"] for one in (coasted, ticked))
    assert (sent - exact).abs().sum() < 0.03 * exact.sum()


def test_a_storm_stops_transfers_that_never_reach_its_host():
    simulation, batch = run("demo_cluster", duration_ns=20 * SECOND)
    held = growth(simulation, batch, "queues", 15, 20).filter(pl.col("pfc_rx_pause_ns") > 4 * SECOND)
    assert set(held["device"].str.extract("([a-z]+)")) == {"leaf", "spine", "host"}
    assert held["tx_bytes"].max() == 0


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["gpu", "heat", "gpu_bus", "cable", "nic_speed", "server", "unknown"])
def test_a_failure_and_the_restart_after_it_are_one_alert(cause, monkeypatch):
    monkeypatch.setattr(failures, "RELAPSES", 0)
    simulation = failing_once(cause, monkeypatch, 32 * MINUTE)
    batch = concat([simulation.static, simulation.advance(HOUR)])
    assert batch["collectives"]["attempt"].max() == 1
    config = Config(diagnosis={"evaluate_every": "5s"})
    result = score_detectors(Simulated(Run(cause, "", 0, ""), {}, batch, truth_of(simulation)), config)
    assert (result.faults, result.alerts, result.mistakes) == (1, 1, [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cluster": {"spare_nodes": 7}}, "there are 8 nodes"),
        ({"jobs": [{"name": "a", "collectives": [{"bytes": 1}]}]}, "leave `jobs` out"),
    ],
)
def test_an_impossible_cluster_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Simulation(build_scenario(small() | keys))
