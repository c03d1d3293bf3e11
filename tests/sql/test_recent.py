"""Queries of the last stretch open no older file. Those are ruined here, so one that did would fail."""

import duckdb
import pytest

from fabricscope.analytics.sql import connect
from fabricscope.ingest.store import Store
from tests.sql.stores import append, at, queue_row

NEWEST = "(SELECT max(ts_ns) FROM queue_rates)"


def filled(path):
    """A file a minute. The newest sample is a series' first, so it has no rate."""
    store = Store.create(path)
    for minute in range(4):
        append(store, "queues", [queue_row(60 * minute + second, "leaf0", "p1") for second in range(1, 61)])
    append(store, "queues", [queue_row(0, "leaf0", "p2") | {"ts_ns": at(250)}])
    return store


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return connect(filled(tmp_path_factory.mktemp("whole")))


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    store = filled(tmp_path_factory.mktemp("ruined"))
    for name in store.tables["queues"].files().sort("min.ts_ns")["path"][:2]:
        (store.path / "queues" / name).write_bytes(b"")
    with pytest.raises((duckdb.Error, OSError, ValueError)):
        connect(store).sql("SELECT sum(gbps) FROM queue_rates").fetchall()
    return connect(store)


@pytest.mark.parametrize(
    ("rest", "values", "expected"),
    [
        ("WHERE ts_ns > ago_ns('1m')", None, 50),
        ("WHERE ts_ns > ago_ns(INTERVAL 90 SECOND)", None, 80),
        (f"WHERE ts_ns > {NEWEST} - 60_000_000_000", None, 60),
        (f"WHERE ts_ns >= {NEWEST} - 60e9 AND device = ?", ["leaf0"], 61),
        (f"WHERE ts_ns > {NEWEST} - $s * 1e9", {"s": 30}, 30),
        (f"WHERE ts_ns = {NEWEST}", None, 1),
        ("WHERE (SELECT MAX(ts_ns) - 60 * 1e9 FROM queues) < ts_ns", None, 50),
        (f"q LEFT JOIN devices USING (device) WHERE q.ts_ns BETWEEN {NEWEST} - 9e9 AND {NEWEST}", None, 10),
        ("WHERE ts_ns > ?", [float(at(200))], 40),
        ("WHERE ts_ns > epoch_ns(now() - INTERVAL 5 MINUTE)", None, 0),
    ],
)
def test_the_usual_ways_to_say_it_prune(ruined, rest, values, expected):
    query = f"SELECT count(gbps) FROM queue_rates {rest}"
    assert ruined.execute(query, values).fetchall() == ruined.sql(query, values).fetchall() == [(expected,)]


def test_the_newest_time_alone_is_read_from_the_newest_files(ruined):
    assert ruined.sql(NEWEST).fetchall() == [(at(240),)]
    assert ruined.sql("SELECT max(ts_ns) FROM queues").columns == ["max(ts_ns)"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (f"SELECT count(*) FROM queue_rates WHERE ts_ns > {NEWEST} - 5e9 OR ts_ns < {at(3)}", 7),
        (f"SELECT count(*) FROM queues WHERE ts_ns > (SELECT max(ts_ns) FROM queues WHERE ts_ns < {at(9)})", 233),
        ("SELECT count(*) FROM queues WHERE ts_ns > (SELECT max(ts_ns) - count(*) * 1e9 FROM queues)", 232),
        ("SELECT count(*) FROM queues a WHERE ts_ns = (SELECT max(ts_ns) FROM queues WHERE port = a.port)", 2),
        ("SELECT count(*) FROM (SELECT max(ts_ns) FROM queues GROUP BY port)", 2),
        ("SELECT count(*) FROM (SELECT max(ts_ns) OVER () FROM queues)", 241),
        ("WITH queues AS (SELECT 7 AS ts_ns) SELECT max(ts_ns) FROM queues", 7),
        (f"SELECT count(*) FROM (SELECT port FROM queues WHERE ts_ns > {NEWEST} - 1e9 GROUP BY ROLLUP (port))", 3),
    ],
)
def test_queries_that_only_look_like_it_keep_their_meaning(whole, query, expected):
    assert whole.sql(query).fetchall() == [(expected,)]


def test_a_mistake_is_quoted_as_it_was_written(whole):
    with pytest.raises(duckdb.BinderException, match="select   gbs"):
        whole.execute(f"select   gbs from queue_rates where ts_ns > {NEWEST} - 1e9")


def test_a_view_of_the_last_minute_moves_on(tmp_path):
    store = filled(tmp_path)
    db = connect(store).execute("CREATE VIEW recent AS FROM queues WHERE ts_ns > ago_ns('1m')")
    assert db.sql("SELECT count(*) FROM recent").fetchall() == [(51,)]
    append(store, "queues", [queue_row(299, "leaf0", "p1")])
    assert db.sql("SELECT count(*) FROM recent").fetchall() == [(3,)]
