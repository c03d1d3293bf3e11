"""Each mechanism against an answer that can be worked out by hand."""

import numpy as np
import polars as pl
import pytest

from fabricscope.model.units import MS, SECOND
from fabricscope.synth.outcome import outcome_of
from tests.synth.runs import growth, incast, run

PFC_ALONE = {"congestion_control": "none"}
LINE = 50 * 0.95 * 4096 / 4178  # payload bytes a nanosecond that a 400G rank drives


def training(collective, ranks=16, **keys):
    job = {
        "name": "job",
        "ranks": ranks,
        "compute": "10ms",
        "jitter": 0,
        "collectives": [{"bytes": 10**9, **collective}],
    }
    return {"topology": "leaf-spine", "routing": {"balance": "spray"}, "duration": "300ms", "jobs": [job], **keys}


def transfer_ns(document, **overrides):
    simulation, _ = run(document, **overrides)
    return np.median(simulation.jobs[0].step_times) - 10 * MS


@pytest.mark.parametrize(
    ("collective", "sent"),
    [
        ({"op": "all_reduce"}, 2 * 15 / 16),
        ({"op": "all_gather"}, 15 / 16),
        ({"op": "reduce_scatter"}, 15 / 16),
        ({"op": "all_to_all"}, 15 / 16),
        ({"algorithm": "tree"}, 2),
        ({"algorithm": "hierarchical"}, 2 * 7 / 8 + 1 / 8),
    ],
)
def test_a_collective_takes_as_long_as_its_busiest_rank_sends(collective, sent):
    assert transfer_ns(training(collective)) == pytest.approx(sent * 1e9 / LINE, rel=0.01)


def test_one_late_rank_stalls_the_step():
    _, batch = run(training({}, faults=[{"kind": "straggler", "rank": 5, "strength": 1}]))
    rows = batch["collectives"].filter(op="all_reduce", step=2).sort("duration_ns")
    assert rows["rank"][0] == 5
    assert rows["duration_ns"][1] - rows["duration_ns"][0] == pytest.approx(15 * MS, rel=0.01)


def test_oversubscription_slows_scattered_ranks_and_not_packed_ones():
    document = training({}, ranks=32, topology={"preset": "leaf-spine", "oversubscription": 4})
    ideal = 2 * 31 / 32 * 1e9 / LINE
    assert transfer_ns(document) == pytest.approx(ideal, rel=0.01)
    every_hop_crosses = transfer_ns(document, placement="striped", stripe=1, duration="600ms")
    assert every_hop_crosses == pytest.approx(4 * 0.95 * ideal, rel=0.08)


def test_hashing_collides_where_pinning_and_adapting_do_not():
    document = training({}, placement="striped", stripe=1)
    times = {mode: transfer_ns(document, **{"routing.balance": mode}) for mode in ("hash", "pinned", "adaptive")}
    assert times["pinned"] == pytest.approx(times["adaptive"], rel=0.01)
    assert times["hash"] > 1.7 * times["pinned"]


def test_valiant_takes_longer_paths_than_minimal_routing():
    document = training({}, topology="flattened-butterfly", placement="scattered", duration="30ms")
    minimal, valiant = (outcome_of(run(document, **{"routing.balance": mode})[0]).hops for mode in ("spray", "valiant"))
    assert minimal <= 4 < valiant - 0.3


def test_an_ingress_pauses_at_its_dynamic_threshold():
    """Seven ports feed one, so each settles at alpha B / (1 + 7 alpha)."""
    single = {"preset": "leaf-spine", "hosts": 8}
    simulation, _ = run(incast(7, "1ms", topology=single, transport=PFC_ALONE))
    assert outcome_of(simulation).peak_bytes == pytest.approx(7 * 0.125 * 32 * 2**20 / (1 + 7 * 0.125), rel=0.06)


def test_dcqcn_acts_before_pfc():
    with_dcqcn, without = (outcome_of(run(incast(4, "2ms", transport=keys))[0]) for keys in ({}, PFC_ALONE))
    assert with_dcqcn.paused_ns == 0 < without.paused_ns
    assert with_dcqcn.peak_bytes < without.peak_bytes / 2


def test_a_lossy_fabric_drops_and_resends_but_never_pauses():
    _, batch = run(incast(transport={"flow_control": "none", **PFC_ALONE}))
    last = batch["ports"].filter(pl.col("ts_ns") == pl.col("ts_ns").max())
    assert last["retransmits"].sum() == pytest.approx(last["tx_discards"].sum(), rel=0.001)
    assert last["tx_discards"].sum() > 1000
    assert batch["queues"]["pfc_rx_frames"].is_null().all()


