import numpy as np
import polars as pl
import pyarrow.dataset as ds
import pytest

from fabricscope.analytics.tails import tails_of
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.tables import COLLECTIVES, PLACEMENT, PROBES
from fabricscope.model.units import MINUTE, MS, SECOND, US
from tests.analytics.made_up import EPOCH, FULL, analysis, job, queues, raised
from tests.environment import samples


def slow_rank(step, rank):
    return 800 if rank == 2 and 20 <= step < 40 else 400


def test_a_straggler_is_named_with_what_it_costs():
    (one,) = analysis(collectives=job(slow_rank), queues=queues()).incidents
    assert (one.kind, one.layer, one.root.ranks, one.root.device) == ("straggler", "compute", (2,), "host2")
    # 20 steps, each 0.4 s late, on 4 GPUs.
    assert one.gpu_hours_lost == pytest.approx(20 * 0.4 * 4 / 3600, rel=0.15)


@pytest.mark.parametrize("first", range(51, 58, 2))
def test_a_straggler_is_one_incident_though_short_transfers_jittered_just_before(first):
    timings = job(
        lambda step, rank: 300 if rank == 1 and step > 60 else 100,
        lambda step: 6.5 if first <= step <= 60 else 3 + step % 2,
        steps=120,
        ranks=3,
    )
    assert raised(collectives=timings) == [("straggler", "train rank 1 on host1")]


def test_without_compute_times_the_last_to_arrive_is_named_with_a_caveat():
    (one,) = analysis(collectives=job(slow_rank).filter(pl.col("op") != "compute")).incidents[:1]
    assert (one.kind, one.root.ranks, one.layer) == ("straggler", (2,), "unknown")
    assert "Compute times" in one.missing[0]


def test_jitter_names_nobody():
    noise = np.random.default_rng(0).lognormal(0, 0.15, (200, 6))
    assert raised(collectives=job(lambda step, rank: 400 * noise[step, rank], steps=200, ranks=6)) == []


def test_a_uniform_slowdown_is_seen_against_the_baseline():
    (one,) = analysis(collectives=job(transfer_ms=lambda step: 100 if step < 20 else 180)).incidents
    assert (one.kind, one.severity, one.root.job) == ("tail_latency", "warn", "train")
    assert "1.8x its baseline" in one.summary


def test_one_long_step_is_no_tail():
    assert analysis(collectives=job(transfer_ms=lambda step: 2000 if step == 30 else 100)).incidents == []


def hung_job():
    rows = job(steps=21).filter((pl.col("step") < 20) | (pl.col("rank") != 1))
    stuck = (pl.col("step") == 20) & (pl.col("op") == "all_reduce")
    return rows.with_columns(duration_ns=pl.when(~stuck).then("duration_ns"))


def test_a_hang_names_the_rank_that_never_entered():
    assert raised(collectives=hung_job(), queues=queues()) == [("hang", "train rank 1 on host1")]


def test_a_hang_ends_when_word_comes_that_its_job_was_killed():
    rows, early = queues(), pl.col("ts_ns") < EPOCH + 20 * SECOND
    killed = PLACEMENT.complete(pl.DataFrame({"job": "train", "rank": range(4), "end_ns": EPOCH + 20 * SECOND}))
    batches = [
        {"collectives": hung_job(), "queues": rows.filter(early)},
        {"placement": killed},
        {"queues": rows.filter(~early)},
    ]
    assert [(one.kind, one.state) for one in analyze_batches(batches, Config()).incidents] == [("hang", "resolved")]


def test_a_hang_that_is_never_heard_of_again_ends_after_an_hour():
    (hang,) = analysis(collectives=hung_job(), queues=queues(every=5 * MINUTE, samples=16)).incidents
    assert (hang.kind, hang.state) == ("hang", "resolved")


@pytest.mark.parametrize(("transfer_ms", "severity"), [(100, "info"), (300, "page")])
def test_congestion_pages_only_if_a_job_suffers(transfer_ms, severity):
    rows = job(transfer_ms=lambda step: transfer_ms if 18 <= step < 33 else 100)
    (one,) = analysis(collectives=rows, queues=queues({"leaf0:p1": FULL})).incidents
    assert (one.kind, one.severity, len(one.jobs)) == ("incast", severity, severity == "page")


def test_a_job_elsewhere_is_not_counted_as_a_victim():
    rows = job(transfer_ms=lambda step: 300 if 18 <= step < 33 else 100, ranks=2)
    found = {one.kind: one for one in analysis(collectives=rows, queues=queues({"leaf2:p1": FULL})).incidents}
    assert (found["incast"].jobs, found["tail_latency"].root.job) == ((), "train")


@pytest.mark.parametrize(("rtt", "expected"), [(40 * US, []), (2 * MS, ["tail_latency"]), (None, ["tail_latency"])])
def test_probes_alert_on_real_delay_and_loss(rtt, expected):
    rows = [(EPOCH + t * SECOND, "host0", "host4", rtt if 20 <= t < 30 else 5 * US) for t in range(40)]
    assert [kind for kind, _ in raised(probes=pl.DataFrame(rows, schema=PROBES.schema, orient="row"))] == expected


def test_tails_with_and_without_waiting():
    rows = job(slow_rank, lambda step: 100 + step)
    (tail,) = tails_of(ds.dataset(rows.to_arrow())).to_dicts()
    durations = rows.filter(op="all_reduce")["duration_ns"].to_numpy()
    assert (tail["n"], tail["max_ns"], tail["status"]) == (240, 539 * MS, "degraded")
    assert [tail["p50_ns"], tail["p99_ns"]] == pytest.approx(np.quantile(durations, [0.5, 0.99]))
    assert [tail["transfer_p50_ns"], tail["transfer_p99_ns"]] == pytest.approx([129.5 * MS, 158.41 * MS])


