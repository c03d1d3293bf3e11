"""Queries of the last stretch open no older file. Those are ruined here, so one that did would fail."""

import duckdb
import pytest

from fabricscope.analytics.sql import connect
from fabricscope.ingest.store import Store
from tests.sql.stores import append, at, queue_row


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
        ("WHERE ts_ns >= ago_ns('70s') AND device = ?", ["leaf0"], 61),
        ("q LEFT JOIN devices USING (device) WHERE q.ts_ns BETWEEN ago_ns('19s') AND ago_ns('0s')", None, 10),
        ("WHERE ts_ns > ?", [at(200)], 40),
        ("WHERE ts_ns > epoch_ns(now() - INTERVAL 5 MINUTE)", None, 0),
    ],
)
def test_the_usual_ways_to_say_it_prune(ruined, rest, values, expected):
    query = f"SELECT count(gbps) FROM queue_rates {rest}"
    assert ruined.execute(query, values).fetchall() == ruined.sql(query, values).fetchall() == [(expected,)]


def test_counting_back_from_a_subquery_is_right_too(whole):
    query = "SELECT count(*) FROM queue_rates WHERE ts_ns > (SELECT max(ts_ns) FROM queue_rates) - 60e9"
    assert whole.sql(query).fetchall() == [(60,)]


def test_a_view_of_the_last_minute_moves_on(tmp_path):
    store = filled(tmp_path)
    db = connect(store).execute("CREATE VIEW recent AS FROM queues WHERE ts_ns > ago_ns('1m')")
    assert db.sql("SELECT count(*) FROM recent").fetchall() == [(51,)]
    append(store, "queues", [queue_row(299, "leaf0", "p1")])
    assert db.sql("SELECT count(*) FROM recent").fetchall() == [(3,)]
