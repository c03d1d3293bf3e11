"""A cluster is always a little broken. Each of the rules of diagnosis, on telemetry that has such wear."""

import json
import random
from types import SimpleNamespace

import polars as pl
import pytest

from fabricscope.analytics.detectors.finding import Finding
from fabricscope.analytics.incidents.persistence import leader
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.state.jobs.baselines import Baselines
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.incident import Root
from fabricscope.model.tables import LINKS, PLACEMENT, PORTS, PRIORITIES, PROBES
from fabricscope.model.units import HOUR, MINUTE, MS, SECOND
from fabricscope.studies.evaluation.runs import Run, diagnose, score_detectors, simulate
from tests.analytics.made_up import EPOCH, FULL, PEERS, STOPPED, STORM, analysis, job, links, ports, queues, raised

SECONDS = (pl.col("ts_ns") - EPOCH) // SECOND
SAMPLES = 60


def stretched(rows, factor):
    return rows.with_columns((pl.col("ts_ns") - EPOCH) * factor + EPOCH)


def spare_link(a, b, state):
    """A link that carries nothing, and its rows. `state(second)` says what differs from a port that is up."""
    cable = LINKS.complete(pl.DataFrame([dict(zip(LINKS.keys, (*a, *b), strict=False), speed_gbps=100)]))
    idle = {"up": True, "rx_bytes": 0, "tx_bytes": 0, "rx_errors": 0, "link_transitions": 0}
    rows = [
        {"ts_ns": EPOCH + second * SECOND, "device": device, "port": port} | idle | state(second)
        for second in range(SAMPLES)
        for device, port in (a, b)
        if not device.startswith("host")
    ]
    return cable, PORTS.complete(pl.DataFrame(rows))


