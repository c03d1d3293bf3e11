import pytest

from fabricscope.analytics.sql import connect
from fabricscope.analytics.sql.named_queries import named_queries, named_query
from fabricscope.analytics.sql.window import Window, choose, extent
from fabricscope.analytics.views import health
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.units import MINUTE, MS, SECOND, US
from tests.analytics import made_up
from tests.sql.stores import append, at

FIRST_ROWS = {
    "is_it_the_network": {"layer": "host", "root_device": "host3"},
    "pause_origins": {"device": "host3", "part": "origin", "holding_port": "p1", "longest_holding_ms": 20_000},
    "paused_queues": {"device": "leaf1", "port": "p2", "samples_paused": 20, "gbps_while_paused": 0},
    "blast_radius": {"job": "train", "gpus": 4, "ports_held": 3},
    "slow_ranks": {
        "rank": 2,
        "host": "host2",
        "compute_over_median": 1.3,
        "times_last": 60,
        "kept_others_waiting_ms": 1800,
    },
    "next_actions": {"action": "Isolate host3."},
    "drops": {"device": "leaf1", "lossless": True, "dropped": 7, "while_held": 7, "while_holding": None},
    "data_quality": {"device": "host1", "samples": 0, "last_heard": None},
    "ecn_before_pfc": {"device": "host3", "reading": "worry: pause without marks"},
    "odd_settings": {"device": "leaf1", "setting": "alpha", "usual": "0.125"},
    "dying_links": {"device": "spine1", "fec_corrected_first_half": 465, "fec_corrected_second_half": 1365},
    "uplink_balance": {"device": "leaf0", "links": 2, "busiest_port": "p4", "busiest": 0.9},
    "links_down": {"device": "leaf1", "port": "p4"},
    "headroom": {"device": "leaf0", "port": "p4", "p95_load": 0.9},
    "before_and_after": {"op": "all_reduce", "p50_before_ms": 130, "p99_after_ms": 830},
    "queueing_delay": {"device": "leaf1", "n": 61, "p50_us": 0.8, "p99_us": 320.8, "ratio": 401, "status": "warning"},
    "probe_latency": {"lost_fraction": 1 / 3, "p50_us": 9},
}


def answer(store, name, window=None):
    return connect(store).sql(named_query(name).sql(window or extent(store))).pl().to_dicts()


@pytest.mark.parametrize("name", named_queries())
def test_each_answers_its_question(known, empty, name):
    first = answer(known, name)[0]
    assert {column: first[column] for column in FIRST_ROWS[name]} == pytest.approx(FIRST_ROWS[name])
    assert answer(empty, name) == []


def test_victims_are_not_origins(known):
    parts = {row["device"]: row["part"] for row in answer(known, "pause_origins")}
    assert parts == {"host3": "origin", "leaf1": "passes it on", "spine0": "passes it on", "leaf0": "victim"}


def test_an_idle_port_has_no_delay_ratio(known):
    rows = {row["device"]: (row["ratio"], row["status"]) for row in answer(known, "queueing_delay")}
    assert (rows["host0"], rows["host2"]) == ((None, "unknown"), (1, "healthy"))


def test_drops_are_lossless_by_the_same_rule_as_on_the_overview(empty):
    row = {"ts_ns": at(1), "interval_ns": SECOND, "device": "leaf0", "port": "p1"}
    pause = {6: {"pfc_rx_frames": 9}, 7: {"pfc_tx_pause_ns": 5}}
    append(empty, "queues", [row | {"queue": n, "drops": 2**n} | pause.get(n, {}) for n in (0, 1, 3, 4, 6, 7)])
    append(empty, "priorities", [row | {"queue": 3, "ingress_dropped": 1000}])
    connection = connect(empty)

    def lossless():
        rows = connection.sql(named_query("drops").sql(extent(empty))).pl().filter("lossless")
        assert health.loss_rule(Period(empty, extent(empty))).value == f"{rows['dropped'].sum():,}"
        return set(rows["queue"])

    assert lossless() == {3, 4, 6, 7}
    made_up.analysis({"diagnosis": {"lossless_queues": [0, 3]}}, empty)
    assert lossless() == {0, 3, 6, 7}
    said = [{"queue": 3, "pfc": False}, {"queue": 1, "pfc": True}, {"queue": 1, "port": "p2", "pfc": False}]
    append(empty, "switch_settings", [one | {"device": "leaf0"} for one in said])
    assert lossless() == {0, 1, 6, 7}


def test_the_lossless_function_serves_views_and_many_rows(empty):
    connection = connect(empty)
    connection.execute(
        "CREATE VIEW v AS SELECT configured_lossless('a', 'p1', nullif(n % 8, 7)) FROM range(80000) t(n)"
    )
    counts = "SELECT lossless, count(*) FROM v t(lossless) GROUP BY ALL"
    earlier = connection.sql(counts)
    assert dict(connection.sql(counts).fetchall()) == {True: 20_000, False: 50_000, None: 10_000}
    assert dict(earlier.fetchall())[True] == 20_000


def test_the_range_leaves_out_the_storm(known):
    assert answer(known, "pause_origins", choose(extent(known), last="10s")) == []


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean slow_ranks"):
        named_query("slow_rank")


def test_ranges_as_people_write_them():
    whole = Window(at(0), at(60), everything=True)
    assert choose(whole) == choose(whole, last="1h") == whole
    assert choose(whole, last="10s") == Window(at(50), at(60))
    assert choose(whole, last="10s", end="2026-01-01T00:00:30Z") == Window(at(20), at(30))
    assert choose(whole, start=str(at(1) + 5), end="2026-01-01 00:00:02.5 UTC") == Window(at(1) + 5, at(2) + 500 * MS)
    for wrong in ({"start": "2027-01-01"}, {"start": "noon"}, {"last": "5"}, {"end": "9999-01-01"}):
        with pytest.raises(InputError):
            choose(whole, **wrong)


def test_buckets_are_round_and_no_finer_than_the_samples():
    assert Window(0, 20 * MS).bucket_ns(300, 100 * US) == 100 * US
    assert Window(0, MINUTE).bucket_ns(300, SECOND) == SECOND
    assert Window(0, 60 * MINUTE).bucket_ns(300, SECOND) == 15 * SECOND


def test_pause_origins_are_found_from_frames_alone(tmp_path):
    store, rows = Store.create(tmp_path), made_up.queues(made_up.STORM)
    made_up.analysis(
        store=store, queues=rows.with_columns(pfc_rx_pause_ns=None, pfc_tx_pause_ns=None).cast(rows.schema)
    )
    first = answer(store, "pause_origins")[0]
    assert (first["device"], first["part"], first["longest_holding_ms"]) == ("host0", "origin", None)
