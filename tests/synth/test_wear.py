"""Wear shows where its truth says, each kind by itself, and leaves the jobs' pace and the fault as they were."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

from fabricscope.model.errors import InputError
from fabricscope.model.schema import concat
from fabricscope.model.tables import TABLES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND
from fabricscope.synth.presets import PRESETS
from fabricscope.synth.scenario import describe, load_scenario, scored_names
from fabricscope.synth.simulation import Simulation
from tests.synth.runs import growth, run
from tests.synth.test_command import invoke

LINK_WEAR = dict.fromkeys(("dead_hosts", "dead_uplinks", "flapping_hosts", "flapping_uplinks"), 2)
BREAKS = {"evaluate_every": 8, "checkpoint_every": 8, "restart_every": 8}


@cache
def clean():
    return run("healthy")[1]


def worn(**wear):
    return run("healthy", wear=wear)


def at(rows, ports):
    return rows.join(
        pl.DataFrame(list(ports), ["device", "port"], orient="row"), on=["device", "port"], maintain_order="left"
    )


def ports_of(simulation, kind):
    return [port for part in simulation.worn if part.kind == kind for port in part.ports]


def steps(batch, job="llm-pretrain"):
    """Each step's attempt, start and longest and shortest compute, in order."""
    rows = batch["collectives"].filter(job=job, op="compute").group_by("attempt", "step")
    return rows.agg(pl.min("start_ns"), most=pl.max("duration_ns"), least=pl.min("duration_ns")).sort("start_ns")


def test_without_the_key_nothing_is_worn():
    simulation, batch = run("healthy", duration_ns=SECOND)
    assert simulation.worn == []
    assert batch["collectives"]["attempt"].is_null().all()


def test_worn_links_are_cabled_and_change_nothing_else():
    simulation, batch = worn(**LINK_WEAR)
    topology = Topology.build(simulation.static["links"], simulation.static["devices"])
    assert (topology.notes, topology.n_ports) == ((), simulation.world.topology.n_ports + 16)
    assert batch["collectives"].equals(clean()["collectives"])
    added = [port for part in simulation.worn for port in part.ports]
    assert sorted(added) == sorted(topology.ports[-16:].rows())
    assert batch["queues"].height - at(batch["queues"], added).height == clean()["queues"].height
    assert at(batch["ports"], added)["tx_bytes"].max() == 0
    assert not at(batch["ports"], ports_of(simulation, "dead_host") + ports_of(simulation, "dead_uplink"))["up"].any()
    off = {part.device for part in simulation.worn if part.kind == "dead_host"}
    assert set(topology.names) - set(batch["ports"]["device"]) == off
    changes = growth(simulation, batch, "ports").filter(pl.col("link_transitions") > 0)
    hosts, uplinks = ports_of(simulation, "flapping_host"), ports_of(simulation, "flapping_uplink")
    assert sorted(changes["device", "port"].rows()) == sorted(hosts + uplinks)
    assert at(batch["ports"], uplinks)["up"].mean() < 0.3 < 0.7 < at(batch["ports"], hosts)["up"].mean()


def test_a_spare_host_loses_its_link_when_its_switch_dies():
    wear = {"flapping_hosts": 1, "flap_every": "1d"}
    host, (leaf, _) = run("healthy", duration_ns=SECOND, wear=wear)[0].worn[0].ports
    faults = [{"kind": "switch_down", "device": leaf, "start": "1500ms", "end": "3500ms"}]
    _, batch = run("healthy", duration_ns=5 * SECOND, wear=wear, faults=faults)
    assert at(batch["ports"], [host])["up"].to_list() == [True, True, False, False, True, True]


def test_stray_errors_are_a_few_frames_in_many_millions():
    simulation, batch = worn(stray_errors=3, stray_every="5s")
    erring = growth(simulation, batch, "ports").filter(pl.col("rx_errors") > 0)
    assert sorted(erring["device", "port"].rows()) == sorted(ports_of(simulation, "stray_errors"))
    assert erring["rx_errors"].mean() == pytest.approx(45 / 5, rel=0.5)
    assert (erring["rx_errors"] / erring["rx_bytes"] * 4096).max() < 1e-6


def test_steady_fec_corrects_everything():
    simulation, batch = worn(steady_fec=4)
    noisy = growth(simulation, batch, "ports").filter(pl.col("fec_corrected") > 10**4)
    assert sorted(noisy["device", "port"].rows()) == sorted(ports_of(simulation, "steady_fec"))
    assert batch["ports"]["fec_uncorrected"].max() == batch["ports"]["rx_errors"].max() == 0
    rate = at(batch["ports"], ports_of(simulation, "steady_fec")[:1])["fec_corrected"].diff()
    assert rate.max() < 2 * rate.min()


