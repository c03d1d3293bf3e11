import json
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pyarrow.dataset as ds
import pytest
from deltalake import write_deltalake

import fabricscope
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta import reading
from fabricscope.ingest.store.delta.table import FencedError, WriterState
from fabricscope.model.errors import InputError
from fabricscope.model.tables import LINKS
from tests.analytics.made_up import EPOCH, STORM, analysis, job, links, queues


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "store")


def test_offsets_are_committed_with_rows_and_a_replaced_writer_is_refused(store):
    table, rows = store.tables["queues"], queues(samples=1)
    claims = table.claim(["service"])
    table.append(rows, WriterState(claims, {"offset": 7}))
    Store.open(store.path).tables["queues"].claim(["service"])
    with pytest.raises(FencedError):
        table.append(rows, WriterState(claims, {"offset": 9}))
    assert (store.read("queues").height, table.committed("offset")) == (rows.height, 7)


def test_writers_that_race_to_make_a_table_agree_on_its_identity(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(10):
            path = tmp_path / str(attempt)
            found = set(pool.map(lambda path: Store.create(path).tables["queues"].identity(), [path] * 4))
            assert (len(found), Store.open(path).version("queues")) == (1, 0)


def test_a_scan_takes_files_by_time_in_bounded_batches(store, monkeypatch):
    table, parts = store.tables["queues"], queues(samples=6).partition_by("ts_ns")
    assert list(table.scan()) == []
    for number in (3, 0, 5, 1, 4, 2):
        table.append(parts[number])
    monkeypatch.setattr(reading, "ROW_GROUP_ROWS", 48)
    batches = list(table.scan(ds.field("ts_ns") > EPOCH, ["ts_ns"]))
    assert [batch.height for batch in batches] == [48, 48, 24]
    assert pl.concat(batches).equals(pl.concat(parts[1:]).select("ts_ns"))


def test_small_tables_merge_by_key_with_empty_keys_equal(store):
    store.upsert("links", links())
    store.upsert("links", links()[:1].with_columns(speed_gbps=None, length_m=3))
    assert store.read("links").select("speed_gbps", "length_m").rows() == [(100, 3)] + [(100, None)] * 11


def test_a_table_from_before_a_column_was_added_reads_and_grows(store):
    write_deltalake(store.path / "links", links()[:1].drop("length_m").to_arrow())
    store.tables["links"].append(links()[1:2].with_columns(length_m=5))
    assert store.read("links").schema == LINKS.schema
    assert store.read("links").sort("a_device")["length_m"].to_list() == [None, 5]


def test_analysing_the_same_rows_again_stores_nothing_twice(store):
    tables = {"queues": queues(STORM), "collectives": job()}
    for _ in range(2):
        analysis(store=store, **tables)
    assert {name: store.read(name).height for name in tables} == {name: rows.height for name, rows in tables.items()}
    assert (store.read("incident_log").height, store.read("tails")["n"].sum()) == (1, 240)


def test_what_cannot_be_a_store_is_refused_with_the_reason(store, tmp_path):
    (store.path / "store.json").write_text(json.dumps({"format_version": 2}))
    (tmp_path / "file").touch()
    (tmp_path / "links.csv").touch()
    with pytest.raises(InputError, match="holds a capture"):
        Store.create(tmp_path)
    for path, reason in [(store.path, "upgrade"), (tmp_path / "file", "a file"), (tmp_path / "a[1]", "cannot use")]:
        with pytest.raises(InputError, match=reason):
            Store.create(path)
    with pytest.raises(InputError, match="no store here"):
        fabricscope.connect(tmp_path / "nothing")