def test_credits_wait_without_pause_frames_marks_or_drops():
    _, batch = run(incast(transport={"flow_control": "credits", **PFC_ALONE}))
    assert batch["ports"]["xmit_wait"].max() > 0
    assert batch["queues"]["pfc_rx_frames"].is_null().all()
    assert batch["queues"]["dropped_packets"].max() == batch["queues"]["ecn_marked_packets"].max() == 0


@pytest.mark.parametrize(("cable_m", "drops"), [(None, False), (300, True)])
def test_headroom_must_match_the_cable(cable_m, drops):
    simulation, _ = run(incast(24, topology="super-spine", transport=PFC_ALONE, switch={"cable_m": cable_m}))
    assert outcome_of(simulation).paused_ns > 0
    assert (outcome_of(simulation).dropped_packets > 0) == drops


def test_a_shared_buffer_lets_storage_take_the_room_of_training():
    def training_peak(pool):
        classes = {"training": {"queue": 3, "pool": pool}, "storage": {"queue": 4, "pool": pool}}
        bursts = [
            {"kind": "rebuild", "senders": 7, "burst": "5ms", "every": "1us"},
            {"kind": "incast", "senders": 7, "burst": "1ms", "every": "1us", "start": "3ms"},
        ]
        keys = {"topology": {"preset": "leaf-spine", "hosts": 8}, "classes": classes, "traffic": bursts}
        _, batch = run(incast(transport=PFC_ALONE, duration="8ms") | keys)
        return batch["queues"].filter(queue=3, ts_ns=batch["queues"]["ts_ns"].max())["depth_bytes"].sum()

    assert training_peak("one") < 0.8 * training_peak(None)


def test_the_watchdog_ends_a_storm_s_spread_by_dropping():
    for watchdog in (False, True):
        simulation, batch = run("demo", duration_ns=20 * SECOND, **{"switch.watchdog": watchdog})
        grown = growth(simulation, batch, "queues", 15, 20)
        assert ((grown["pfc_rx_pause_ns"] > SECOND).sum() == 1) == watchdog
        assert (grown["dropped_packets"].sum() > 0) == watchdog


@pytest.mark.parametrize("name", ["dual_plane_link_down", "dual_plane_leaf_down"])
@pytest.mark.parametrize("failover", ["host", "fabric"])
def test_only_fabric_failover_loads_the_cross_links(name, failover):
    simulation, batch = run(name, duration_ns=21 * SECOND, **{"routing.failover": failover})
    links = simulation.static["links"].filter(
        pl.col("a_device", "b_device").str.starts_with("spine").pipe(pl.all_horizontal)
    )
    ports = batch["ports"].join(links, left_on=["device", "port"], right_on=["a_device", "a_port"], how="semi")
    assert (ports["tx_bytes"].max() + ports["rx_bytes"].max() > 10**9) == (failover == "fabric")
    assert all(max(job.step_times) < SECOND for job in simulation.jobs)


def test_traffic_is_lost_until_routing_converges():
    def dropped(convergence):
        document = training({}, faults=[{"kind": "link_down", "start": "15ms"}])
        return outcome_of(run(document, **{"routing.convergence": convergence})[0]).dropped_packets

    assert dropped("0") < 50
    assert dropped("20ms") == pytest.approx(2 * dropped("10ms"), rel=0.1)


def test_losing_one_plane_of_eight_costs_an_eighth():
    document = training({}, topology="flat-planar", routing={"convergence": "0"})
    document["jobs"][0]["efficiency"] = 1
    failed = transfer_ns(document | {"faults": [{"kind": "plane_down"}]})
    assert failed / transfer_ns(document) == pytest.approx(8 / 7, rel=0.01)


@pytest.mark.parametrize("name", ["slow_link", "incast"])
def test_fast_forwarding_agrees_with_ticking_and_skips_most_ticks(name):
    keys = {"faults.0": {"start": "0", "end": None, "spread": "0", "job": "llm-pretrain"}, "engine.tick": "4us"}
    keys |= {
        "duration": "2s",
        "jobs.1.start": "1h",
        "jobs.0.compute": "10ms",
        "jobs.0.collectives.0.at_line_rate": "20ms",
    }
    fast, ticked = (run(name, **keys, **{"engine.fast_forward": mode})[0] for mode in (True, False))
    assert np.mean(fast.jobs[0].step_times) == pytest.approx(np.mean(ticked.jobs[0].step_times), rel=0.05)
    assert fast.world.clock.ticked_ns < ticked.world.clock.ticked_ns / 5


def test_probes_between_sites_take_the_fibre_s_time():
    _, batch = run("healthy", preset="super-spine", duration_ns=2 * SECOND)
    assert batch["probes"]["rtt_ns"].min() < 15_000
    assert batch["probes"]["rtt_ns"].max() == pytest.approx(2 * 10_000 / 0.198, rel=0.2)
