"""The quick verdict on a drain, against the full calculation."""

import numpy as np
import pytest

from fabricscope.analytics.capacity.drain import Drains
from tests.capacity.fabrics import clos, study_of

DOUBLED = clos(4, 4, 2, uplink_gbps=400) + [(f"leaf{a}", f"spine{b}", 400) for a in range(4) for b in range(2)]


def verdict(cables, load, subject, down=(), unknown=None):
    study = study_of(cables, load)
    gbps = study.after(down).port_gbps.copy()
    dead = np.isnan(gbps)
    if unknown:
        gbps[study.topology.port_id(*unknown)] = np.nan
    safe, said = Drains(study.topology).verdict(gbps.take, dead, *subject.split(":"))
    assert (safe is False) == (" is not safe" in said)
    assert (safe is True) == (" is safe" in said or "already down" in said)
    return said


@pytest.mark.parametrize(
    ("cables", "subject", "down"),
    [
        (clos(), "leaf0:p5", []),
        (clos(), "spine0:p1", []),
        (clos(), "spine0", []),
        (clos(), "spine0", ["spine1"]),
        (clos(), "leaf0:p5", ["leaf0:p6"]),
        (clos(planes=2), "host0:p1", []),
        (clos(planes=4), "leaf0", []),
        (clos(planes=2, cross_links=1), "spine0", []),
        (DOUBLED, "leaf0:p5", []),
        (DOUBLED, "spine1", []),
    ],
)
def test_the_load_afterwards_is_that_of_the_full_calculation(cables, subject, down):
    after = study_of(cables, 0.6).after([*down, subject]).max_utilization
    said = verdict(cables, 0.6, subject, down)
    assert f"to {after:.0%} of line rate" in said
    assert ("is safe" if after <= 1 else "is not safe") in said


@pytest.mark.parametrize(
    ("subject", "changes", "words"),
    [
        ("leaf0", {}, "not safe: host0 and 3 more would be left with no way"),
        ("leaf0:p1", {}, "only live link of host0, so the ranks there stop"),
        ("host0", {}, "stops the ranks on that host"),
        ("spine3", {"down": ["leaf2:p5", "leaf2:p6", "leaf2:p7"]}, "not safe: leaf2 would be left"),
        ("leaf0:p5", {"down": ["spine0"]}, "already down"),
        ("leaf0:p5", {"unknown": ("leaf0", "p6")}, "is unknown"),
        ("leaf0:p5", {"unknown": ("leaf0", "p5")}, "is unknown"),
        ("leaf9", {}, "not in the topology"),
    ],
)
def test_drains_that_no_figure_describes(subject, changes, words):
    assert words in verdict(clos(), 0.3, subject, **changes)


def test_a_drain_that_splits_the_fabric_is_not_safe_at_any_load():
    assert "not safe: it would split the fabric" in verdict(clos(2, 4, 2), 0.05, "leaf0:p5", ["leaf1:p6"])


@pytest.mark.parametrize(
    ("planes", "subject", "down", "words"),
    [
        (3, "host0:p1", ["host1:p2", "host2:p3"], "is safe: the busiest link"),
        (2, "host0:p1", ["host1:p2"], "not safe: it is the only way from host0 to 1 other host."),
        (2, "leaf0:p1", ["host1:p2", "host9:p2"], "not safe: it is the only way from host0 to 2 other hosts."),
        (2, "host0:p1", [f"leaf4:p{port}" for port in range(5, 9)], "the only way from host0 to 12 other hosts."),
    ],
)
def test_a_host_link_is_judged_by_whom_its_host_still_reaches(planes, subject, down, words):
    assert words in verdict(clos(planes=planes), 0.1, subject, down)
