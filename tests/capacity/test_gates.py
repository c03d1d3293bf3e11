"""What cannot be known does not pass, and a rank is not shut out: in the gate, the gauge, the tile and the advice."""

import numpy as np
import polars as pl
import pytest

from fabricscope.analytics.capacity.drain import Drains
from fabricscope.analytics.capacity.ranking import HARM
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.sql.window import extent
from fabricscope.analytics.views import planning
from fabricscope.analytics.views.freshness import freshness
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import STORED
from fabricscope.model.status import ServiceStatus
from fabricscope.model.tables import PLACEMENT
from fabricscope.model.units import SECOND
from tests.analytics import made_up
from tests.capacity.commands import report, run
from tests.capacity.fabrics import clos, links_of, outlook_of, study_of, uneven
from tests.capacity.test_telemetry import EPOCH, record, ring

ACROSS = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]
AT_HOST = pl.col("device").str.starts_with("host") | pl.col("device").str.starts_with("leaf") & (pl.col("port") <= "p4")


@pytest.fixture(scope="module")
def untimed(tmp_path_factory):
    """Each uplink is at 90% for a quarter of every second, so losing a spine takes the others to 120%."""
    return record(tmp_path_factory.mktemp("untimed"), ring(ACROSS, 360), ranks=ACROSS, op=None)


def test_senders_without_timings_are_together_no_faster_than_their_receiver(tmp_path):
    store = record(tmp_path, [(f"host{n}", "host0", 80) for n in (4, 8, 12, 13)], ranks=(0, 4, 8, 12, 13), op=None)
    load = Study.from_store(store).after(["spine0"])
    assert (load.max_utilization, load.fabric_utilization) == pytest.approx((1, 1 / 3), abs=0.01)


def test_a_sender_that_is_nearly_always_busy_leaves_its_receiver_less_for_the_others(tmp_path):
    flows = [("host4", "host0", 380), ("host8", "host0", 4), ("host12", "host0", 4)]
    study = Study.from_store(record(tmp_path, flows, [1] * 300, ranks=(0, 4, 8, 12), op=None))
    assert study.now.max_utilization == pytest.approx(1, abs=0.01)
    assert study.demand.sent_gbps.max() >= 380


def test_without_timings_the_gate_does_not_pass_on_averages(untimed):
    drain = ("whatif", "--store", untimed.location, "--fail", "spine0", "--max-utilization")
    answer = report(*drain, 1.4)
    assert answer["utilization_bounds"] == pytest.approx({"least": 0.3, "most": 4 / 3}, abs=0.01)
    assert answer["fabric_utilization"] >= 1.2
    refusal = run(*drain, 0.9, status=1).stderr
    assert "gate failed: unknown" in refusal
    assert "--demand or --load" in refusal
    assert "above --max-utilization" in run(*drain, 0.25, status=1).stderr


def test_without_timings_the_ranking_the_tile_and_the_gauge_say_unknown(untimed):
    answer = report("whatif", "--store", untimed.location, "--max-utilization", 0.9, status=1)
    assert answer["verdict"].startswith("N+1 headroom is unknown")
    assert (answer["safe"], answer["safe_scale"], answer["safe_load"]) == (None, None, None)
    outlook = outlook_of(untimed, CapacitySettings())
    assert (outlook.n1_utilization, list(outlook.advisories)) == (None, ["n1_unknown"])
    untimed.save_status(ServiceStatus(worker_id="w", updated_ns=EPOCH, advisories=outlook.advisories))
    for current in (False, True):
        tile = planning.headroom_reading(Period(untimed, extent(untimed)), freshness(untimed, EPOCH), current)
        assert (tile.status, tile.value) == ("unknown", "unknown")


