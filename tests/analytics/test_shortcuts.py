"""The shortcuts that keep a look cheap must give what the long way does."""

import numpy as np
import polars as pl
import pytest

from benchmarks.correlator import links_of, polls
from fabricscope.analytics import correlator
from fabricscope.analytics.detectors.fabric import congestion, plane_imbalance
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.jobs.arrivals import Arrivals
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.analytics.state.ports import fabric, memory
from fabricscope.analytics.state.ports.fabric import SIGNALS
from fabricscope.analytics.state.ports.ports import PortWatch
from fabricscope.analytics.state.topology import layout, wiring
from fabricscope.config import Config
from fabricscope.model.topology import numbered_names
from fabricscope.model.units import MS, SECOND
from fabricscope.recorder import Recorder
from tests.analytics.made_up import EPOCH, FULL, PEERS, STORM, analysis, job, links, queues
from tests.analytics.test_job_faults import slow_rank

PORTS = pl.DataFrame([port.split(":") for port in [*PEERS, "loose:p1"]], ["device", "port"], orient="row")
KEYS = {"queues": PORTS.with_columns(queue=3), "ports": PORTS}
USUAL = {"gbps": 40, "tx_gbps": 45, "depth_bytes": 1e3, "peak_bytes": 2e3, "up": 1, "speed_gbps": 100}


def random_looks(absent):
    """Mostly calm ports, each now and then silent, idle, overfull or troubled."""
    rng, watch = np.random.default_rng(0), PortWatch((3,), 60_000)
    watch.describe({"links": links()})
    for second in range(80):
        for table, keys in KEYS.items():
            series = np.flatnonzero(rng.random(len(keys)) < (0.7 if table == "queues" else 0.2))
            signals = {
                name: rng.choice([USUAL.get(name, 0), 0, 0.5, 1e6, np.nan], len(series), p=[0.9] + [0.025] * 4)
                for name in SIGNALS[table]
                if name not in absent
            }
            rows = pl.DataFrame({"series": series, "ts_ns": EPOCH + second * SECOND, "interval_ns": SECOND, **signals})
            if rows.height:
                watch.expect({table: rows}, KEYS)
                watch.add(table, rows, 0)
        now = watch.fabric(EPOCH + second * SECOND, 0)
        reals = [name for name in now.measures.dtype.names if now.measures.dtype[name] == np.float32]
        yield {name: now.measures[name].copy() for name in reals} | {"flags": np.array(now.flags)}


@pytest.mark.parametrize("absent", [(), ("paused_fraction",), ("paused_fraction", "pausing_fraction", "tx_gbps")])
def test_a_calm_port_measures_the_same_as_its_whole_link(monkeypatch, absent):
    quick = list(random_looks(absent))
    monkeypatch.setattr(fabric, "measure_calm", lambda read, *rest: rest[-1].put(read >> 1, True))
    np.testing.assert_equal(quick, list(random_looks(absent)))


def large_fabric(scale):
    """After 50 s of polls 10 s apart, with the throughput of each port scaled."""
    cables, watching = links_of(512), correlator.Correlator(DiagnosisSettings())
    watching.describe({"links": cables})
    for second, digest in enumerate(polls(cables, 10, 50)):
        digest.rows["queues"] = digest.rows["queues"].with_columns(pl.col("gbps") * scale)
        watching.feed(digest, EPOCH + second * SECOND)
    return watching


