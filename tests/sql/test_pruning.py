"""Choosing files by a scan's filter gives what reading every file gives."""

import random
from dataclasses import replace

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from fabricscope.analytics.sql import connect
from fabricscope.analytics.sql.pruning import PrunedDataset
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta import data_files, listing
from fabricscope.ingest.store.delta.table import DeltaFolder
from fabricscope.model.units import SECOND
from tests.ingest.test_maintenance import tidy, write
from tests.ingest.test_settling import polled
from tests.sql.stores import at

CONDITIONS = [
    "start_ns > {a}",
    "start_ns >= {a} AND start_ns < {b}",
    "start_ns BETWEEN {a} AND {b} AND job = 'a'",
    "start_ns = {a}",
    "start_ns <> {a}",
    "start_ns <= {a}",
    "start_ns IN ({a}, {b})",
    "start_ns < {a} OR start_ns > {b}",
    "start_ns > {b} OR start_ns IS NULL",
    "start_ns > {b} OR job = 'a'",
    "NOT start_ns < {b}",
    "start_ns IS NULL",
    "start_ns IS DISTINCT FROM {a}",
    "start_ns > 9223372036854775806",
    "start_ns > (SELECT max(start_ns) FROM collectives) - 20e9",
    "start_ns > {b} UNION ALL SELECT seq, rank FROM collectives WHERE start_ns < {a}",
    "seq IN (SELECT seq + 9 FROM collectives WHERE start_ns BETWEEN {a} AND {b})",
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Files out of order and overlapping, some with rows that have no time, and some without statistics."""
    store, chance = Store.create(tmp_path_factory.mktemp("store")), random.Random(1)
    folder = store.tables["collectives"]
    for seq in chance.sample(range(30), 30):
        times = [at(10 * seq), at(10 * seq + chance.choice([1, 9, 40])) + 1, None if seq % 7 == 0 else at(10 * seq + 1)]
        rows = pl.DataFrame({"start_ns": [None] * 3 if seq == 14 else times, "rank": [0, 1, 2]})
        rows = rows.with_columns(job=pl.lit("ab"[seq % 2]), seq=seq)
        if seq % 11 == 7:
            bare = [replace(folder.write_file(rows), stats=None)]
            folder.maintain(lambda delta, bare=bare: delta.create_write_transaction(bare, "append", delta.schema()))
        else:
            folder.append(rows)
    return store


@pytest.mark.parametrize("condition", CONDITIONS)
def test_the_same_rows_as_from_every_file(store, monkeypatch, condition):
    monkeypatch.setattr(listing, "PART_FILES", 8)
    folder, chance = store.tables["collectives"], random.Random(condition)
    everything = ds.dataset(list((store.path / "collectives").glob("*.parquet")), folder.schema).to_table()
    with connect(store.path) as db, duckdb.connect() as plain:
        plain.from_arrow(everything).create("collectives")
        for _ in range(4):
            a, b = sorted(
                chance.choice(everything["start_ns"].drop_null()).as_py() + chance.randint(-1, 1) for _ in "ab"
            )
            query = f"SELECT seq, rank FROM collectives WHERE {condition.format(a=a, b=b)}"
            assert sorted(db.sql(query).fetchall()) == sorted(plain.sql(query).fetchall()), query


def test_files_outside_the_window_are_not_even_prepared(store, monkeypatch):
    files, given, dataset_of = store.tables["collectives"].files(), [], DeltaFolder.dataset_of
    monkeypatch.setattr(DeltaFolder, "dataset_of", lambda *asked: given.append(asked[1]) or dataset_of(*asked))
    db = connect(store).execute("CREATE VIEW mine AS FROM collectives")
    assert db.sql("FROM mine").filter(f"start_ns BETWEEN {at(100)} AND {at(120)}").fetchall()
    near = (pl.col("max.start_ns") >= at(100) - SECOND) & (pl.col("min.start_ns") <= at(120) + SECOND)
    assert set(pl.concat(given)["path"]) == set(files.filter(near.fill_null(True))["path"])
    assert given[0].height < files.height / 2


def test_reading_it_without_the_scanner_fails_rather_than_finding_nothing(store):
    folder = store.tables["collectives"]
    with pytest.raises((OSError, pa.ArrowInvalid)):
        ds.Scanner.from_dataset(PrunedDataset(folder, folder.listing())).to_table()


@pytest.fixture
def partly_settled(tmp_path, monkeypatch):
    """A settled hour with two devices a row group, and rows in time order after it."""
    monkeypatch.setattr(data_files, "ROW_GROUP_ROWS", 240)
    store, fabric = Store.create(tmp_path / "store"), dict.fromkeys(["a", "b", "c", "d", "é", "it's"], 2)
    old = write(store, polled(range(60), fabric))
    tidy(store, rollup_period=None)
    return store, pl.concat([old, write(store, polled(range(60, 70), fabric | {"new": 3}))])


def test_names_that_stay_dictionaries_give_the_answers_of_plain_text(partly_settled):
    store, queues = partly_settled
    conditions = ["device = 'c'", "device = 'none'", "device IN ('a', 'é')", "device > 'c' AND port <> 'p0'"]
    conditions += ["device LIKE 'it%'", "device = 'a' OR port = 'p2'", "port IS NULL", "device = (SELECT 'new')"]
    conditions += ["device IN (SELECT device FROM queues WHERE port = 'p2')", "true"]
    with connect(store.path) as db, duckdb.connect() as plain:
        plain.register("queues", queues)
        for condition in conditions:
            query = f"SELECT device, port, ts_ns FROM queues WHERE {condition} ORDER BY ALL"
            found = db.sql(query).pl()
            assert found.schema == queues["device", "port", "ts_ns"].schema
            assert found.equals(plain.sql(query).pl()), condition


def test_a_query_of_one_device_reads_one_row_group_of_a_settled_hour(partly_settled):
    folder = partly_settled[0].tables["queues"]
    scanner = PrunedDataset(folder, folder.listing()).scanner(["port"], ds.field("device") == "c")
    (settled,) = {
        one.fragment.path: one.fragment for one in scanner.scan_batches() if "settled" in one.fragment.path
    }.values()
    assert (settled.metadata.num_row_groups, settled.num_row_groups) == (3, 1)