def test_without_timings_a_fabric_that_holds_at_line_rate_is_safe(tmp_path):
    store = record(tmp_path, ring(range(16), 360), op=None)
    ranking = Study.from_store(store).rank()
    assert (ranking.safe, ranking.bounds.most) == (True, pytest.approx(1 / 3, abs=0.01))
    assert outlook_of(store, CapacitySettings()).n1_utilization == ranking.bounds.most


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (
            {"paused_fraction": pl.when(device="leaf0", port="p5").then(0.5)},
            "leaf0:p5 spent over 5% of the time paused",
        ),
        (dict.fromkeys(("gbps", "tx_gbps"), pl.when(AT_HOST).then("gbps")), "no link between switches has a byte rate"),
        (dict.fromkeys(("gbps", "tx_gbps"), pl.when(AT_HOST).then("gbps").otherwise(80.0)), "the estimate misses"),
    ],
)
def test_timings_do_not_settle_a_demand_that_the_counters_hide(tmp_path, columns, words):
    record(tmp_path, ring(ACROSS, 200), ranks=ACROSS, **columns)
    refusal = run("whatif", "--store", tmp_path, "--fail", "spine0", "--max-utilization", 1.2, status=1).stderr
    assert words in refusal.partition("gate failed: unknown")[2]


def placement(*rows):
    """Of `(job, host, port)`, with ranks in that order."""
    frame = pl.DataFrame(rows, dict.fromkeys(("job", "host", "port"), pl.String), orient="row")
    return PLACEMENT.complete(frame.with_columns(rank=pl.int_range(pl.len()).over("job")))


@pytest.mark.parametrize(
    ("port", "changes", "fail", "stops"),
    [
        ("p1", {}, ["host0:p1"], True),
        ("p1", {}, ["leaf0:p1"], True),
        ("p1", {}, ["leaf0"], True),
        ("p1", {}, [f"leaf0:p{port}" for port in range(5, 9)], True),
        ("mlx5_0", {}, ["host0:p2"], True),
        (None, {}, ["host0"], True),
        (None, {}, ["host0:p1"], False),
        ("p1", {}, ["host0:p2", "spine0"], False),
        ("p1", {"end_ns": EPOCH}, ["host0:p1"], False),
    ],
)
def test_the_gate_protects_the_port_that_a_rank_is_placed_on(tmp_path, port, changes, fail, stops):
    links_of(clos(planes=2)).write_csv(tmp_path / "links.csv")
    ranks = placement(("train", "host0", port), ("train", "host4", port)).with_columns(**changes)
    ranks.write_csv(tmp_path / "placement.csv")
    flags = [word for name in fail for word in ("--fail", name)]
    answer = report("whatif", "--topology", tmp_path, "--load", 0.1, *flags, "--max-utilization", 1, status=int(stops))
    assert (answer["stopped_jobs"], answer["slowdown"]) == ((["train"], None) if stops else ([], 1))


@pytest.mark.parametrize("seed", range(8))
def test_the_ranking_counts_the_jobs_that_each_failure_stops(seed):
    cables, _ = uneven(seed)
    study, rng = study_of(cables, 0.1), np.random.default_rng(seed)
    hosts = [name for name in study.topology.names if name.startswith("host")]
    ranks = placement(*((f"job{n % 3}", hosts[n], ["p1", None][rng.integers(2)]) for n in range(len(hosts))))
    study = Study(study.fabric.running(ranks), study.demand)
    rows = study.rank().each(HARM)
    for row in rows.iter_rows(named=True):
        load = study.after(*(((), [row["plane"]]) if row["kind"] == "plane" else ([row["failure"]], ())))
        assert row["jobs_stopped"] == max(len(load.stopped_jobs), bool(load.newly_unreachable_gbps)), row
    order = rows.select("jobs_stopped", "unreachable_gbps", "utilization").rows()
    assert order == sorted(order, reverse=True)


def test_a_drained_spine_lists_the_uplinks_that_take_over_first(tmp_path):
    record(tmp_path, ring(range(16), 360))
    table = run("whatif", "--store", tmp_path, "--fail", "spine3").stdout.partition("peer_device")[2].splitlines()[2:]
    assert len(table) == 15
    assert all("spine" in line and "host" not in line for line in table)


