"""Each rule finds a fault planted in a clean preset, and only says that it passed when it had what it needs."""

from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from fabricscope.analytics.audit import RULES, Subject, audit
from fabricscope.analytics.audit.rules.headroom import floor_bytes
from fabricscope.analytics.audit.rules.thresholds import pause_bytes
from fabricscope.analytics.capacity.fabric import ports_named
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.model.tables import SWITCH_SETTINGS
from fabricscope.model.topology import Topology
from fabricscope.synth.presets import PRESETS
from fabricscope.synth.scenario import preset_tables
from tests.capacity.fabrics import clos, links_of

preset = cache(preset_tables)
BLOCKING = {"fractal": 2, "super-spine": 2}


def subject(name="leaf-spine", links=None, settings=(), devices=None, down=(), failover="host", **parameters):
    """A preset, after `links` and `devices` have changed its tables, with more rows of `settings` on top."""
    tables = preset(name, **parameters)
    topology = Topology.build((links or pl.DataFrame)(tables["links"]), (devices or pl.DataFrame)(tables["devices"]))
    rows = pl.concat([tables["switch_settings"], *(SWITCH_SETTINGS.complete(pl.DataFrame([row])) for row in settings)])
    dead = np.zeros(topology.n_ports // 2, bool)
    for one in down:
        dead[ports_named(topology, one) // 2] = True
    plan = Topology.build(tables["links"])
    return Subject(topology, rows, plan, None, dead, BLOCKING.get(name, 1), Routing(failover=failover))


def at(device, port):
    return (pl.col("a_device") == device) & (pl.col("a_port") == port)


def without(*ends):
    return lambda links: links.filter(~pl.any_horizontal(at(*end.split(":")) for end in ends))


def changed(device, port, **values):
    columns = {name: pl.when(at(device, port)).then(pl.lit(value)).otherwise(name) for name, value in values.items()}
    return lambda links: links.with_columns(**columns)


def on_every_switch(**values):
    return [{"device": f"{role}{n}", "queue": 3, **values} for role in ("leaf", "spine") for n in range(4)]


def found(rule, subject):
    return [(one.severity, one.place, one.expected, one.found) for one in audit(subject, [rule]).findings]


def outcomes(subject):
    return {result.rule: result.outcome for result in audit(subject).rules}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [*((name, {}) for name in PRESETS), ("leaf-spine", {"rails": 2}), ("dual-plane", {"rails": 4, "hosts": 64})],
)
def test_clean_presets_are_silent(name, parameters):
    report = audit(subject(name, **parameters))
    # Minimal routing that may take a mesh's dimensions in any order really can deadlock.
    assert {one.rule for one in report.findings} == ({"buffer_cycle"} if name == "flattened-butterfly" else set())
    assert not [one for one in report.rules if one.outcome == "not_enough_data"]


PLANTED = {
    "missing uplink": (
        "uplinks",
        {"links": without("leaf1:p10")},
        ("degraded", "leaf1", "uplinks: 2 to spine1", "1 to spine1"),
    ),
    "uplink on the wrong spine": (
        "uplinks",
        {"links": changed("leaf1", "p10", b_device="spine0", b_port="p99")},
        ("degraded", "leaf1", "uplinks: 2 to spine1, 2 to spine0", "1 to spine1, 3 to spine0"),
    ),
    "uplink to another pod": (
        "uplinks",
        {"name": "three-tier", "links": changed("leaf0", "p5", b_device="spine2", b_port="p99")},
        ("degraded", "leaf0", "uplinks: 2 to spine0, 0 to spine2", "1 to spine0, 1 to spine2"),
    ),
    "no uplinks at all": (
        "uplinks",
        {"links": without(*(f"leaf2:p{n}" for n in range(9, 17)))},
        ("warning", "leaf2", "8 uplinks, like its peers", "0"),
    ),
    "slow uplink": (
        "uplinks",
        {"links": changed("leaf3", "p9", speed_gbps=100.0)},
        ("degraded", "leaf3:p9", "400 Gb/s", "100 Gb/s to spine0"),
    ),
    "uplink down": ("uplinks", {"down": ["spine0:p1"]}, ("degraded", "leaf0:p9", "up", "down, to spine0")),
    "slow host": (
        "host_links",
        {"links": changed("host5", "p1", speed_gbps=200.0)},
        ("degraded", "host5:p1", "400 Gb/s", "200 Gb/s to leaf0"),
    ),
    "plane without a spine": (
        "planes",
        {"name": "multi-plane", "down": ["spine4", "spine5"]},
        ("warning", "plane 1", "6,400 Gb/s between switches, like the largest plane", "3,200 Gb/s (50.0%)"),
    ),
    "host with one link left": (
        "single_homed",
        {"name": "dual-plane", "links": without("host3:p2")},
        ("warning", "host3", "live links to two or more switches", "only leaf0"),
    ),
    "both links on one leaf": (
        "single_homed",
        {"name": "dual-plane", "links": changed("host3", "p2", b_device="leaf0", b_port="p99")},
        ("warning", "host3", "live links to two or more switches", "only leaf0"),
    ),
    "wrong rail": (
        "rails",
        {"rails": 2, "links": changed("host2", "p1", b_device="leaf1", b_port="p99")},
        ("degraded", "host2:p1", "a leaf of rail 0", "leaf1, of rail 1"),
    ),
    "wrong rail, where only NICs are labelled": (
        "rails",
        {
            "rails": 2,
            "links": changed("host2", "p1", b_device="leaf1", b_port="p99"),
            "devices": lambda devices: devices.with_columns(rail=pl.when(role="host").then("rail")),
        },
        ("degraded", "host2:p1", "a leaf of rail 0", "leaf1, of rail 1"),
    ),
    "moved cable": (
        "cabling",
        {"links": changed("host2", "p1", b_port="p99")},
        ("warning", "host2:p1", "leaf0:p3", "leaf0:p99"),
    ),
    "missing cable": ("cabling", {"links": without("host2:p1")}, ("warning", "leaf0:p3", "host2:p1", "no link")),
    "cable of another speed": (
        "cabling",
        {"links": changed("host2", "p1", speed_gbps=100.0)},
        ("degraded", "host2:p1", "400 Gb/s", "100 Gb/s"),
    ),
    "one switch with a smaller alpha": (
        "settings_drift",
        {"settings": [{"device": "spine2", "queue": 3, "alpha": 1 / 64}]},
        ("degraded", "spine2:p1, p2 and 6 more, queue 3", "alpha 0.125, as on 24 of 32 like ports", "0.015625"),
    ),
    "one port with its own Kmin": (
        "settings_drift",
        {"settings": [{"device": "leaf1", "port": "p2", "kmin_bytes": 5000}]},
        ("degraded", "leaf1:p2, queue 3", "kmin_bytes 200,000, as on 31 of 32 like ports", "5,000"),
    ),
    "a longer cable than configured": (
        "headroom",
        {
            "links": changed("leaf0", "p9", length_m=300.0),
            "settings": [{"device": "spine0", "port": "p1", "headroom_bytes": 10**6}],
        },
        ("warning", "leaf0:p9, queue 3", "at least 217,791 B for 300 m at 400 Gb/s", "145,977 B"),
    ),
    "alpha so small that PFC comes first": (
        "pfc_before_ecn",
        {"settings": [{"device": "spine2", "queue": 3, "alpha": 1 / 64}]},
        (
            "warning",
            "spine2:p1, p2 and 6 more, queue 3",
            "Kmin below Kmax, and Kmax below 466 kB, where 8 congested ports pause",
            "Kmin 200 kB, Kmax 800 kB; one port alone pauses at 516 kB",
        ),
    ),
    "ECN off": (
        "pfc_before_ecn",
        {"settings": [{"device": "leaf1", "port": "p2", "queue": 3, "ecn": False}]},
        ("warning", "leaf1:p2, queue 3", "ECN on", "off"),
    ),
    "storage in the training pool": (
        "shared_buffer",
        {"settings": [{"device": "leaf1", "queue": 4, "traffic": "storage", "pool": "training"}]},
        ("warning", "leaf1, pool training", "training traffic alone", "also queue 4 (storage)"),
    ),
    "storage in the training queue": (
        "shared_buffer",
        {"settings": [{"device": "leaf1", "queue": 3, "traffic": "training, storage"}]},
        ("warning", "leaf1, queue 3", "training traffic alone", "training, storage"),
    ),
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_fault_is_the_one_finding_of_its_rule(case):
    rule, changes, finding = PLANTED[case]
    assert found(rule, subject(**changes)) == [finding]


@pytest.mark.parametrize(("ratio", "severity"), [(2, "degraded"), (3, "degraded"), (4, "warning")])
def test_oversubscription_is_given_for_the_tier_and_each_switch(ratio, severity):
    findings = found("oversubscription", subject(oversubscription=ratio, hosts=24, hosts_per_leaf=12))
    assert [finding[:2] for finding in findings] == [(severity, place) for place in ("leaf tier", "leaf0", "leaf1")]
    assert findings[1][2:] == ("at most 1:1", f"{ratio}.00:1 (4,800 Gb/s down, {4800 // ratio:,} up)")


def test_a_link_that_is_down_makes_its_leaf_oversubscribed():
    assert found("oversubscription", subject(down=["leaf1:p9"]))[1][1::2] == (
        "leaf1",
        "1.14:1 (3,200 Gb/s down, 2,800 up)",
    )


def test_a_host_off_a_plane_and_a_cable_between_planes():
    assert ("degraded", "host3", "a live link in each of 4 planes", "none in plane 2") in found(
        "planes", subject("multi-plane", down=["host3:p3"])
    )
    crossed = subject("multi-plane", changed("leaf0", "p9", b_device="spine4", b_port="p99"))
    assert ("warning", "leaf0:p9", "an uplink within plane 0", "spine4, in plane 1") in found("planes", crossed)


def test_a_server_with_two_nics_swapped():
    cables = [(f"host{n}", f"leaf{rail ^ (n == 2)}", 400) for n in range(4) for rail in range(2)]
    leaves = pl.DataFrame({"device": ["leaf0", "leaf1"], "rail": ["0", "1"]})
    findings = found("rails", Subject(Topology.build(links_of(cables), leaves)))
    assert [finding[1:3] for finding in findings] == [
        ("host2:p1", "a leaf of rail 0"),
        ("host2:p2", "a leaf of rail 1"),
    ]


def test_a_tier_that_pauses_on_another_priority_than_the_one_below():
    spines = [{"device": f"spine{n}", "queue": queue, "pfc": queue == 4} for n in range(4) for queue in (3, 4)]
    findings = found("settings_drift", subject(settings=spines))
    assert len(findings) == 4
    assert findings[0][2:] == ("lossless queues 4, as on spine0 at the other end", "3")


def test_marking_that_only_comes_too_late_when_the_whole_switch_is_congested():
    findings = found("pfc_before_ecn", subject(settings=on_every_switch(kmax_bytes=1_500_000)))
    assert [(severity, place.split(":")[0]) for severity, place, *_ in findings] == [
        ("degraded", f"leaf{n}") for n in range(4)
    ]


def test_the_formulas_give_their_published_values():
    cases = pl.DataFrame({"gbps": [100, 200, 400, 800, 400], "metres": [5, 100, 300, 100, 10_000]})
    floors = cases.select(floor_bytes(pl.col("gbps"), pl.col("metres"), pl.lit(4200))).to_series() / 1000
    assert floors.to_list() == pytest.approx([34, 63, 218, 167, 5117], abs=0.5)
    assert [pause_bytes(1 / 8, 120e6, ports) for ports in (1.0, 128.0)] == pytest.approx([13.3e6, 0.88e6], rel=0.01)


def test_missing_links_that_force_valleys_close_a_real_cycle():
    """Each leaf keeps two neighbouring spines of four, so opposite leaves must talk through a third."""
    down = [f"leaf{leaf}:p{9 + (leaf + far) % 4 + twin}" for leaf in range(4) for far in (2, 3) for twin in (0, 4)]
    broken = subject(down=down)
    findings = found("buffer_cycle", broken)
    assert len(findings) == 2
    live = set(broken.ports.filter("up").select("device", "peer_device").iter_rows())
    for _, place, *_ in findings:
        loop = place.split(" > ")
        assert (len(loop), loop[0]) == (9, loop[-1])
        assert set(pairwise(loop)) <= live


@pytest.mark.parametrize("down", [["host0:p1"], ["leaf0"], ["leaf0", "leaf5"], ["host0:p1", "host9:p2"]])
def test_detours_over_the_cross_links_of_two_planes_close_no_cycle(down):
    assert outcomes(subject("dual-plane", down=down, failover="fabric"))["buffer_cycle"] == "passed"


def test_a_rule_without_its_data_does_not_pass():
    links = links_of(clos())
    bare = outcomes(Subject(Topology.build(links.with_columns(speed_gbps=None))))
    assert {rule for rule, outcome in bare.items() if outcome == "passed"} == {"buffer_cycle"}
    hosts_only = outcomes(Subject(Topology.build(links.filter(pl.col("a_device").str.starts_with("host")))))
    assert hosts_only["uplinks"] == hosts_only["oversubscription"] == "not_enough_data"
    settings_only = outcomes(Subject(Topology.build(links.clear()), preset("leaf-spine")["switch_settings"]))
    assert {rule for rule, outcome in settings_only.items() if outcome == "not_enough_data"} == RULES.keys() - {
        "settings_drift",
        "shared_buffer",
    }


@pytest.mark.parametrize(
    ("change", "rules"),
    [
        (lambda rows: rows.filter(pl.col("device") != "leaf2"), "settings_drift headroom pfc_before_ecn shared_buffer"),
        (lambda rows: rows.with_columns(alpha=pl.lit(None, pl.Float64)), "pfc_before_ecn"),
        (
            lambda rows: rows.with_columns(pfc=pl.when(pl.col("device") != "leaf2").then("pfc")),
            "headroom pfc_before_ecn",
        ),
    ],
)
def test_settings_with_gaps_do_not_pass(change, rules):
    clean = subject()
    gappy = outcomes(Subject(clean.topology, change(clean.settings), clean.intended))
    assert [rule for rule, outcome in gappy.items() if outcome == "not_enough_data"] == rules.split()


def test_cabling_seen_from_one_switch_blames_none_of_the_others():
    report = audit(subject(links=lambda links: links.filter(b_device="spine0")), ["cabling"])
    assert (report.findings, report.rules[0].outcome) == ([], "not_enough_data")
