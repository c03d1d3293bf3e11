import polars as pl
import pytest

from fabricscope.analytics.correlator import Correlator
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.units import MINUTE, SECOND, US
from fabricscope.recorder import Recorder
from tests.analytics.made_up import EPOCH, FULL, PEERS, STOPPED, STORM, analysis, links, ports, queues, raised

HELD = {"load": 0.3, "paused": 0.7, "depth": 3e6}
CYCLE = ("leaf0:p3", "spine0:p2", "leaf1:p4", "spine1:p1")

CASES = {
    "storm": (STORM, [("pause_storm", "host0:p1")]),
    "slow receiver": ({"leaf0:p1": HELD, "spine0:p1": HELD}, [("slow_receiver", "host0:p1")]),
    "incast, with a deeper queue upstream": (
        {"leaf0:p1": FULL, "spine0:p1": HELD, "leaf1:p3": HELD | {"depth": 9e6}},
        [("incast", "leaf0:p1")],
    ),
    "collision": ({"leaf1:p3": FULL, "leaf1:p4": {"load": 0.05}}, [("ecmp_collision", "leaf1:p3")]),
    "overload": ({"leaf1:p3": FULL, "leaf1:p4": FULL | {"load": 0.95}}, [("overload", "leaf1:p3")]),
    "deadlock": (
        dict.fromkeys(CYCLE, STOPPED) | {"leaf0:p3": STOPPED | {"depth": 5e6}},
        [("pause_deadlock", "leaf0:p3")],
    ),
    "two storms": (STORM | {"leaf2:p2": STOPPED}, [("pause_storm", "host0:p1"), ("pause_storm", "host5:p1")]),
    "storm beside an incast": (STORM | {"leaf2:p2": FULL}, [("pause_storm", "host0:p1"), ("incast", "leaf2:p2")]),
    "a storm that stops every link is no deadlock": (
        STORM | {port: STOPPED for port, peer in PEERS.items() if "host" not in port + peer},
        [("pause_storm", "host0:p1")],
    ),
    "drops": ({"spine1:p2": {"drops": 5}}, [("lossless_drop", "spine1:p2")]),
    "a watchdog's drops belong to the storm": (
        STORM | {"leaf0:p1": STOPPED | {"drops": 900}},
        [("pause_storm", "host0:p1")],
    ),
}


@pytest.mark.parametrize("every", [100 * US, SECOND, MINUTE])
@pytest.mark.parametrize("case", CASES)
def test_names_kind_and_root_at_any_sampling(case, every):
    fault, expected = CASES[case]
    assert raised(queues=queues(fault, every=every, samples=24)) == expected


QUIET = {
    "steady load": {},
    "idle": {"usual": {"load": 0}},
    "line rate with standing queues and marks everywhere": {"usual": FULL | {"load": 0.96}},
    "a brief incast": {"fault": {"leaf0:p1": FULL}, "during": (10, 11)},
    "a pause of one sample": {"fault": STORM, "during": (10,)},
}


@pytest.mark.parametrize("case", QUIET)
def test_stays_quiet(case):
    assert analysis(queues=queues(**QUIET[case])).incidents == []


@pytest.mark.parametrize("every", [10 * SECOND - 2000 * US, 10 * SECOND, 10 * SECOND + 2000 * US])
def test_one_sample_of_ten_seconds_is_enough_whichever_way_its_jitter_falls(every):
    (storm,) = analysis(queues=queues(STORM, every=every)).incidents
    assert storm.detected_ns == EPOCH + 10 * every


def test_a_storm_has_its_times_victims_and_evidence():
    (storm,) = analysis(queues=queues(STORM)).incidents
    assert (storm.start_ns, storm.detected_ns, storm.end_ns) == tuple(EPOCH + s * SECOND for s in (9, 12, 19))
    assert (storm.severity, storm.layer, storm.state, storm.missing) == ("page", "host", "resolved", ())
    tree = [(f"{one.device}:{one.port}", one.hops, one.paused_by) for one in storm.victims]
    assert tree == [
        ("leaf0:p1", 1, "host0"),
        ("spine0:p1", 2, "leaf0"),
        ("leaf1:p3", 3, "spine0"),
        ("host2:p1", 4, "leaf1"),
    ]
    assert [(one.value, round(one.normal)) for one in storm.evidence] == [(1, 0), (0, 40), (4e6, 0)]