@pytest.mark.parametrize(
    ("name", "ranks"), [("slow_worker", [(0,)]), ("heavy_last_stage", []), ("uneven_sequences", [])]
)
def test_production_jobs(name, ranks):
    import fabricscope

    incidents = fabricscope.analyze(samples(f"jobs/{name}")).incidents
    assert [one.root.ranks for one in incidents if one.kind == "straggler"] == ranks
    assert not any(one.layer == "fabric" for one in incidents)


@pytest.mark.parametrize("other", ["TRAIN", "train.", "\uff54rain"])
def test_job_names_that_are_nearly_the_same_get_a_note(other):
    notes = analysis(collectives=pl.concat([job(steps=2), job(steps=2, name=other)])).notes
    assert any("nearly the same" in note and repr(other) in note for note in notes)


def test_stalls_at_a_fixed_period_are_a_checkpoint_only_if_they_wait_for_one_rank():
    def stalling(late):
        return job(lambda step, rank: 2400 if step % 4 == 2 and rank == late(step) else 400, steps=40)

    assert raised(collectives=stalling(lambda step: step // 4 % 4)) == [("tail_latency", "train")]
    assert raised(collectives=stalling(lambda step: 0)) == []


@pytest.mark.parametrize("first_step_ms", [1200, 30_000])
def test_a_rank_that_is_slow_from_the_start_is_charged(first_step_ms):
    rows = job(lambda step, rank: first_step_ms if step == 0 else 1200 if rank == 1 else 400)
    (straggler,) = [one for one in analysis(collectives=rows).incidents if one.severity != "info"]
    assert straggler.jobs[0].gpu_hours_lost == pytest.approx(4 * 59 * 0.8 / 3600, rel=0.15)


def test_a_checkpoint_is_no_hang_in_an_attempt_that_began_with_quick_steps():
    first = job(lambda step, rank: 3000, steps=40).with_columns(attempt=0)
    second = job(lambda step, rank: 15_000 if (step, rank) == (12, 0) else 300 if step < 12 else 3000, steps=30)
    later = second.with_columns(pl.col("start_ns") + 130 * SECOND, attempt=1)
    assert raised(collectives=COLLECTIVES.complete(pl.concat([first, later]))) == []


@pytest.mark.parametrize("poll_s", [1, 15])
def test_transfers_that_keep_stalling_and_ending_page_as_a_hang_only_once(poll_s):
    rows = job(lambda step, rank: 900, lambda step: 9000 if step in (20, 40, 55, 62, 90, 97) else 100, steps=150)
    entered = rows.filter(op="all_reduce").with_columns(duration_ns=pl.lit(None, pl.Int64))
    counters = queues(samples=200 // poll_s, every=poll_s * SECOND)
    timings = pl.concat([entered, rows, job(steps=400, name="keeps the clock going")])
    found = analysis(collectives=timings, queues=counters).incidents
    assert [(one.kind, one.relapses) for one in found] == [("tail_latency", 1)]


@pytest.mark.parametrize("repeated", [False, True])
def test_a_hung_job_that_is_placed_anew_does_not_blame_its_new_hosts(repeated):
    def placed(first_host, **times):
        hosts = [f"host{(first_host + rank) % 6}" for rank in range(4)]
        times = {name: EPOCH + seconds * SECOND for name, seconds in times.items()}
        return PLACEMENT.complete(pl.DataFrame({"job": "train", "rank": range(4), "host": hosts, **times}))

    placement = pl.concat([placed(0, start_ns=0, end_ns=20), placed(2, start_ns=22)])
    rows, early = queues(samples=200), pl.col("ts_ns") < EPOCH + 30 * SECOND
    # A worker that has restarted sends its last rows again.
    again = {"collectives": hung_job().filter(pl.col("step") == 20)} if repeated else {}
    batches = [
        {"placement": placement, "collectives": hung_job(), "queues": rows.filter(early)},
        again | {"queues": rows.filter(~early)},
    ]
    (hang,) = analyze_batches(batches, Config()).incidents
    assert (hang.root.device, hang.state, hang.relapses) == ("host1", "resolved", 0)


def test_a_checkpoint_of_rank_0_is_no_hang_when_other_groups_wait_for_its_peers():
    """Ranks 0 and 1 share a tensor group, as do 2 and 3. Then all four meet, a second later."""
    rows, now = [], EPOCH
    for step in range(30):
        computed = [now + (14 if step == 20 and rank == 0 else 1) * SECOND for rank in range(4)]
        paired = [max(computed[rank & 2 : (rank & 2) + 2]) + 10 * MS for rank in range(4)]
        end = max(paired) + SECOND
        for rank in range(4):
            parts = [
                ("compute", None, 4, now, computed[rank]),
                ("all_reduce", f"tp{rank // 2}", 2, computed[rank], paired[rank]),
                ("all_reduce", "dp", 4, paired[rank], end),
            ]
            rows += [("train", step, step, rank, op, *more, start, left - start) for op, *more, start, left in parts]
        now = end
    names = ["job", "seq", "step", "rank", "op", "communicator", "n_ranks", "start_ns", "duration_ns"]
    assert raised(collectives=COLLECTIVES.complete(pl.DataFrame(rows, names, orient="row"))) == []


@pytest.mark.parametrize(("first", "found"), [(0, []), (1, ["tail_latency"])])
def test_the_first_step_and_two_checkpoints_are_no_tail(first, found):
    rows = job(lambda step, rank: 3000 if step in (first, 5, 45) else 400, steps=50)
    assert [one.kind for one in analysis(collectives=rows).incidents] == found
