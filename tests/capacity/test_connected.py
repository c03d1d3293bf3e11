"""A worn fabric of eight planes, on which a leaf fails and a NIC storms."""

from itertools import chain

import pytest

from benchmarks.connected_load import N1_AFTER_FAILURE, ConnectedLoad
from benchmarks.tiles import misdiagnoses
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.correlator import Correlator
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.ingest.store import Store
from fabricscope.recorder import Recorder
from tests.capacity.fabrics import outlook_of


@pytest.mark.slow
def test_each_fault_is_one_incident_and_the_check_needs_only_the_correlators_news(tmp_path):
    load, store, config = ConnectedLoad(512, 10), Store.create(tmp_path), Config()
    recorder, correlator, incidents = Recorder(config, store), Correlator(config.diagnosis), {}
    for number, batch in enumerate(chain([load.static], load)):
        digest = recorder.take(batch)
        if static := recorder.changed_static():
            correlator.describe(static)
        incidents |= {one.id: one for one in correlator.feed(digest, BEFORE_ALL)}
        if number == 3:  # the store gets only the polls before the failure
            recorder.write()
    incidents |= {one.id: one for one in correlator.settle(last=True)}
    recorder.close()
    assert misdiagnoses(list(incidents.values()), load.truth) == []
    (storm,) = (one for one in incidents.values() if one.kind == "pause_storm")
    assert {(one.device, one.port) for one in storm.victims} == set(map(load.topology.port_name, load.held))
    outlook = outlook_of(store, CapacitySettings(), news=correlator.ports.broken_links().rows())
    assert outlook.n1_utilization == pytest.approx(N1_AFTER_FAILURE, abs=0.002)
    assert list(outlook.advisories) == ["n1_headroom"]