STANDING = {
    "dead": lambda second: {"up": False},
    "slow": lambda second: {"speed_gbps": 25},
    "erring": lambda second: {"rx_errors": 50 * second},
    "flapping": lambda second: {"up": second % 7 != 3, "link_transitions": (second + 4) // 7 + (second + 3) // 7},
}


def faulty_cluster(rng):
    """One fault from 15 s on or later, which slows the job for about 20 s."""
    first, slower_by = rng.randint(15, 25), rng.uniform(2, 5)
    steps, during = range(2 * first, 2 * first + 25), range(first + 1, first + 21)
    kind = rng.choice(["incast", "slow receiver", "drops", "straggler", "no fault of a part"])
    faults = {
        "incast": {"leaf0:p1": FULL},
        "slow receiver": {"leaf0:p1": {"load": 0.2, "paused": 0.6, "depth": 4e6}},
        "drops": {"leaf1:p3": {"drops": 100}},
    }
    timings = job(
        compute_ms=lambda step, rank: 400 + 100 * slower_by * (kind == "straggler" and rank == 2 and step in steps),
        transfer_ms=lambda step: 100 + 100 * slower_by * (kind != "straggler" and step in steps),
        steps=95,
    )
    rows = {"queues": queues(faults.get(kind), during, SAMPLES), "ports": ports(lambda *_: None, SAMPLES)}
    return rows | {"links": links(), "collectives": timings}, 4 * 25 * 100 * MS * slower_by / HOUR


def revisions(**tables):
    """All that a receiver could have heard."""
    return diagnose(SimpleNamespace(static={"links": links()}, telemetry=tables), Config())


def incidents_of(tables):
    return analyze_batches([{"links": tables.pop("links")}, tables], Config()).incidents


@pytest.mark.parametrize("seed", range(16))
def test_a_standing_condition_changes_no_other_incident_and_no_more_is_charged_than_was_lost(seed):
    rng = random.Random(seed)
    tables, hours_lost = faulty_cluster(rng)
    clean, worn = incidents_of(dict(tables)), set()
    for nth in range(rng.randint(1, 3)):
        leaf = f"leaf{rng.randrange(3)}", f"p9{nth}"
        other = rng.choice([(f"host9{nth}", "p1"), (f"spine{rng.randrange(2)}", f"p9{nth}")])
        cable, rows = spare_link(other, leaf, STANDING[rng.choice(sorted(STANDING))])
        tables |= {"links": pl.concat([tables["links"], cable]), "ports": pl.concat([tables["ports"], rows])}
        worn |= {leaf, other}
    found = incidents_of(tables | {"ports": tables["ports"].sort("ts_ns", maintain_order=True)})
    own = [one for one in found if (one.root.device, one.root.port) in worn]
    fields = {"id", "kind", "severity", "root", "start_ns", "end_ns", "detected_ns", "jobs", "symptoms", "victims"}
    assert [one.model_dump(include=fields) for one in found if one not in own] == [
        one.model_dump(include=fields) for one in clean
    ]
    assert len(own) == len(worn) // 2
    assert [(one.severity, one.gpu_hours_lost) for one in own] == [("warn", None)] * len(own)
    assert 0.7 * hours_lost < sum(one.gpu_hours_lost or 0 for one in found) <= hours_lost * (1 + 1e-6)


def test_two_faults_in_a_row_are_each_charged_their_own_time():
    def fault(sample):
        return {"leaf0:p1": FULL} if sample < 25 else {"leaf1:p1": FULL} if sample > 36 else {}

    timings = job(transfer_ms=lambda step: 400 if 30 <= step < 42 or 66 <= step < 72 else 100, steps=100)
    found = analysis(queues=queues(fault, [*range(16, 25), *range(37, 42)], SAMPLES), collectives=timings).incidents
    assert [str(one.root) for one in found] == ["leaf0:p1", "leaf1:p1"]
    assert [one.gpu_hours_lost * HOUR / (4 * 300 * MS) for one in found] == pytest.approx([12, 6], abs=1.5)


def test_a_fault_of_the_fabric_explains_no_slow_compute():
    timings = job(lambda step, rank: 900 if step >= 40 else 400, steps=80)
    cut = ports(lambda sample, port: {"up": sample < 20 or port not in ("leaf0:p3", "spine0:p1")}, SAMPLES)
    found = {one.kind: one for one in analysis(ports=cut, collectives=timings).incidents}
    assert (found["tail_latency"].layer, found["link_down"].severity, found["link_down"].jobs) == (
        "compute",
        "warn",
        (),
    )


@pytest.mark.parametrize("factor", [1, 15])
def test_a_leaf_with_two_links_long_dead_is_not_down(factor):
    rows = ports(lambda sample, port: {"up": port not in ("leaf0:p1", "leaf0:p3", "spine0:p1")})
    late = pl.col("ts_ns") + (pl.col("device") != "spine0") * 700 * MS
    found = raised(ports=stretched(rows.filter(pl.col("device") != "host0").with_columns(late).sort("ts_ns"), factor))
    assert sorted(found) == [("link_down", "leaf0:p1"), ("link_down", "spine0:p1")]


def test_an_unused_link_that_goes_down_explains_no_overload_beside_it():
    cable, spare = spare_link(("spine0", "p9"), ("leaf0", "p9"), lambda second: {"up": second < 20})
    tables = {"links": pl.concat([links(), cable]), "ports": spare}
    tables["queues"] = queues(dict.fromkeys(("leaf0:p3", "leaf0:p4"), FULL), range(21, 40), SAMPLES)
    assert sorted(one.kind for one in incidents_of(tables)) == ["link_down", "overload"]


def test_probes_that_are_lost_wait_for_a_storm_whose_polls_were_missed():
    rows = queues(STORM, range(10, 30)).filter(~SECONDS.is_in([11, 13, 14]))
    sent = [(EPOCH + n * 100 * MS, "host2", "host0", None if 90 < n < 290 else 9000) for n in range(390)]
    found = revisions(queues=rows, probes=pl.DataFrame(sent, PROBES.schema, orient="row"))
    assert {one.kind for one in found} == {"pause_storm"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "preset", "seed", "poll_s"),
    [
        pytest.param("telemetry_gap", "leaf-spine", 70147, 15, id="two collectors at first"),
        pytest.param("dual_plane_leaf_down", "dual-plane", 70153, 15, id="a cached link"),
        pytest.param("dual_plane_leaf_down", "dual-plane", 130103, 15, id="a neighbour's missed poll"),
        pytest.param("link_flap", "dual-plane", 130110, 15, id="drops on a link that may be flapping"),
        pytest.param("pause_deadlock", "dual-plane", 140013, 15, id="a cycle that closes within a poll"),
        pytest.param("two_storms", "three-tier", 140124, 15, id="neighbours that pause each other"),
        pytest.param("plane_down", "dual-plane", 150190, 1, id="the last switch of a plane to come back"),
        pytest.param("dual_plane_leaf_down", "dual-plane", 140028, 15, id="two collectors cross as it comes back"),
        pytest.param("plane_down", "multi-plane", 150140, 15, id="the same, of a plane"),
        pytest.param("pause_deadlock", "fractal", 160138, 15, id="a cycle that is traced late"),
        pytest.param("pause_storm", "scale-up", 160089, 15, id="a storm that begins between two collectors' polls"),
        pytest.param("overload", "leaf-spine", 90012, 15, id="a live switch"),
        pytest.param("slow_link", "leaf-spine", 80042, 15, id="a spare host flaps"),
        pytest.param("link_flap", "flattened-butterfly", 70135, 1, id="a link between leaves"),
    ],
)
def test_hard_runs(scenario, preset, seed, poll_s):
    simulated = simulate(Run(scenario, preset, seed, "ideal", poll_ns=poll_s * SECOND, wear=True))
    assert score_detectors(simulated, Config()).mistakes == []


