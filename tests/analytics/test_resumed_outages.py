"""Link state that is sent only on change, and a correlator whose look-back does not reach the last change."""

import polars as pl
import pytest

from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.worker.digester import Digester
from fabricscope.model.derived_tables import STORED
from fabricscope.model.tables import DEVICES, LINKS
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH
from tests.capacity.fabrics import clos, links_of

CABLES = LINKS.complete(links_of(clos(leaves=2, hosts=12, spines=2, planes=2)))
SWITCHES = [f"{role}{number}" for role in ("leaf", "spine") for number in range(4)]
PLANES = DEVICES.complete(pl.DataFrame({"device": SWITCHES, "plane": list("AABBAABB")}))
ENDS = pl.concat(CABLES.select(device=f"{end}_device", port=f"{end}_port") for end in "ab")
FAILED = {
    "link_down": ENDS.filter(device="leaf0", port="p1"),
    "switch_down": ENDS.filter(device="leaf0")[:13],
    "plane_down": ENDS.filter(pl.col("device").is_in(["leaf0", "leaf1"])),
}


def started(cabled, still_open=()):
    correlator = Correlator(DiagnosisSettings())
    correlator.describe({"links": CABLES, "devices": PLANES} if cabled else {})
    correlator.tracker.resume(list(still_open), SECOND)
    correlator.worker = Digester((), Topology.build(CABLES if cabled else CABLES.clear(), PLANES))
    return correlator


def kinds_open(correlator, seconds, ports=None, up=True):
    """After these ports have said, once, whether they are up."""
    for second in seconds:
        # Counters are polled all the while.
        rows = ENDS.with_columns(ts_ns=EPOCH + second * SECOND, rx_errors=0, errors=0, interval_ns=SECOND)
        if ports is not None and second == seconds[0]:
            rows = rows.join(ports.with_columns(up=up), on=["device", "port"], how="left")
        digest = correlator.worker.digest({"ports": STORED["ports"].complete(rows)})
        correlator.feed(digest, EPOCH + second * SECOND)
    return [one.kind for one in correlator.tracker.open]


def restarted(kind, cabled=True):
    first = started(cabled)
    kinds_open(first, range(3), ENDS)
    assert kinds_open(first, range(3, 9), FAILED[kind], up=False) == [kind]
    return started(cabled, first.tracker.open)


@pytest.mark.parametrize(("kind", "cabled"), [*((kind, True) for kind in FAILED), ("link_down", False)])
def test_an_outage_stays_open_until_its_ports_are_heard_to_be_up(kind, cabled):
    correlator = restarted(kind, cabled)
    assert kinds_open(correlator, range(100, 110)) == [kind]
    assert kinds_open(correlator, range(110, 120), FAILED[kind]) == []


@pytest.mark.parametrize("kind", ["switch_down", "plane_down"])
@pytest.mark.parametrize("heard", [1, 5])
def test_word_of_a_few_links_neither_ends_an_outage_nor_starts_another(kind, heard):
    correlator, few = restarted(kind), FAILED[kind][:heard]
    assert kinds_open(correlator, range(100, 110), few, up=False) == [kind]
    assert kinds_open(correlator, range(110, 120), few) == [kind]
    assert kinds_open(correlator, range(120, 130), FAILED[kind]) == []