def test_a_second_collector_reads_the_same_counters_a_little_later():
    simulation, batch = worn(doubled_polls=0.5)
    rows = batch["ports"].with_columns(behind=pl.col("ts_ns") % SECOND)
    second = rows.filter(pl.col("behind") > 0)
    assert set(second["device"]) == {part.device for part in simulation.worn}
    assert (second["device"].n_unique(), second["behind"].n_unique(), second["ts_ns"].n_unique()) == (20, 1, 45)
    assert rows.height - second.height == clean()["ports"].height
    assert rows.select(pl.col("tx_bytes").diff().over("device", "port").min()).item() == 0


def test_late_stamps_move_only_the_time():
    rows = worn(late_polls=0.5)[1]["queues"]
    assert rows.drop("ts_ns").equals(clean()["queues"].drop("ts_ns"))
    late = rows["ts_ns"] - clean()["queues"]["ts_ns"]
    assert late.is_between(0, SECOND // 2).all()
    assert (late > 0).mean() == pytest.approx(0.5, abs=0.1)


def test_a_cached_poll_repeats_the_previous_one_under_a_new_time():
    rows, true = worn(cached_polls=0.2)[1]["ports"], clean()["ports"]
    assert rows["ts_ns"].equals(true["ts_ns"])
    stale = rows["tx_bytes"] != true["tx_bytes"]
    assert rows.select(pl.col("tx_bytes", "rx_bytes").diff().over("device", "port")).filter(stale).unique().rows() == [
        (0, 0)
    ]
    assert stale.filter(true["tx_bytes"] > 0).mean() == pytest.approx(0.2, abs=0.05)


def test_a_missed_poll_leaves_out_a_whole_device():
    rows, true = worn(missed_polls=0.2)[1]["ports"], clean()["ports"]
    assert rows.equals(true.join(rows, on=["ts_ns", "device"], how="semi", maintain_order="left"))
    assert rows.height / true.height == pytest.approx(0.8, abs=0.05)


def test_evaluation_steps_are_quick_and_come_in_runs():
    quick = (
        steps(worn(evaluate_every=30)[1]).select(quick=pl.col("most") < 0.15 * SECOND)["quick"].rle().struct.unnest()
    )
    assert set(quick[1:-1].filter(value=False)["len"]) == {30}
    assert quick[:-1].filter(value=True)["len"].is_between(6, 20).all()


def test_a_checkpoint_holds_up_one_step():
    ways = set()
    for seed in range(4):
        simulation, batch = run("healthy", seed, duration_ns=20 * SECOND, wear={"checkpoint_every": 15})
        rows = steps(batch).with_columns(took=pl.col("start_ns").diff())
        saves = [part for part in simulation.worn if part.job == "llm-pretrain"]
        assert 0 < len(saves) - 1 <= (rows["took"] > 2 * rows["took"].median()).sum() <= len(saves)
        ways.add((rows["most"] > 2 * rows["least"]).any())
    assert ways == {True, False}, "rank 0 saves alone, or all ranks do"


def test_a_restart_is_a_new_attempt_and_may_have_another_batch():
    _, batch = worn(restart_every=12)
    attempts = steps(batch).group_by("attempt", maintain_order=True).agg(pl.first("step"), pl.median("most"))
    assert attempts["attempt"].to_list() == list(range(attempts.height))
    assert set(attempts["step"]) == {0}
    assert (attempts["most"] / 0.08 / SECOND).round().n_unique() > 1
    keys = ["job", "attempt", "op", "seq", "rank"]
    assert batch["collectives"].drop_nulls("duration_ns").select(keys).is_unique().all()


@pytest.mark.parametrize("name", ["hang", "straggler", "slow_receiver", "pause_deadlock"])
def test_the_job_that_a_fault_strikes_trains_through_it(name):
    simulation, batch = run(name, duration_ns=36 * SECOND, wear=BREAKS, **{"faults.0.job": "llm-pretrain"})
    (fault,) = simulation.truth
    breaks = [part.start_ns for part in simulation.worn if part.job == "llm-pretrain"]
    assert min(breaks) < fault.start_ns < fault.end_ns <= max(breaks)
    assert not any(fault.start_ns <= start <= fault.end_ns for start in breaks)
    before = steps(batch).filter(pl.col("start_ns") < fault.start_ns)[-3:-1]
    assert before["most"].max() < 1.1 * before["least"].min()


def test_a_job_that_it_spares_goes_on_taking_breaks():
    simulation, _ = run("hang", wear=BREAKS)
    (fault,) = simulation.truth
    during = {part.job for part in simulation.worn if fault.start_ns < part.start_ns < fault.end_ns}
    assert during == {"llm-pretrain", "vision-finetune"} - {fault.job}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_takes_wear_and_no_transfer_is_slower(preset):
    simulation, batch = run("healthy", preset=preset, duration_ns=10 * SECOND, wear="everyday")
    assert all(rows.schema == TABLES[name].schema for name, rows in (batch | simulation.static).items())
    assert Topology.build(simulation.static["links"], simulation.static["devices"]).notes == ()
    assert sum(part.broken for part in simulation.worn) == (2 if preset == "scale-up" else 4)
    transfers = batch["collectives"].filter(pl.col("bytes") > 10**6).group_by("job", "attempt", "seq")
    took = transfers.agg(pl.min("duration_ns")).group_by("job").agg(ratio=pl.max("duration_ns") / pl.min("duration_ns"))
    assert took["ratio"].max() < 1.02


def test_worn_telemetry_does_not_depend_on_how_time_is_divided():
    scenario = load_scenario("healthy", telemetry="messy", overrides={"wear": "everyday", "duration": "15s"})
    whole, simulation = Simulation(scenario).advance(15 * SECOND), Simulation(scenario)
    for name, rows in concat([simulation.advance(770_000_000) for _ in range(20)]).items():
        assert rows.sort(pl.all()).equals(whole[name].sort(pl.all()))


def scaled_back(simulation):
    scale, epoch = simulation.scenario.spec.time_scale, simulation.epoch_ns
    return [
        replace(fault, start_ns=round((fault.start_ns - epoch) / scale, -5), end_ns=(fault.end_ns - epoch) / scale)
        for fault in simulation.truth
    ]


def test_a_time_scale_gives_the_same_fault_with_as_many_polls_and_steps():
    (quick, _), (slow, batch) = run("pause_deadlock"), run("pause_deadlock", time_scale=15)
    assert scaled_back(slow) == scaled_back(quick)
    assert np.diff(batch["ports"]["ts_ns"].unique().sort()).tolist() == [15 * SECOND] * 45
    for fast_job, slow_job in zip(quick.jobs, slow.jobs, strict=True):
        assert np.median(slow_job.step_times) == pytest.approx(15 * np.median(fast_job.step_times), rel=0.02)
    assert batch["queues"]["pfc_rx_pause_ns"].max() > 15 * 15 * SECOND


def test_a_time_scale_leaves_slow_counters_as_slow_as_they_are():
    polls = load_scenario("healthy", telemetry="sonic", overrides={"time_scale": 15}).spec.telemetry
    assert (polls.pfc_interval, polls.queue_interval, polls.watermark_interval) == (
        15 * SECOND,
        15 * SECOND,
        60 * SECOND,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", scored_names())
def test_wear_and_slow_polls_leave_every_scenario_its_faults(name):
    preset = describe(name)[1][0]
    expected = scaled_back(run(name, preset=preset, duration_ns=19 * SECOND)[0])
    assert (
        scaled_back(run(name, preset=preset, duration_ns=15 * 19 * SECOND, wear="everyday", time_scale=15)[0])
        == expected
    )


def test_truth_json_lists_the_worn_parts(tmp_path):
    invoke("simulate", "healthy", "--wear", "--set", "wear.dead_hosts=0", "--duration", "2s", "--out", tmp_path)
    kinds = {part["kind"] for part in json.loads((tmp_path / "truth.json").read_text())["worn"]}
    assert kinds >= {"dead_uplink", "flapping_host", "flapping_uplink", "stray_errors", "steady_fec", "doubled_polls"}
    assert "dead_host" not in kinds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"wear": "heavy"}, "wear.profile: expected one of none, everyday"),
        ({"wear": True}, "wear: expected keys and values"),
        ({"wear.dead_host": 1}, "did you mean dead_hosts"),
        ({"wear.missed_polls": 1}, "wear.missed_polls"),
        ({"time_scale": 0}, "time_scale"),
        ({"time_scale": 2, "flows": "flows.csv"}, "cannot be scaled"),
    ],
)
def test_bad_wear_is_explained(overrides, message):
    with pytest.raises(InputError, match=message):
        load_scenario("healthy", overrides=overrides)
