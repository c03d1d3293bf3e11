"""Outages in a fabric of two planes, where each device is polled at its own snapshot."""

import random

import polars as pl
import pytest

from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.tables import LINKS, PORTS
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, analysis, ports

POLL = 10 * SECOND
FAILS_AT = 43 * SECOND
CABLES = [
    *((f"host{h}", plane, f"{plane}-leaf{h // 8}", f"h{h % 8}") for plane in "ab" for h in range(48)),
    *((f"{p}-leaf{n}", f"u{s}", f"{p}-spine{s}", f"l{n}") for p in "ab" for n in range(6) for s in range(3)),
]
ENDS = [end for cable in CABLES for end in (cable, cable[2:] + cable[:2])]


def incidents(down, silent=lambda device: False, gbps=lambda port: 40, seed=0, polls=8):
    """From `FAILS_AT` on, the links with an end that is `down(device, port)` are, and hosts send `gbps(port)`."""
    draw = random.Random(seed)
    phases, rows = {device: draw.randrange(POLL) for device in sorted({end[0] for end in ENDS})}, []
    for device, port, *far in ENDS:
        for at in range(phases[device], polls * POLL, POLL):
            after = max(0, at - FAILS_AT)
            sent = (40 * (at - after) + gbps(port) * after) // 8 if device.startswith("host") else None
            if not (after and silent(device)):
                rows.append((EPOCH + at, device, port, not (after and (down(device, port) or down(*far))), sent))
    ports = PORTS.complete(
        pl.DataFrame(
            sorted(rows), ["ts_ns", "device", "port", "up", "tx_bytes"], orient="row", infer_schema_length=None
        )
    )
    links = LINKS.complete(pl.DataFrame([dict(zip(LINKS.keys, one, strict=False), speed_gbps=100) for one in CABLES]))
    found = analyze_batches([{"links": links}, {"ports": ports}], Config())
    assert "error" not in found.detectors.values()
    return found.incidents


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("still_reports", [False, True])
@pytest.mark.parametrize(
    ("dead", "kind"), [("a-spine1", "switch_down"), ("a-leaf2", "switch_down"), ("a-", "plane_down")]
)
def test_what_dies_whole_is_one_incident(dead, kind, still_reports, seed):
    def is_dead(device, port=None):
        return device.startswith(dead)

    (one,) = incidents(is_dead, lambda device: is_dead(device) and not still_reports, seed=seed)
    assert (one.kind, one.severity) == (kind, "page")
    assert one.detected_ns - EPOCH - FAILS_AT <= POLL + 2 * SECOND


@pytest.mark.parametrize("ports", [["h0"], ["h0", "h1"], ["h0", "u1"]])
def test_links_of_a_live_switch_are_told_within_a_poll(ports):
    found = incidents(lambda device, port: device == "a-leaf2" and port in ports)
    assert [one.kind for one in found] == ["link_down"] * len(ports)
    assert max(one.detected_ns for one in found) - EPOCH - FAILS_AT <= POLL + 3 * SECOND


@pytest.mark.parametrize(
    ("down", "kinds"),
    [
        (lambda device, port: (device, port) == ("b-leaf0", "u0"), ["link_down", "plane_imbalance"]),
        (lambda device, port: (device, port) == ("a-leaf0", "u0"), ["link_down", "plane_imbalance"]),
        (lambda device, port: device == "b-spine0", ["plane_imbalance", "switch_down"]),
        (lambda device, port: device == "a-spine0", ["switch_down"]),
    ],
    ids=["a link of the busy plane", "too small a loss", "a spine of the busy plane", "a spine of the empty plane"],
)
def test_an_outage_explains_only_an_imbalance_that_it_can_cause(down, kinds):
    assert sorted(one.kind for one in incidents(down, gbps={"a": 25, "b": 55}.get, polls=10)) == kinds


def test_what_a_dead_link_says_of_its_siblings_follows_them():
    down_from = {"leaf0:p3": 5, "spine0:p1": 5, "leaf0:p4": 25, "spine1:p1": 25}
    rows = ports(lambda sample, port: {"up": sample < down_from.get(port, 99)})
    for seconds, words in ((24, "1 of 2 like it are up"), (40, "0 of 2 like it are up")):
        found = analysis(ports=rows.filter(pl.col("ts_ns") < EPOCH + seconds * SECOND)).incidents
        assert words in next(one.summary for one in found if "spine0:p1" in one.summary)