@pytest.mark.parametrize("uneven", [1, 0.5])
def test_a_fabric_that_is_learnt_in_parts_and_asked_by_panel_has_the_same_incidents(monkeypatch, uneven):
    scale = pl.when(pl.col("port") == "p3").then(uneven).otherwise(1)
    whole = large_fabric(scale)
    monkeypatch.setattr(memory, "PORTS_A_BEAT", 100)
    monkeypatch.setattr(wiring, "PANEL", 256)
    monkeypatch.setattr(wiring, "_LARGE", 0)
    for module in (layout, congestion, plane_imbalance):
        monkeypatch.setattr(module, "QUORUM", 16)
    parted = large_fabric(scale)
    told = [[(one.id, one.kind, one.root, one.detected_ns) for one in each.tracker.open] for each in (whole, parted)]
    assert told[0] == told[1]
    assert parted.outcomes["plane_imbalance"] == ("finding" if uneven < 1 else "healthy")
    if uneven == 1:
        normal, expected = (each.ports.memory.normal("utilization") for each in (parted, whole))
        assert np.nanmean(np.abs(normal - expected)) < 0.02
        assert np.count_nonzero(np.isnan(normal)) == np.count_nonzero(np.isnan(expected))


def test_more_looks_a_second_open_and_end_nothing_sooner_than_its_samples_allow(monkeypatch):
    def incidents():
        found = analysis(queues=rows, collectives=job(slow_rank)).incidents
        return sorted((one.kind, str(one.root), one.state, round(one.detected_ns / SECOND - 0.3)) for one in found)

    rows = queues(STORM | {"leaf2:p1": FULL | {"drops": 5}})
    each_second = incidents()
    monkeypatch.setattr(correlator, "LONGEST_TICK_NS", 250 * MS)
    sooner = incidents()
    assert len(sooner) > 2
    assert [one[:3] for one in sooner] == [one[:3] for one in each_second]
    assert all(abs(one[3] - other[3]) <= 1 for one, other in zip(sooner, each_second, strict=True))


@pytest.mark.parametrize(("every_s", "most", "tick_ms"), [(2, 12, 1000), (2, 11, 500), (1, 1, 1000)])
def test_a_large_fabric_that_is_polled_slowly_is_looked_at_more_often(monkeypatch, every_s, most, tick_ms):
    monkeypatch.setattr(correlator, "_SAMPLES_A_TICK", most)
    looking = correlator.Correlator(Config().diagnosis)
    looking.feed(Recorder(Config(), None).take({"queues": queues(samples=3, every=every_s * SECOND)}), -1)
    assert looking.tick_ns == tick_ms * MS


@pytest.mark.parametrize("groups", [1, 2])
def test_the_first_ranks_to_finish_a_step_are_not_its_normal(groups):
    rows = job(lambda step, rank: 100 * (1 + rank % 8), steps=2, ranks=8 * groups).with_columns(
        communicator=pl.when(op="all_reduce").then(pl.format("dp{}", pl.col("rank") // 8)), event_ns=EPOCH
    )
    jobs, normals = Jobs(), []
    for finished in (3, 5, 8):
        jobs.add(rows.filter((pl.col("seq") == 0) | (pl.col("rank") % 8 < finished)))
        jobs.update(EPOCH)
        compute = jobs.by_name["train"].compute
        normals.append(compute.normal_ns(compute.steps[1])[0])
    np.testing.assert_equal(normals, [np.nan, 400 * MS, 400 * MS])


@pytest.mark.parametrize("first_rank", [0, 2**40])
def test_arrivals_are_in_order_of_rank_and_the_last_of_a_repeat_stands(first_rank):
    rows = job(steps=2, ranks=3).with_columns(pl.col("rank") + first_rank, event_ns=EPOCH)
    arrivals = Arrivals(pl.concat([rows.with_columns(duration_ns=pl.lit(1, pl.Int64)), rows.reverse()]))
    assert (arrivals.rank - first_rank).tolist() == [0, 1, 2] * 4
    assert arrivals.duration_ns.min() == 100 * MS


def test_names_are_numbered_as_they_appear_row_by_row():
    names, places = numbered_names(pl.Series(["b", "c", "b"]), pl.Series(["a", "b", "d"]))
    assert (names.to_list(), places.tolist()) == (["b", "a", "c", "d"], [0, 1, 2, 0, 0, 3])