def advice(load, faulty="leaf0:p3", **tables):
    """On a link that corrupts frames. All other ports are at that load on average."""
    state = made_up.ports(lambda s, port: {"rx_errors": 40_000 * s} if port == faulty else None)
    (incident,) = made_up.analysis(ports=state, queues=made_up.queues(usual={"load": load}), **tables).incidents
    return incident.action


def test_advice_does_not_call_a_drain_safe_on_averages():
    assert "may not be safe: leaf0:p4 would go from 20% to 40% of line rate on average" in (said := advice(0.2))
    assert "could be 200%" in said
    assert "is not safe at this load" in advice(0.6)


def test_advice_bounds_the_peak_by_the_line_rate_of_the_busy_hosts():
    study = study_of(clos(), ring([0, 4], 100))
    down, gbps = np.zeros(study.topology.n_ports, np.bool_), study.now.port_gbps
    safe, said = Drains(study.topology).verdict(gbps.take, down, "leaf0", "p5", averaged=True)
    assert safe
    assert "from 6% to 8% of line rate on average, and to at most 33% while jobs communicate" in said


def test_advice_names_the_job_that_a_drain_would_stop():
    said = advice(0.2, "host1:p1", placement=placement(("train", "host0", None), ("train", "host1", "p1")))
    assert "is not safe: it stops train, as rank 1 of train has no other link" in said
    assert "is safe" not in advice(0.2, "host1:p1")


@pytest.mark.parametrize("placed", [False, True])
def test_only_a_placement_says_that_a_rank_can_do_without_a_busy_link(tmp_path, placed):
    """The hosts have a second link, and even at line rate no uplink fills."""
    store, study = Store.create(tmp_path), study_of(clos(planes=2), ring([0, 4], 20))
    store.upsert("links", study.topology.links)
    ports = study.topology.ports.with_columns(tx_gbps=study.now.port_gbps, up=True, interval_ns=SECOND)
    rows = pl.DataFrame({"ts_ns": EPOCH + SECOND * np.arange(10)}).join(ports, how="cross")
    store.tables["ports"].append(STORED["ports"].complete(rows))
    ranks = placement(("train", "host0", None), ("train", "host4", None)).head(2 * placed)
    store.upsert("placement", ranks)

    gate = ("whatif", "--store", tmp_path, "--max-utilization", 0.9, "--fail")
    assert ("unknown whether a job would stop" in run(*gate, "host0:p1", status=int(not placed)).stderr) != placed
    assert report(*gate, "host1:p1")["may_stop"] is None
    tile = planning.jobs_reading(Study.from_store(store).after(["host0:p1"]))
    assert tile.value == ("0" if placed else "unknown")
    drains, down = Drains(study.topology), np.zeros(study.topology.n_ports, np.bool_)
    safe, said = drains.verdict(study.now.port_gbps.take, down, "host0", "p1", True, ranks, EPOCH)
    assert ("may not be safe: no placement says whether a rank depends on host0:p1" in said) != placed
    assert safe is None


def test_advice_follows_a_pinned_rank_as_it_comes_and_goes():
    study = study_of(clos(planes=2), 0.1)
    drains, down = Drains(study.topology), np.zeros(study.topology.n_ports, np.bool_)
    ranks = placement(("train", "host0", "p1")).with_columns(start_ns=EPOCH + SECOND, end_ns=EPOCH + 3 * SECOND)

    def stops(second, port):
        safe, said = drains.verdict(
            study.now.port_gbps.take, down, "host0", port, placement=ranks, now_ns=EPOCH + second * SECOND
        )
        return safe is False and "is not safe: it stops train" in said

    assert [stops(second, "p1") for second in range(4)] == [False, True, True, False]
    assert not stops(2, "p2")


def test_a_check_says_no_more_than_the_least_load_once_that_is_over_the_limit(untimed):
    outlook = outlook_of(untimed, CapacitySettings(max_utilization=0.25))
    assert outlook.n1_utilization == pytest.approx(0.3, abs=0.01)
    assert "would be at 30% or more" in outlook.advisories["n1_headroom"]
