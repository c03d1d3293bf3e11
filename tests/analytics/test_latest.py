"""Which of the ports that workers have sent the correlator looks at in every snapshot."""

import polars as pl

from fabricscope.analytics.state.ports.latest import ROW, Latest
from fabricscope.ingest.wire.digest_tables import PORT_SAMPLES
from fabricscope.model.units import SECOND


def add(latest, second, snapshot, **values):
    """A sample of one port that is polled every 10 s. The last snapshot was at the second `snapshot`."""
    times = {"ts_ns": second * SECOND, "sampled_ns": second * SECOND, "interval_ns": 10 * SECOND}
    rows = PORT_SAMPLES.complete(pl.DataFrame([{"device": "leaf0", "port": "p1", **times, **values}]))
    latest.add(latest.admit(rows), slice(None), snapshot * SECOND + 1, SECOND)
    return latest.notable_until_ns[0] >= second * SECOND


def test_a_calm_sample_ends_it_but_one_of_other_signals_does_not():
    latest = Latest()
    assert add(latest, 10, 9, level=2, errors=5)
    assert add(latest, 15, 14, level=0, tx_gbps=1)
    assert not add(latest, 20, 19, level=0, errors=0)


def test_events_that_no_snapshot_has_seen_outlast_a_calm_sample():
    latest = Latest()
    add(latest, 10, 9, level=2, errors=5)
    assert add(latest, 11, 9, level=0, errors=0)
    assert latest.values[ROW["errors"], 0] == 5
