import gc

import duckdb
import polars as pl
import pytest

from fabricscope.analytics.sql import connect
from fabricscope.analytics.sql.catalog import VIEWS
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.model.errors import InputError
from fabricscope.model.tables import TABLES
from tests.sql.stores import ODD, append, at, queue_row, record, storm


def test_every_table_is_there_with_exactly_its_columns(known, empty):
    assert set(VIEWS) == {
        *TABLES,
        "queue_rates",
        "queue_rollups",
        "port_rollups",
        "port_rates",
        "priority_rates",
        "gpu_rates",
        "tails",
        "incidents",
        "incident_log",
        "incident_jobs",
        "incident_notes",
        "silences",
        "rejects",
    }
    for store in (known, empty):
        with connect(store) as db:
            assert {name for (name,) in db.sql("SHOW TABLES").fetchall()} == set(VIEWS)
            for name, view in VIEWS.items():
                assert db.sql(f"FROM {name}").pl().schema == view.table.schema


def test_a_first_sample_has_no_rate(known):
    counts = (
        "SELECT (SELECT count(*) FROM queues), (SELECT count(*) FROM queue_rates), (SELECT count(*) FROM port_rates)"
    )
    assert connect(known).sql(counts).fetchall() == [(61 * 15, 60 * 15, 60 * 15)]


def test_a_filter_cannot_bring_back_an_old_revision(empty):
    record(empty, storm())
    record(empty, storm(state="resolved", end_ns=at(40)))
    with connect(empty) as db:
        assert db.sql("SELECT id, state, end_ns FROM incidents").fetchall() == [("storm-1", "resolved", at(40))]
        assert db.sql("FROM incidents WHERE state = 'open'").fetchall() == []


@pytest.mark.parametrize(
    "query",
    [
        "FROM queues",
        'FROM main."QUEUES"',
        "FROM mine",
        "FROM query_table('que' || 'ues')",
        "FROM queues, queues b LIMIT 9",
    ],
)
def test_each_query_sees_what_another_writer_has_added(empty, query):
    with connect(empty.path) as db:
        db.execute("CREATE VIEW mine AS FROM queues" if "mine" in query else "SELECT 1")
        assert db.sql(query).fetchall() == []
        append(empty, "queues", [queue_row(1, "leaf0", "p1")])
        assert len(db.sql(query).fetchall()) == 1


def test_a_time_filter_opens_only_the_files_in_range(empty):
    append(empty, "queues", [queue_row(1, "leaf0", "p1")])
    (old,) = (empty.path / "queues").glob("*.parquet")
    append(empty, "queues", [queue_row(50, "leaf0", "p1")])
    old.write_bytes(b"unreadable")
    with connect(empty.path) as db:
        assert db.execute("SELECT ts_ns FROM queue_rates WHERE ts_ns > ?", [at(9)]).fetchall() == [(at(50),)]
        assert db.sql(f"SELECT ts_ns FROM queues WHERE ts_ns BETWEEN {at(9)} AND {at(60)}").fetchall() == [(at(50),)]
        with pytest.raises(duckdb.Error):
            db.sql("SELECT ts_ns FROM queues").fetchall()


def test_only_the_tables_named_are_opened(known, monkeypatch):
    opened, listing = set(), DeltaFolder.listing
    monkeypatch.setattr(DeltaFolder, "listing", lambda self: opened.add(self.table.name) or listing(self))
    connect(known.path).sql("SELECT count(*) FROM queues JOIN queue_rates USING (ts_ns, device, port)").fetchall()
    assert opened == {"queues"}


def test_results_come_as_duckdb_gives_them(known):
    query = "SELECT payload FROM rejects WHERE payload = $text"
    relation = connect(str(known.path)).sql(query, params={"text": ODD})
    gc.collect()
    assert relation.fetchall() == [(ODD,)]
    with connect(known) as db:
        for result in (lambda: db.sql(query, {"text": ODD}), lambda: db.execute(query, {"text": ODD})):
            assert result().pl()["payload"].to_list() == result().df()["payload"].to_list() == [ODD]
            assert result().arrow().read_all() == result().to_arrow_table()
            assert result().description[0][0] == "payload"
        assert db.execute("FROM range(9)").fetchone() == (0,)
        db.register("racks", pl.DataFrame({"a_device": ["host0"], "rack": [7]}))
        assert db.sql("SELECT b_device, rack FROM links JOIN racks USING (a_device)").fetchall() == [("leaf0", 7)]
    with pytest.raises(duckdb.ConnectionException):
        db.sql("SELECT 1")


def test_no_statement_changes_the_store(empty, monkeypatch):
    append(empty, "queues", [queue_row(1, "leaf0", "p1")])
    (file,) = (empty.path / "queues").glob("*.parquet")
    monkeypatch.chdir(empty.path)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in empty.path.rglob("*")}

    before = contents()
    with connect(empty) as db:
        for statement in (
            f"COPY (SELECT 1) TO '{file}'",
            f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{file}'",
            f"EXPORT DATABASE '{empty.path}'",
            "ATTACH 'new.db'",
            f"SET log_query_path = '{file}'",
            f"SET temp_directory = '{empty.path}'",
            f"CALL enable_profiling(save_location = '{file}')",
            "SET enable_external_access = true",
            "DELETE FROM queues",
            "INSERT INTO queues (ts_ns) VALUES (1)",
        ):
            with pytest.raises(duckdb.Error):
                db.execute(statement).fetchall()
        db.execute("DROP VIEW queues")
        assert db.sql("SELECT count(*) FROM queues").fetchall() == [(1,)]
    assert contents() == before


def test_a_folder_without_a_store_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no store here"):
        connect(tmp_path)
