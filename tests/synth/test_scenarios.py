"""Every named fault shows where its truth says, and nowhere before or after; quiet scenarios harm nothing."""

import math

import numpy as np
import polars as pl
import pytest

from fabricscope.model.schema import concat
from fabricscope.model.tables import TABLES
from fabricscope.model.units import SECOND
from fabricscope.synth.faults import INCIDENT_KINDS
from fabricscope.synth.scenario import describe, load_scenario, scenario_names
from fabricscope.synth.simulation import FOREVER, Simulation
from tests.synth.runs import growth, run

KINDS = INCIDENT_KINDS
QUIET = [name for name in scenario_names() if name.startswith("quiet_") or name == "healthy"]


class Scene:
    """What changed while a fault was on."""

    def __init__(self, simulation, batch):
        self.fault, self.simulation, self.batch = simulation.truth[0], simulation, batch
        start = math.ceil((self.fault.start_ns - simulation.epoch_ns) / SECOND) + 3
        self.queues, self.ports, self.priorities = (
            growth(simulation, batch, name, start, start + 10) for name in ("queues", "ports", "priorities")
        )
        self.during = pl.col("ts_ns").is_between(self.fault.start_ns + SECOND, self.fault.end_ns)
        self.slowdown = max(max(job.step_times) / np.median(job.step_times[:10]) for job in simulation.jobs)

    def at(self, rows, column):
        """Summed over the culprit's link, or over all links of a culprit device."""
        fault, topology = self.fault, self.simulation.world.topology
        ports = topology.ports_of(topology.device_id(fault.device))
        ports = np.array([topology.port_id(fault.device, fault.port)]) if fault.port else ports
        return rows.join(topology.ports[np.r_[ports, ports ^ 1]], on=["device", "port"])[column].sum()

    def congested(self):
        return self.at(self.queues, "ecn_marked_packets") > 0 and self.slowdown > 1.15

    def heard(self):
        return set(self.batch["ports"].filter(self.during)["device"])

    def plane(self):
        return set(self.simulation.static["devices"].filter(plane=self.fault.plane)["device"])

    def rank_times(self, op):
        return self.batch["collectives"].filter(job=self.fault.job, op=op)


