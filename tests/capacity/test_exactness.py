"""Folding, sparse routes and incremental failures change no figure."""

from dataclasses import replace

import numpy as np
import pytest

from tests.capacity.fabrics import clos, plain_load, study_of, uneven

MODES = [(split, failover) for split in ("equal", "weighted") for failover in ("host", "fabric")]


def named(row):
    return ((), [row["plane"]]) if row["kind"] == "plane" else ([row["failure"]], ())


def assert_ranking_is_plain(study):
    topology, ranking = study.topology, study.rank()
    between = ~topology.is_host[topology.port_device] & ~topology.is_host[topology.peer_device]
    switches = np.unique(topology.port_device[np.repeat(study.fabric.up, 2) & ~topology.is_host[topology.port_device]])
    kinds = dict(ranking.each()["kind"].value_counts().iter_rows())
    assert (kinds.get("link", 0) + kinds["host_link"], kinds["switch"]) == (study.fabric.up.sum(), len(switches))
    for row in ranking.each().iter_rows(named=True):
        load, lost = plain_load(study, *named(row))
        judged = load[between] if study.fabric_only and study.now.fabric_utilization is not None else load
        found = (row["max_utilization"], row["utilization"], row["unreachable_gbps"])
        assert found == pytest.approx((load.max(), judged.max(), lost), abs=1e-5), row


@pytest.mark.parametrize("seed", range(40))
def test_load_after_several_failures_equals_the_plain_calculation(seed):
    cables, demand = uneven(seed)
    split, failover = MODES[seed % 4]
    study = study_of(cables, demand if seed % 3 else 0.7, split=split, failover=failover)
    rng, topology = np.random.default_rng(seed), study.topology
    fail = [str(rng.choice(topology.names)), ":".join(topology.port_name(rng.integers(topology.n_ports)))]
    load, lost = plain_load(study, fail)
    found = study.after(fail)
    assert np.nan_to_num(found.port_utilization) == pytest.approx(load, abs=1e-8)
    assert (found.max_utilization, found.unreachable_gbps) == pytest.approx((load.max(), lost), abs=1e-5)


@pytest.mark.parametrize("seed", range(100, 124))
def test_every_single_failure_equals_the_plain_calculation(seed):
    cables, demand = uneven(seed)
    split, failover = MODES[seed % 4]
    assert_ranking_is_plain(study_of(cables, demand if seed % 3 else 0.7, seed % 5 < 2, split=split, failover=failover))


@pytest.mark.parametrize("seed", range(200, 208))
def test_every_single_failure_of_broken_islands_equals_the_plain_calculation(seed):
    """Two of the islands are twins, until links go down. A little traffic has no path from the start."""
    cables, demand = [], []
    for prefix, one in zip("xyz", (seed, seed, seed + 100), strict=True):
        own_cables, own_demand = uneven(one)
        cables += [(f"{prefix}-{a}", f"{prefix}-{b}", gbps) for a, b, gbps in own_cables]
        demand += [(f"{prefix}-{a}", f"{prefix}-{b}", gbps) for a, b, gbps in own_demand[:6]]
    split, failover = MODES[seed % 4]
    study = study_of(cables, [*demand, (demand[0][0], demand[-1][1], 5)], seed % 3 > 0, split=split, failover=failover)
    down = np.random.default_rng(seed).choice(study.topology.n_ports, 3)
    assert_ranking_is_plain(replace(study, fabric=study.fabric.without_ports(down)))


@pytest.mark.parametrize("seed", range(8))
def test_racks_of_unlike_hosts_lose_nothing_by_leaving_out_the_arcs_that_cannot_be_the_busiest(seed):
    rng, (split, failover) = np.random.default_rng(seed), MODES[seed % 4]
    demand = [(f"host{a}", f"host{b}", rng.uniform(10, 100)) for a in range(15) for b in rng.choice(15, 2) if a != b]
    study = study_of(clos(3, 5, 3, planes=2, cross_links=seed // 4), demand, True, split=split, failover=failover)
    assert_ranking_is_plain(replace(study, fabric=study.fabric.without([f"leaf{rng.integers(6)}:p6"])))


@pytest.mark.parametrize("failover", ["host", "fabric"])
def test_a_symmetric_fabric_needs_few_cases_and_loses_nothing_by_it(failover):
    study = study_of(clos(3, 3, 4, planes=2, cross_links=2), 0.7, failover=failover)
    ranking = study.rank()
    assert (ranking.n_failures, ranking.outcomes.height) == (18 + 24 + 8 + 14, 2 + 2 + 1 + 4)
    assert_ranking_is_plain(study)


def test_switches_that_only_look_alike_are_told_apart():
    """Each core has two neighbours, but six are in a ring and six in triangles, and detours tell the difference."""
    sides = [[f"spine{side}_{number}" for number in range(12)] for side in "ab"]
    cables = [(f"host{side}", f"leaf{side}", 400) for side in range(2)]
    cables += [(f"leaf{side}", spine, 400) for side in range(2) for spine in sides[side]]
    for first, length in ((0, 6), (6, 3), (9, 3)):
        for step in range(length):
            near = sides[0][first + step]
            cables += [(near, sides[1][first + step], 400), (near, sides[1][first + (step + 1) % length], 100)]
    study = study_of(cables, 0.7)
    assert study.rank().outcomes.filter(kind=2).height == 6
    assert_ranking_is_plain(study)