def test_a_short_lull_does_not_split_an_incident():
    assert len(analysis(queues=queues(STORM, during=[*range(5, 10), *range(13, 20)])).incidents) == 1


def test_a_relapse_is_another_episode_of_the_same_incident():
    rows = queues(STORM, during=[*range(5, 10), *range(25, 30)])
    (storm,) = analysis(queues=rows).incidents
    assert [((one.start_ns - EPOCH) // SECOND, (one.end_ns - EPOCH) // SECOND) for one in storm.episodes] == [
        (4, 9),
        (24, 29),
    ]
    assert len(analysis({"diagnosis": {"relapse_within": "10s"}}, queues=rows).incidents) == 2


def test_blips_after_a_storm_do_not_keep_it_open():
    def fault(sample):
        return STORM if sample < 20 else {"leaf0:p1": {"paused": 2e-6, "depth": 4e6}} if sample % 3 else {}

    (storm,) = analysis(queues=queues(fault, during=range(10, 40))).incidents
    assert storm.end_ns == EPOCH + 19 * SECOND


def test_silence_from_the_root_is_no_recovery():
    rows = queues(STORM).filter(~pl.col("device").is_in(["host0", "leaf0"]) | (pl.col("ts_ns") < EPOCH + 18 * SECOND))
    states = {one.kind: one.state for one in analysis(queues=rows).incidents}
    assert states == {"pause_storm": "open", "telemetry_gap": "open"}


@pytest.mark.parametrize(
    ("degrade", "says"),
    [
        (lambda rows: rows.with_columns(pfc_rx_pause_ns=None, pfc_tx_pause_ns=None).cast(rows.schema), "pause frames"),
        (lambda rows: rows.filter(~pl.col("device").str.starts_with("host")), "host0 sends no telemetry"),
        (lambda rows: rows.filter(pl.col("device").str.starts_with("host")), "leaf0 sends no telemetry"),
    ],
)
def test_works_with_less_and_says_what_was_missing(degrade, says):
    (storm,) = analysis(queues=degrade(queues(STORM))).incidents
    assert (storm.kind, str(storm.root)) == ("pause_storm", "host0:p1")
    assert says in " ".join(storm.missing)


def test_without_a_topology_it_says_that_the_root_was_not_traced():
    (storm,) = analysis(queues=queues(STORM), cabled=False).incidents
    assert "could not be traced" in storm.missing[0]


def test_a_silent_switch_is_not_blamed_for_the_pauses_it_sends():
    rows = queues({"host2:p1": STOPPED}).filter(pl.col("device").str.starts_with("host"))
    assert raised(queues=rows) == [("pause_storm", "untraced")]


LINK = ("leaf1:p3", "spine0:p2")
PORT_CASES = {
    "link_down": (lambda s, port: {"up": False} if port in LINK and 10 <= s < 20 else None, "spine0:p2"),
    "switch_down": (lambda s, port: {"up": False} if "spine1" in port + PEERS[port] and s >= 10 else None, "spine1"),
    "link_flap": (
        lambda s, port: {"link_transitions": 2 * min(max(s - 10, 0), 8)} if port in LINK else None,
        "spine0:p2",
    ),
    "corruption": (lambda s, port: {"rx_errors": 40 * max(s - 10, 0)} if port == LINK[0] else None, "leaf1:p3"),
    "slow_link": (lambda s, port: {"speed_gbps": 25} if port == LINK[0] and s >= 10 else None, "spine0:p2"),
}


@pytest.mark.parametrize("kind", PORT_CASES)
def test_port_state_faults(kind):
    state, root = PORT_CASES[kind]
    assert raised(ports=ports(state)) == [(kind, root)]


def test_detectors_without_their_data_are_not_called_healthy():
    assert set(analysis(queues=queues(samples=1)).detectors.values()) == {"not_enough_data"}
    outcomes = analysis(queues=queues()).detectors
    assert (outcomes["pause_source"], outcomes["outage"], outcomes["straggler"]) == (
        "healthy",
        *["not_enough_data"] * 2,
    )


def test_a_rule_in_sql_opens_and_resolves():
    rule = {
        "name": "deep",
        "window": "5s",
        "sql": "SELECT device, port, max(depth_bytes) AS most FROM queues GROUP BY ALL HAVING most > 0",
    }
    found = analysis({"diagnosis": {"rules": [rule]}}, queues=queues({"leaf2:p1": {"depth": 7}}, during=(11, 12)))
    (one,) = found.incidents
    assert (one.kind, str(one.root), one.state, one.evidence[0].value) == ("rule", "leaf2:p1", "resolved", 7)
    assert (one.start_ns, one.end_ns) == (EPOCH + 10 * SECOND, EPOCH + 15 * SECOND)


def test_one_snapshot_is_enough_to_show_a_link_that_is_down():
    assert raised(ports=ports(lambda s, port: {"up": port not in LINK}, samples=1)) == [("link_down", "spine0:p2")]


def test_a_rule_that_fails_on_data_is_reported_once_and_blinds_nothing(caplog):
    config = Config(diagnosis={"rules": [{"name": "bad", "sql": "SELECT port::INT FROM queues"}]})
    found = analyze_batches([{"links": links()}, {"queues": queues(STORM)}], config)
    assert (found.detectors["rule bad"], [one.kind for one in found.incidents]) == ("error", ["pause_storm"])
    assert [(record.levelname, bool(record.exc_info)) for record in caplog.records] == [("ERROR", False)]


def test_the_end_that_is_polled_more_often_dates_the_storm():
    rows = queues(STORM, during=range(35, 70), samples=130)
    rows = rows.filter(pl.col("device").str.starts_with("host") | ((pl.col("ts_ns") - EPOCH) % (30 * SECOND) == 0))
    (storm,) = analysis(queues=rows).incidents
    assert (storm.kind, storm.start_ns, storm.end_ns) == ("pause_storm", EPOCH + 34 * SECOND, EPOCH + 69 * SECOND)


def test_two_faulty_uplinks_are_not_each_safe_to_drain():
    state = ports(lambda s, port: {"rx_errors": 40 * s} if port in ("leaf0:p3", "leaf0:p4") else None)
    actions = [one.action for one in analysis(ports=state, queues=queues()).incidents]
    assert [action.split(" is ")[1][:8] for action in actions] == ["not safe", "not safe"]


@pytest.mark.parametrize("every", [SECOND, 10 * SECOND])
def test_a_poll_that_comes_as_two_rows_a_moment_apart_is_one_sample(every):
    rows, pfc = queues(STORM, every=every), pl.col("^pfc_.*$")
    later = rows.select(pl.col("ts_ns") + 100 * US, "device", "port", "queue", pfc)
    split = pl.concat([rows.with_columns(pl.when(False).then(pfc).name.keep()), later], how="diagonal")
    assert raised(queues=split.sort("ts_ns")) == [("pause_storm", "host0:p1")]


def test_a_device_whose_rows_always_come_a_sample_late_costs_no_snapshots_and_splits_no_tree():
    rows, recorder, correlator, looks = queues(STORM), Recorder(Config(), None), Correlator(Config().diagnosis), []
    recorder.take({"links": links()})
    recorder.describe()
    correlator.describe(recorder.static)
    look, found, slow = correlator.evaluate, {}, pl.col("device") == "leaf1"
    correlator.evaluate = lambda *last: looks.append(1) or look(*last)
    for at_ns in rows["ts_ns"].unique().sort():
        batch = rows.filter(pl.col("ts_ns") == pl.when(slow).then(at_ns - SECOND).otherwise(at_ns))
        found |= {one.id: one for one in correlator.feed(recorder.take({"queues": batch}), at_ns)}
    assert len(looks) == rows["ts_ns"].n_unique()
    assert [(one.kind, one.root) for one in found.values()] == [
        (one.kind, one.root) for one in analysis(queues=rows).incidents
    ]


def test_pause_that_only_slows_and_cannot_be_traced_is_an_overload_without_a_root():
    rows = queues({"host2:p1": HELD}).filter(pl.col("device").str.starts_with("host"))
    (one,) = analysis(queues=rows).incidents
    assert (one.kind, one.root.is_known, one.layer) == ("overload", False, "unknown")