SIGNS = {
    "pause_storm": lambda s: s.at(s.queues, "pfc_rx_pause_ns") > 9.99 * SECOND and s.slowdown > 20,
    "pause_deadlock": lambda s: all(
        s.queues.filter(device=device, port=port).select("tx_bytes", "pfc_rx_pause_ns").row(0)
        == (0, pytest.approx(10 * SECOND))
        for device, port in s.fault.cycle or [("none", "none")]
    ),
    "slow_receiver": lambda s: 0 < s.at(s.queues, "pfc_rx_pause_ns") < 9 * SECOND and s.slowdown > 1.15,
    "incast": Scene.congested,
    "ecmp_collision": Scene.congested,
    "overload": Scene.congested,
    "slow_link": Scene.congested,
    "class_interference": lambda s: s.congested() and s.at(s.queues.filter(queue=4), "tx_bytes") > 10**11,
    "link_down": lambda s: s.at(s.batch["ports"].filter(s.during), "up") == s.at(s.ports, "tx_bytes") == 0,
    "link_flap": lambda s: s.at(s.ports, "link_transitions") >= 12,
    "switch_down": lambda s: s.fault.device not in s.heard() and s.at(s.batch["ports"].filter(s.during), "up") == 0,
    "plane_down": lambda s: s.plane() and not s.plane() & s.heard() and 1.05 < s.slowdown < 2,
    "plane_imbalance": lambda s: (
        s.ports.sort("tx_bytes").filter(~pl.col("device").str.contains("host"))["device"][-1] in s.plane()
        and s.slowdown > 1.1
    ),
    "corruption": lambda s: s.at(s.ports, "rx_errors") == s.ports["rx_errors"].sum() > 0,
    "lossless_drop": lambda s: s.at(s.priorities, "ingress_drops") == s.ports["rx_discards"].sum() > 0,
    "straggler": lambda s: (
        (s.rank_times("compute").sort("duration_ns")["rank"][-1],) == s.fault.ranks and s.slowdown > 1.15
    ),
    "hang": lambda s: (
        set(s.rank_times("compute")["rank"])
        - set(s.rank_times("all_reduce").filter(pl.col("duration_ns").is_null())["rank"])
        == set(s.fault.ranks)
    ),
    "gpu_fault": lambda s: (
        s.slowdown > 1.15
        and set(s.batch["gpus"].filter((pl.col("last_xid") > 45) | (pl.col("clock_mhz") < 1500))["device"])
        == {s.fault.device}
    ),
    "degrading_link": lambda s: (
        s.at(s.ports, "fec_corrected") > 0.999 * s.ports["fec_corrected"].sum() and s.ports["rx_errors"].sum() == 0
    ),
    "tail_latency": lambda s: (times := s.rank_times("all_reduce")["duration_ns"]).quantile(0.99) > 5 * times.median(),
    "telemetry_gap": lambda s: s.fault.device not in s.heard() and s.slowdown < 1.05,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_shows_where_and_when_its_truth_says(kind):
    presets, turn = describe(kind)[1], KINDS.index(kind)
    simulation, batch = run(kind, seed=turn, preset=presets[turn % len(presets)])
    assert [fault.kind for fault in simulation.truth] == [kind]
    assert SIGNS[kind](Scene(simulation, batch))
    assert all(rows.schema == TABLES[name].schema for name, rows in (batch | simulation.static).items())
    for start, end in ((0, 13), (simulation.duration_ns / SECOND - 8, 60)):
        calm = growth(simulation, batch, "queues", start, end)
        assert calm["dropped_packets"].max() == 0
        assert kind == "lossless_drop" or calm["pfc_rx_pause_ns"].max() == 0
    assert all(job.step_times[-1] < 1.05 * np.median(job.step_times[:10]) for job in simulation.jobs)


@pytest.mark.parametrize("name", QUIET)
def test_a_quiet_scenario_harms_nothing(name):
    simulation, batch = run(name, duration_ns=32 * SECOND)
    queues = batch["queues"]
    assert simulation.truth == []
    assert queues["dropped_packets"].max() == 0
    assert queues["pfc_rx_pause_ns"].max() < 0.01 * simulation.duration_ns
    assert all(np.quantile(job.step_times, 0.9) < 1.05 * min(job.step_times) for job in simulation.jobs)
    if name == "quiet_marking":
        assert (queues["ecn_marked_packets"] / queues["tx_packets"]).max() > 0.9


def test_every_scenario_loads_on_each_of_its_presets():
    for name in scenario_names():
        assert load_scenario(name, preset=describe(name)[1][-1]).spec.description


def test_the_seed_varies_culprit_and_onset_and_two_faults_stay_apart():
    truths = [run("two_storms", seed, duration_ns=19 * SECOND)[0].truth for seed in range(3)]
    assert all(first.device != second.device for first, second in truths)
    assert len({truth[0].start_ns for truth in truths}) == 3
    assert len({fault.device for truth in truths for fault in truth}) > 2


def test_a_slow_link_that_routing_avoids_reports_its_speed():
    simulation, batch = run("slow_link", 1015, "flattened-butterfly", 20 * SECOND)
    (fault,) = simulation.truth
    assert batch["ports"].filter(device=fault.device, port=fault.port)["speed_gbps"][-1] < 200


def test_the_same_seed_gives_the_same_telemetry_however_time_is_divided():
    _, whole = run("slow_link", duration_ns=20 * SECOND, telemetry="messy")
    simulation, parts = Simulation(load_scenario("slow_link", telemetry="messy"), duration_ns=20 * SECOND), []
    while not simulation.done:
        parts.append(simulation.advance(770_000_000))
    for name, rows in concat(parts).items():
        assert rows.sort(pl.all()).equals(whole[name].sort(pl.all()))


def test_the_demo_s_storm_spreads_over_hops_and_an_injected_fault_takes_effect():
    simulation = Simulation(load_scenario("demo"), duration_ns=FOREVER)
    batch = simulation.advance(30 * SECOND)
    held = growth(simulation, batch, "queues", 14, 25).filter(pl.col("pfc_rx_pause_ns") > 10 * SECOND)
    assert set(held["device"].str.extract("([a-z]+)")) == {"leaf", "spine", "host"}
    fault = simulation.inject("link_down")
    ports = simulation.advance(2 * SECOND)["ports"]
    assert not ports.filter(device=fault.device, port=fault.port)["up"].any()
    assert "plane_down" not in simulation.injectable
    assert not simulation.done