@pytest.mark.slow
def test_a_cached_link_does_not_make_a_dead_plane_page_as_its_switches():
    simulated = simulate(Run("plane_down", "flat-planar", 130065, "ideal", poll_ns=15 * SECOND, wear=True))
    score = score_detectors(simulated, Config()).figures()
    assert (score["recall"], score["false_pages"]) == (1, 0)


def test_a_nic_whose_pause_slows_only_the_transfers_of_a_job_is_named():
    slow = {"leaf0:p1": {"load": 0.4, "paused": 0.03, "depth": 4e6}}
    timings = job(lambda step, rank: 9500, lambda step: 1200 if step >= 45 else 500, steps=90)
    rows = queues(slow, range(16, 30), 30, 30 * SECOND)
    assert raised(queues=rows, collectives=timings) == [("slow_receiver", "host0:p1")]


@pytest.mark.parametrize("every", [SECOND, MINUTE])
@pytest.mark.parametrize(
    ("load", "polls_queued", "marks", "expected"),
    [
        pytest.param(0.2, 10, 0.1, [("slow_link", "leaf0:p3")], id="always queued"),
        pytest.param(0.2, 7, 0, [("slow_link", "leaf0:p3")], id="mostly queued"),
        pytest.param(0.4, 4, 0.1, [], id="full in bursts"),
        pytest.param(0.2, 0, 0.1, [], id="only marks"),
    ],
)
def test_a_link_that_was_slow_from_the_start_needs_no_baseline(every, load, polls_queued, marks, expected):
    def state(sample):
        depth = (sample * 3 % 10 < polls_queued) * (1e6 if marks else 1e6 + sample)
        return {"leaf0:p3": {"load": load, "marks": marks, "depth": depth}}

    assert raised(queues=queues(state, range(90), 90, every)) == expected


