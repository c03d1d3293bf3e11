"""Loads that can be worked out by hand, and the routing modes against independent methods."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog

from fabricscope.analytics.capacity.routing import rebalanced
from fabricscope.model.errors import InputError
from tests.capacity.fabrics import clos, study_of


def load_on(load, device, peer):
    return load.links.filter(device=device, peer_device=peer)["utilization"].to_list()


@pytest.mark.parametrize(("uplinks", "expected"), [(2, 1.4), (3, 1.05), (4, 0.7 * 4 / 3), (8, 0.8)])
def test_losing_one_of_some_equal_uplinks_at_70_percent(uplinks, expected):
    study = study_of(clos(4, uplinks, uplinks), 0.7)
    assert study.now.max_utilization == 0.7
    assert study.after([f"leaf0:p{uplinks + 1}"]).max_utilization == pytest.approx(expected)
    assert study.after(["spine0"]).max_utilization == pytest.approx(expected)
    ranking = study.rank()
    assert (ranking.n1_utilization, ranking.worst_failure) == (pytest.approx(expected), "spine0")
    assert study.host_load * ranking.safe_scale == pytest.approx((uplinks - 1) / uplinks)


def test_losing_one_plane_of_eight_at_70_percent():
    study = study_of(clos(2, 8, 8, planes=8, gbps=100), 0.7)
    load = study.after(planes=["5"])
    assert (load.max_utilization, load.unreachable_gbps, load.slowdown) == (0.8, 0, 1)
    assert study.rank().distinct().row(0, named=True).items() >= {"failure": "plane 0", "alike": 8}.items()


def test_failures_come_on_top_of_each_other_and_slow_transfers_by_the_overload():
    load = study_of(clos(), 0.7).after(["spine0", "spine1"])
    assert (load.max_utilization, load.slowdown) == (1.4, 1.4)


def test_a_single_homed_leaf_takes_its_hosts_along_but_a_lone_spine_cuts_the_fabric():
    study = study_of(clos(), 0.5)
    load = study.after(["leaf0"])
    assert (load.unreachable_gbps, load.severed_gbps, load.slowdown) == (2 * 4 * 200, 0, None)
    assert study.rank().severing_failure is None
    assert study.rank().distinct("unreachable_gbps")["failure"][0] == "leaf0"
    lone = study_of(clos(spines=1), 0.1).rank()
    assert (lone.severing_failure, lone.verdict[:12]) == ("spine0", "Not N+1 safe")
    apart = study_of([("host0", "leaf0", 400), ("host1", "leaf1", 400)], [("host0", "host1", 10)]).rank()
    assert apart.verdict.startswith("Not N+1 safe: 10 Gb/s already has no path")


@pytest.mark.parametrize("racks", [(1, 1), (2, 3, 4), (9, 2, 1), (5,)])
def test_uniform_load_is_what_every_host_sends_and_receives_whatever_the_racks(racks):
    cables = [(f"host{rack}_{n}", f"leaf{rack}", 400) for rack, size in enumerate(racks) for n in range(size)]
    links = study_of(cables + [(f"leaf{rack}", "spine0", 4000) for rack in range(len(racks))], 0.7).now.links
    at_hosts = links.filter(pl.col("speed_gbps") == 400)["utilization"]
    assert at_hosts.to_list() == pytest.approx([0.7] * 2 * sum(racks))


def test_rails_that_no_switch_joins_are_loaded_each_on_its_own():
    now = study_of([(f"host{n}", f"leaf{n % 2}", 400) for n in range(6)], 0.7).now
    assert (now.max_utilization, now.unreachable_gbps, now.fabric_utilization) == (0.7, 0, None)


DUAL = clos(2, 2, 1, planes=2, gbps=200, uplink_gbps=400, cross_links=1)


@pytest.mark.parametrize("failure", ["host0:p1", "leaf0"])
def test_the_two_failover_modes_of_a_dual_plane_fabric(failure):
    """host2 sends to host0, which has lost its way into the first plane, and host0 answers."""
    demand = [("host2", "host0", 100), ("host0", "host2", 60)]
    steered, detoured = (study_of(DUAL, demand, failover=mode).after([failure]) for mode in ("host", "fabric"))
    assert [load_on(steered, *ends) for ends in (("host2", "leaf1"), ("host2", "leaf3"))] == [[0], [0.5]]
    assert [load_on(detoured, *ends) for ends in (("host2", "leaf1"), ("host2", "leaf3"))] == [[0.25], [0.25]]
    assert (load_on(steered, "spine0", "spine1"), load_on(detoured, "spine0", "spine1")) == ([0], [50 / 400])
    for load in (steered, detoured):
        assert (load_on(load, "leaf2", "host0"), load_on(load, "spine1", "spine0")) == ([0.5], [0])
        assert load.unreachable_gbps == 0


def test_weighting_spares_the_spine_that_has_lost_a_link():
    cables = clos(2, 4, 2, uplink_gbps=400) + [(f"leaf{a}", f"spine{b}", 400) for a in range(2) for b in range(2)]
    worst = {
        split: study_of(cables, 0.6, split=split).after(["leaf1:p5"]).max_utilization for split in ("equal", "weighted")
    }
    assert worst == pytest.approx({"equal": 1.2, "weighted": 0.8})


@pytest.mark.parametrize("seed", range(6))
def test_adaptive_routing_comes_close_to_the_best_split(seed):
    rng, leaves, spines = np.random.default_rng(seed), 4, 3
    speed = rng.choice([100, 400, 400], (leaves, spines))
    pairs = [(a, b) for a in range(leaves) for b in range(leaves) if a != b and rng.random() < 0.6]
    gbps = rng.uniform(20, 200, len(pairs))
    cables = [(f"host{n}", f"leaf{n}", 10_000) for n in range(leaves)]
    cables += [(f"leaf{a}", f"spine{b}", speed[a, b]) for a, b in np.ndindex(speed.shape)]
    demand = [(f"host{a}", f"host{b}", rate) for (a, b), rate in zip(pairs, gbps, strict=True)]

    # Variables: the Gb/s of each pair through each spine, and then the worst utilisation.
    ends = np.array([[[pair[side] == leaf for pair in pairs] for leaf in range(leaves)] for side in (0, 1)])
    carried = np.kron(ends.reshape(-1, len(pairs)), np.eye(spines))
    limits = np.column_stack([carried, -np.tile(speed.ravel(), 2)])
    totals = np.column_stack([np.kron(np.eye(len(pairs)), np.ones(spines)), np.zeros(len(pairs))])
    best = linprog(np.eye(limits.shape[1])[-1], limits, np.zeros(len(limits)), totals, gbps).fun

    adaptive, weighted = (study_of(cables, demand, split=split).now for split in ("adaptive", "weighted"))
    assert best - 1e-6 <= adaptive.max_utilization <= min(1.03 * best, weighted.max_utilization)
    assert adaptive.links.filter(pl.col("device").str.starts_with("spine"))["gbps"].sum() == pytest.approx(gbps.sum())


@pytest.mark.parametrize(("hosts", "spines", "flows"), [(8, 8, 1), (8, 4, 1), (16, 16, 4), (4, 4, 32)])
def test_the_expected_worst_link_under_hashing_matches_random_hashes(hosts, spines, flows):
    leaves = 4
    demand = [(f"host{n}", f"host{(n + hosts) % (leaves * hosts)}", 280) for n in range(leaves * hosts)]
    load = study_of(clos(leaves, hosts, spines), demand, split="hashed", flows=flows).now
    drawn = np.random.default_rng(0).multinomial(hosts * flows, [1 / spines] * spines, (4000, leaves))
    expected = drawn.max(axis=(1, 2)).mean() * 280 / flows / (400 * hosts / spines)
    assert expected * 0.97 <= load.max_utilization <= expected * 1.15
    assert load.links["utilization"].max() == pytest.approx(0.7)


def test_a_flow_with_one_path_is_where_it_is_whatever_the_hash():
    assert study_of(clos(2, 1, 1), [("host0", "host1", 100)], split="hashed").now.max_utilization == 0.25


@pytest.mark.parametrize("split", ["adaptive", "hashed"])
def test_a_ranking_under_load_aware_routing_equals_naming_each_failure(split):
    study = study_of([*clos(2, 2, 2), ("leaf0", "spine0", 100)], 0.5, split=split)
    ranking = study.rank()
    assert ranking.notes == ()
    for failure, utilization in ranking.each().select("failure", "utilization").iter_rows():
        assert utilization == pytest.approx(study.after([failure]).utilization)


def test_a_ranking_says_so_when_it_could_not_afford_every_case(monkeypatch):
    monkeypatch.setattr(rebalanced, "_MOST_WORK", 0)
    study = study_of(clos(), [(f"host{n}", f"host{(n + 5) % 16}", 100 + n) for n in range(16)], split="hashed")
    ranking = study.rank()
    assert ranking.notes[0].startswith("Only the 6 worst of 25 cases")
    assert ranking.n1_utilization == study.after([ranking.worst_failure]).utilization


def test_names_may_hold_colons_and_slashes():
    cables = [("host0", "dc1:leaf/0", 400), ("host1", "dc1:leaf/0", 400), ("host2", "dc1:leaf/0", 400)]
    study = study_of(cables, 0.5)
    assert study.after(["dc1:leaf/0:p1"]).unreachable_gbps == 400
    assert study.after(["dc1:leaf/0"]).unreachable_gbps == 600
    with pytest.raises(InputError, match="dc1:leaf/0 has no port 'p9'"):
        study.after(["dc1:leaf/0:p9"])
    with pytest.raises(InputError, match="no device 'dc2:leaf/0'"):
        study.after(["dc2:leaf/0"])
