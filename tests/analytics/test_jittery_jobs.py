"""On real hosts short transfers jitter by many times their length. That must not colour a fault that comes later."""

import numpy as np
import polars as pl
import pytest

from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.worker.digester import signals_in
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.wire.digest import Digest
from fabricscope.model.tables import PLACEMENT
from fabricscope.model.units import MS, SECOND
from tests.analytics.made_up import EPOCH, analysis, job

SEEDS = range(12)


def jitter(seed, since=40):
    """Bursts of transfers of 9 to 18 ms, where 3 ms is usual. Some go on to the end."""
    rng = np.random.default_rng(seed)
    calm, busy = rng.integers(0, 60), rng.integers(5, 30)
    slow = rng.uniform(9, 18, 1000)
    return lambda step: slow[step] if step >= since and (step - since) % (calm + busy) < busy else 3 + step % 2 / 4


def began_ns(timings, step):
    return timings.filter(pl.col("step") == step)["start_ns"].min()


def pages(found):
    return [one for one in found.incidents if one.severity == "page"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_straggler_is_the_only_page_and_has_all_its_loss(seed):
    first = 100 + 7 * seed
    timings = job(lambda step, rank: 450 if rank == 1 and first <= step < first + 80 else 150, jitter(seed), 350, 3)
    found = analysis(collectives=timings)
    (one,) = pages(found)
    assert (one.kind, one.root.ranks) == ("straggler", (1,))
    assert one.start_ns == pytest.approx(began_ns(timings, first), abs=SECOND)
    assert one.gpu_hours_lost == pytest.approx(80 * 0.3 * 3 / 3600, rel=0.15)
    assert not any("step time" in other.summary for other in found.incidents)


@pytest.mark.parametrize("absent", [True, False], ids=["a rank is late", "the transfer is stuck"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_hang_has_its_own_onset_and_ends_when_the_job_moves_on(seed, absent):
    at, usual = 200 + 7 * seed, jitter(seed)
    timings = job(
        lambda step, rank: 45_000 if absent and (step, rank) == (at, 2) else 150,
        lambda step: 45_000 if step == at and not absent else usual(step),
        at + 150,
        3,
    )
    (one,) = pages(analysis(collectives=timings))
    assert (one.kind, one.state, one.relapses) == ("hang", "resolved", 0)
    assert one.start_ns == pytest.approx(began_ns(timings, at), abs=SECOND)
    assert one.end_ns == pytest.approx(began_ns(timings, at + 1), abs=2 * SECOND)


@pytest.mark.parametrize("measured", [True, False], ids=["with compute times", "without"])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_heavier_phase_pages_nobody(seed, measured):
    timings = job(lambda step, rank: 450 if step > 200 + seed else 150, jitter(seed), 350, 3)
    assert pages(analysis(collectives=timings if measured else timings.remove(op="compute"))) == []


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_crawl_pages_and_is_over_though_the_jitter_goes_on(seed):
    usual = jitter(seed)
    timings = job(lambda step, rank: 150, lambda step: 303 if 60 <= step < 140 else usual(step), 400, 3)
    (one,) = pages(analysis(collectives=timings))
    assert (one.kind, one.state) == ("tail_latency", "resolved")
    assert one.gpu_hours_lost == pytest.approx(80 * 0.3 * 3 / 3600, rel=0.1)


@pytest.mark.parametrize("at", range(170, 178))
def test_a_hang_neither_ends_a_straggler_nor_shares_its_loss(at):
    def compute_ms(step, rank):
        return 45_000 if (step, rank) == (at, 2) else 450 if rank == 1 and 120 <= step < 250 else 150

    found = pages(analysis(collectives=job(compute_ms, lambda step: 3, 350, 3)))
    lost_s = sorted((one.kind, one.gpu_hours_lost * 3600 / 3) for one in found)
    assert lost_s == [("hang", pytest.approx(45, abs=1.5)), ("straggler", pytest.approx(39, abs=2.5))]


@pytest.mark.parametrize("end", range(100, 104))
def test_a_checkpoint_just_after_slow_transfers_does_not_clear_the_network(end):
    timings = job(
        lambda step, rank: 2000 if (step, rank) == (end + 1, 0) else 330,
        lambda step: 500 if 80 <= step < end else 140,
        end + 30,
    )
    assert [one.layer for one in analysis(collectives=timings.remove(op="compute")).incidents] == ["unknown"]


def test_a_job_that_crawls_and_then_hangs_is_one_incident():
    timings = job(transfer_ms=lambda step: 100 if step < 30 else 60_000 if step == 90 else 1000, steps=92)
    (one,) = analysis(collectives=timings).incidents
    assert one.kind == "hang"
    assert one.start_ns < began_ns(timings, 40)


@pytest.mark.parametrize(("after_ns", "state"), [(2 * MS, "resolved"), (3600 * SECOND, "open")])
def test_the_end_of_the_last_job_ends_its_incident_though_no_row_follows(after_ns, state):
    timings = job(lambda step, rank: 800 if rank == 2 and step > 30 else 400)
    end_ns = timings.select((pl.col("start_ns") + pl.col("duration_ns")).max()).item() + after_ns
    placed = timings.select("job", "rank", "host").unique().with_columns(start_ns=EPOCH, end_ns=end_ns)
    (one,) = analysis(collectives=timings, placement=PLACEMENT.complete(placed)).incidents
    assert (one.kind, one.state) == ("straggler", state)


@pytest.mark.parametrize("planned", [False, True], ids=["an end that has come", "an end that is planned"])
def test_a_running_service_ends_the_incident_once_it_hears_that_the_job_is_over(planned):
    timings = job(lambda step, rank: 800 if rank == 2 and step > 30 else 400)
    placed = PLACEMENT.complete(timings.select("job", "rank", "host").unique().with_columns(start_ns=EPOCH))
    ended, correlator = placed.with_columns(end_ns=EPOCH + 600 * SECOND), Correlator(DiagnosisSettings())
    correlator.describe({"placement": ended if planned else placed})
    changed = correlator.feed(Digest({"collectives": timings}, signals_in("collectives", timings)), AFTER_ALL)
    assert (changed[-1].state, correlator.settle()) == ("open", [])
    correlator.describe({"placement": ended})
    assert [(one.id, one.state) for one in correlator.settle()] == [(changed[-1].id, "resolved")] * (not planned)


def test_a_job_that_outlives_a_stale_placement_is_still_judged():
    timings = job(lambda step, rank: 800 if rank == 2 and (30 < step < 60 or step > 250) else 400, steps=280)
    placed = timings.select("job", "rank", "host").unique().with_columns(start_ns=EPOCH, end_ns=EPOCH + 45 * SECOND)
    correlator, changed = Correlator(DiagnosisSettings()), []
    correlator.describe({"placement": PLACEMENT.complete(placed)})
    for rows in timings.iter_slices(80):
        changed += correlator.feed(Digest({"collectives": rows}, signals_in("collectives", rows)), AFTER_ALL)
        changed += correlator.settle()
    assert (changed[-1].kind, changed[-1].state, changed[-1].relapses) == ("straggler", "open", 1)