@pytest.mark.parametrize(
    ("usual", "fault"),
    [
        pytest.param({"marks": 0.0005}, {"marks": 0.004}, id="all mark, and it marks more"),
        pytest.param({"marks": 0.0005}, {"marks": 0.0005, "peak": 9e5}, id="all mark, and its queue grows"),
        pytest.param({"paused": 0.001}, {"marks": 0.002}, id="all are paused a little"),
    ],
)
def test_a_bottleneck_shows_on_a_fabric_that_is_never_quite_calm(usual, fault):
    at_fault = (pl.col("device") == "leaf0") & (pl.col("port") == "p3") & (pl.col("ts_ns") >= EPOCH + 20 * SECOND)
    rows = queues({"leaf0:p3": {"load": 0.3} | fault}, range(20, 45), 45, usual=usual)
    rows = rows.with_columns(peak_bytes=at_fault * (int(fault.get("peak", 0)) + pl.col("ts_ns") // SECOND % 7))
    timings = job(transfer_ms=lambda step: 500 if step >= 40 else 100, steps=66)
    assert raised(queues=rows, collectives=timings) == [("slow_link", "leaf0:p3")]


def test_a_port_that_has_always_marked_is_not_blamed_when_a_job_slows():
    """Its other table has never been abnormal, which is no news of its queue."""
    rows = queues({"leaf0:p3": {"marks": 0.02}}, range(45), 45)
    drops = PRIORITIES.complete(rows.select("ts_ns", "device", "port", "queue", ingress_drops=0))
    timings = job(transfer_ms=lambda step: 500 if step >= 40 else 100, steps=66)
    assert raised(queues=rows, priorities=drops, collectives=timings) == [("tail_latency", "train")]


def test_a_checkpoint_is_no_tail_though_a_transfer_jitters_beside_it():
    timings = job(lambda step, rank: 2200 if step % 20 == 19 else 300, lambda step: 65 if step % 20 == 19 else 50, 120)
    assert raised(collectives=timings) == []


def test_a_slow_link_that_carries_nothing_slows_no_job():
    def state(sample, port):
        sent = sample * 5 * SECOND * (port not in ("leaf0:p3", "spine0:p1"))
        return {"tx_bytes": sent, "rx_bytes": sent, "speed_gbps": 50 if port in ("leaf0:p3", "spine0:p1") else 100}

    rows = ports(state, 60).filter(pl.col("ts_ns") % (6 * SECOND) == 0)
    timings = job(transfer_ms=lambda step: 500 if step >= 30 else 100, steps=70)
    found = {one.kind: one for one in analysis(ports=rows, collectives=timings).incidents}
    assert (found["slow_link"].severity, found["slow_link"].jobs) == ("warn", ())


@pytest.mark.parametrize(("saving_s", "expected"), [(400, []), (2000, [("hang", "train rank 0 on host0")])])
def test_a_young_job_with_long_steps_is_given_as_long_as_an_old_one(saving_s, expected):
    steps = job(lambda step, rank: 1000 * (120 + saving_s * (step == 3 and rank == 0)), steps=4)
    entered = steps.filter(op="all_reduce").with_columns(duration_ns=pl.lit(None, pl.Int64))
    polls = queues(samples=(480 + saving_s) // 30, every=30 * SECOND)
    assert raised(queues=polls, collectives=pl.concat([entered, steps])) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("fault", "expected"),
    [({}, ("tail_latency", "train")), ({"leaf0:p3": {"marks": 0.004}}, ("slow_link", "leaf0:p3"))],
)
def test_microbursts_are_not_blamed_for_a_job_that_slows(seed, fault, expected):
    rng = random.Random(seed)

    def state(sample):
        bursts = {port: {"marks": 0.002} for port in PEERS if rng.random() < 0.15}
        return bursts | (fault if sample >= 60 else {})

    timings = job(transfer_ms=lambda step: 500 if step >= 120 else 100, steps=150)
    assert raised(queues=queues(state, range(88), 88), collectives=timings) == [expected]


def test_a_finding_whose_samples_go_back_in_time_stops_nothing():
    def finding(kind, second):
        sample = Sample(EPOCH + second * SECOND, SECOND)
        return Finding(kind, "fabric", "warn", Root(), ("link",), sample, "", "", proof="hint")

    track = Track(finding("slow_link", 100), EPOCH)
    for one in (finding("slow_link", 100), finding("incast", 20), finding("slow_link", 21)):
        track.add(one, EPOCH + 100 * SECOND)
    assert leader(track, Config().diagnosis).kind == "slow_link"


def test_a_depth_that_is_stuck_is_no_slow_link():
    assert raised(queues=queues({"leaf0:p3": {"depth": 1e6}}, range(90), 90)) == []


def test_two_switches_can_deadlock_each_other():
    loop = dict.fromkeys(("leaf0:p3", "spine0:p1", "host0:p1", "leaf1:p3"), STOPPED)
    assert raised(queues=queues(loop)) == [("pause_deadlock", "leaf0:p3")]


def test_a_dead_host_with_several_links_is_one_incident():
    spares = [spare_link(("host9", f"p{leaf}"), (f"leaf{leaf}", "p9"), STANDING["dead"]) for leaf in range(3)]
    tables = {"links": pl.concat([links(), *(one[0] for one in spares)])}
    tables["ports"] = pl.concat([ports(lambda *_: None, SAMPLES), *(one[1] for one in spares)]).sort("ts_ns")
    assert [(one.kind, str(one.root), one.severity) for one in incidents_of(tables)] == [("link_down", "host9", "warn")]


@pytest.mark.parametrize("factor", [1, 15, 60])
@pytest.mark.parametrize(("errors_an_hour", "expected"), [(6, []), (36_000, [("corruption", "leaf0:p3")])])
def test_damage_has_the_same_verdict_at_any_rate_of_polling(factor, errors_an_hour, expected):
    def state(sample, port):
        errors = (sample > 5) + errors_an_hour * max(0, sample - 5) * factor // 3600
        return {"rx_errors": errors * (port == "leaf0:p3"), "rx_bytes": 10**9 * sample * factor}

    assert raised(ports=stretched(ports(state), factor)) == expected


def test_an_optic_that_errs_in_bursts_is_one_incident_with_its_episodes():
    rows = ports(lambda sample, port: {"rx_errors": 900 * (sample // 20) * (port == "leaf0:p3")}, samples=130)
    (optic,) = analysis(ports=stretched(rows, 15)).incidents
    assert (optic.kind, len(optic.episodes), optic.relapses) == ("corruption", 6, 5)


@pytest.mark.parametrize("apart_ms", [40, 500, 1000])
def test_two_collectors_give_the_incident_of_one(apart_ms):
    rows = queues(STORM, during=range(10, 16), samples=22, every=10 * SECOND)
    counters = [name for name in rows.columns[4:] if name not in ("depth_bytes", "peak_bytes")]
    share = apart_ms / 10_000
    later = rows.with_columns(
        pl.col("ts_ns") + apart_ms * MS,
        *(
            (pl.col(name) + share * (pl.col(name).shift(-1) - pl.col(name))).over("device", "port").cast(pl.Int64)
            for name in counters
        ),
    )
    both = pl.concat([rows, later.drop_nulls("tx_bytes")]).sort("ts_ns")
    assert raised(queues=both) == [("pause_storm", "host0:p1")]


def test_a_cached_reading_is_no_storm():
    rows = queues(usual={"depth": 2e5, "paused": 0.001})
    frozen = pl.when(SECONDS % 5 == 3).then(pl.col("tx_bytes").shift().over("device", "port")).otherwise("tx_bytes")
    assert (
        raised(queues=rows.with_columns(tx_bytes=frozen, pfc_rx_pause_ns=None, pfc_tx_pause_ns=None).cast(rows.schema))
        == []
    )


def test_a_watermark_that_never_falls_keeps_no_incast_open():
    rows = queues({"leaf0:p1": FULL | {"depth": 3e6}}, usual={"load": 0.6})
    (incast,) = analysis(queues=rows.with_columns(pl.col("peak_bytes").cum_max().over("device", "port"))).incidents
    assert (incast.kind, incast.end_ns) == ("incast", EPOCH + 19 * SECOND)


@pytest.mark.parametrize("quick", [range(18), range(30, 36), range(30, 50)])
def test_evaluation_steps_do_not_become_the_pace_of_a_job(quick):
    assert raised(collectives=job(lambda step, rank: 100 if step in quick else 400, steps=120)) == []


def test_another_attempt_is_compared_only_with_itself():
    again = job(lambda step, rank: 1600, lambda step: 400, steps=40)
    again = again.with_columns(pl.col("start_ns") + 40 * SECOND, attempt=pl.lit(1, pl.Int64))
    assert raised(collectives=pl.concat([job(), again])) == []


def test_a_transfer_that_creeps_is_reported():
    assert raised(collectives=job(transfer_ms=lambda step: 100 * 1.003**step, steps=400)) == [("tail_latency", "train")]


def test_a_path_that_has_never_answered_is_reported():
    rows = [
        (EPOCH + second * SECOND, "host0", dst, rtt)
        for second in range(20)
        for dst, rtt in (("host2", 9000), ("host4", None))
    ]
    assert raised(probes=pl.DataFrame(rows, PROBES.schema, orient="row")) == [("tail_latency", "host4")]


def test_an_all_to_all_of_uneven_sizes_shows_its_straggler_and_has_one_tail():
    rows = job(lambda step, rank: 700 if rank == 2 else 400).filter(pl.col("op") != "compute")
    found = analysis(
        collectives=rows.with_columns(op=pl.lit("all_to_all"), bytes=1000 + 7 * pl.col("seq") + pl.col("rank"))
    )
    assert [(one.kind, one.root.ranks) for one in found.incidents] == [("straggler", (2,))]
    assert found.tails.select("bytes", "n", "transfer_p50_ns").rows() == [(None, 240, 100 * MS)]


def test_with_only_hosts_counters_no_port_of_a_victim_is_to_be_shut():
    (storm,) = analysis(queues=queues(STORM).filter(pl.col("device").str.starts_with("host"))).incidents
    assert (str(storm.root), "host2" in storm.action) == ("host0:p1", False)


def test_a_job_that_is_only_placed_is_named_and_its_cost_is_unknown():
    placed = pl.DataFrame({"job": ["near", "near", "far"], "rank": [0, 1, 0], "host": ["host0", "host1", "host5"]})
    (storm,) = analysis(queues=queues({"leaf0:p1": STORM["leaf0:p1"]}), placement=PLACEMENT.complete(placed)).incidents
    assert [(one.job, one.gpus, one.gpu_hours_lost) for one in storm.jobs] == [("near", 2, None)]


def test_baselines_that_the_first_release_saved_are_read():
    saved = Baselines.model_validate_json(json.dumps({"ns": {"train": {"step": 5e8}}}))
    assert (saved.of("train", 0)["step"].ns, saved.of("train", 0)["step"].is_settled) == (5e8, True)
    assert saved.of("train", 1) == {}
