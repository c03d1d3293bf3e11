import math
import shutil
import tempfile
import time
from types import SimpleNamespace

import duckdb
import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake
from polars.testing import assert_frame_equal

import fabricscope
from fabricscope.ingest.readers.formats.history import defer_files
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta import table as delta
from fabricscope.ingest.store.maintenance import series_order, settling, table_files
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.derived_tables import STORED
from fabricscope.model.errors import UnavailableError
from fabricscope.model.units import HOUR, MINUTE, SECOND
from tests.analytics.made_up import EPOCH, STORM, analysis, queues
from tests.ingest.test_data_files import by_delta_itself
from tests.ingest.test_maintenance import assert_rolled_up, tidy, write

QUEUES = STORED["queues"]


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "store")


def polled(minutes, ports=None):
    """A sample a minute of each device's ports, with counters that start far apart."""
    ports = ports or {"b": 2, "c": 1, "a": 2}
    keys = [(m, device, f"p{n}") for m in minutes for device, count in ports.items() for n in range(count)]
    rows = pl.DataFrame(keys, schema=["minute", "device", "port"], orient="row")
    origin = pl.struct("device", "port").hash() // 2**14
    rows = rows.with_columns(ts_ns=EPOCH + pl.col("minute") * MINUTE, tx_bytes=origin + pl.col("minute") * 1000)
    return QUEUES.complete(rows.with_columns(queue=3, interval_ns=MINUTE, gbps=pl.col("minute") / 7))


def paths(store):
    return set(store.tables["queues"].files()["path"])


def settled_hours(store):
    files = store.tables["queues"].files().filter(pl.col("path").str.starts_with("settled"))
    return sorted((files["min.ts_ns"] - EPOCH) // HOUR)


def same(found, expected):
    assert_frame_equal(found.sort(QUEUES.keys), expected.sort(QUEUES.keys), check_exact=True)


def test_every_reader_finds_the_same_values_in_series_order(store, monkeypatch):
    monkeypatch.setattr(series_order, "PILE_ROWS", 150)
    monkeypatch.setattr(settling, "ROW_GROUP_ROWS", 100)
    fabric = {"b": 2, "large": 9, "c": 1, "a": 2}
    odd = polled([30], fabric).with_columns(
        utilization=pl.Series([math.nan, math.inf, 5e-324, None, 0.1, 0.0, 1 / 3] * 2),
        depth_bytes=pl.Series([2**63 - 1, 0] * 7),
        reset=pl.Series([True, None] * 7),
    )
    monkeypatch.setattr(settling, "in_batches", lambda frames, _: frames)
    frames = [polled(range(0, 30, 2), fabric), polled(range(1, 30, 2), fabric), odd, polled(range(31, 50))]
    rows = write(store, *(one.with_columns(drops=pl.lit(one is odd, pl.Int64), ecn_fraction=0.0) for one in frames))
    assert tidy(store, rollup_period=None) == {"queues": {"rows_settled": rows.height}}
    files = [str(store.path / "queues" / path) for path in paths(store)]
    by_duckdb = QUEUES.complete(duckdb.read_parquet(files, union_by_name=True).pl())
    uri = store.tables["queues"].uri
    for found in (store.read("queues"), by_duckdb, by_delta_itself(uri), pl.read_delta(uri)):
        same(found, rows)
    assert DeltaTable(uri).to_pyarrow_dataset().count_rows(delta.field("device") == "c") == 50
    for part in map(pl.read_parquet, files):
        assert part["device"].is_sorted()
        assert part.height < 2 * 150
        assert part.select(pl.struct("device", "port").rle_id().max() + 1).item() == part.n_unique(["device", "port"])
        assert part.select((pl.col("ts_ns").diff().over("device", "port") > 0).all()).item()
    last = store.tables["queues"].listing().near(EPOCH + 44 * MINUTE, None)
    assert last["num_records"].sum() == 16 * 5, "the last quarter of an hour is read alone"


def test_an_hour_shrinks_and_is_neither_settled_nor_rolled_up_twice(store):
    rows = polled(range(60), dict.fromkeys("abcdefgh", 16))
    noise = pl.Series(np.random.default_rng(0).integers(200, size=rows.height))
    write(store, rows.with_columns(pl.col("tx_bytes") + noise).sample(fraction=1, shuffle=True, seed=0).sort("ts_ns"))
    before = store.tables["queues"].files()["size_bytes"].sum()
    tidy(store)
    assert store.tables["queues"].files()["size_bytes"].sum() < 0.7 * before
    assert tidy(store) == {}


def test_a_service_leaves_the_newest_hour_and_keeps_up_with_a_backlog(store):
    rows, ahead = write(store, *(polled(range(start, start + 50)) for start in range(0, 250, 50))), [0]
    keeper = StoreMaintenance(store, MaintenanceSettings(), clock=lambda: time.time_ns() + ahead[0])
    for ahead[0], hours in [(0, 0), (11 * SECOND, 3), (2 * HOUR, 3)]:
        keeper.round()
        assert settled_hours(store) == list(range(hours))
    same(store.read("queues"), rows)
    assert_rolled_up(store, rows)


def test_a_service_that_is_short_of_time_settles_the_newest_first(store, monkeypatch):
    write(store, polled(range(300)))
    ahead, settle = [HOUR], settling.settle
    monkeypatch.setattr(settling, "settle", lambda *given: (settle(*given), ahead.append(ahead[-1] + 2 * MINUTE)))
    keeper = StoreMaintenance(store, MaintenanceSettings(), clock=lambda: time.time_ns() + ahead[-1])
    for hours in ([2], [1, 2]):
        keeper.round()
        assert settled_hours(store) == hours


def test_a_late_sample_rewrites_one_settled_file_and_the_diagnosis_stands(store, tmp_path, monkeypatch):
    monkeypatch.setattr(series_order, "PILE_ROWS", 300)
    monkeypatch.setattr(delta, "ROW_GROUP_ROWS", 100)
    rows = queues(STORM, every=MINUTE)
    late = (pl.col("ts_ns") == EPOCH + 15 * MINUTE) & (pl.col("device") == "leaf0")
    whole = analysis(store=(other := Store.create(tmp_path / "other")), queues=rows)
    analysis(store=store, queues=rows.filter(~late))
    tidy(store)
    before = paths(store)
    analysis(store=store, queues=rows.filter(late))
    assert (len(before) > 2, len(before - paths(store))) == (True, 1)
    tidy(store)
    assert all(path.startswith("settled") for path in paths(store))
    same(store.read("queues"), other.read("queues"))
    for found in (store.incidents(), fabricscope.analyze(store.path).incidents):
        assert [(one.id, one.start_ns) for one in found] == [(one.id, one.start_ns) for one in whole.incidents] != []


def test_a_few_more_rows_do_not_have_a_large_hour_sorted_again(store, monkeypatch):
    monkeypatch.setattr(settling, "FILE_ROWS", 100)
    write(store, polled(range(60)))
    tidy(store)
    for devices, sorted_again in [({"d": 1}, 0), ({"e": 2}, 360)]:
        write(store, polled(range(20), devices))
        assert tidy(store)["queues"]["rows_settled"] == sorted_again


def test_a_column_that_only_another_installation_knows_is_kept(store):
    write(store, polled(range(30)))
    theirs = polled(range(30, 90)).with_columns(crc=pl.int_range(pl.len()))
    write_deltalake(store.path / "queues", theirs.to_arrow(), mode="append", schema_mode="merge")
    tidy(store)
    gone = theirs.head(1).select(QUEUES.keys)
    store.tables["queues"].commit(lambda _: delta.Change(QUEUES.empty(), supersedes=gone))
    same(by_delta_itself(store.tables["queues"].uri, "crc IS NOT NULL"), theirs[1:])


def test_events_that_name_no_port_are_merged(store):
    for minute in (0, 1, 80, 81):
        store.tables["events"].append(pl.DataFrame({"ts_ns": [EPOCH + minute * MINUTE], "kind": "xid"}))
    assert (tidy(store), store.read("events").height) == ({"events": {"files_merged": 2}}, 4)


def test_without_space_nothing_is_settled_and_the_reason_is_given(store, monkeypatch):
    rows = write(store, polled(range(60)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UnavailableError, match="free to sort an hour"):
        tidy(store)
    assert_rolled_up(store, rows)


def test_files_so_old_that_a_clean_up_may_have_taken_them_are_not_committed(store, monkeypatch):
    write(store, polled(range(60)))
    before = paths(store)
    monkeypatch.setattr(table_files, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + HOUR))
    tidy(store, rollup_period=None)
    assert paths(store) == before == {file.name for file in (store.path / "queues").glob("*.parquet")}


def test_settled_hours_are_read_back_by_time_with_one_at_a_time_on_disk(store, monkeypatch):
    monkeypatch.setattr(series_order, "PILE_ROWS", 100)
    rows = write(store, polled(range(240)))
    tidy(store)
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **named: opened.append(make(**named)) or opened[-1])
    defer_files(folder := store.tables["queues"], folder.files(), QUEUES, merge := TimeMerge(64), lambda some: some)
    batches = [(one["queues"], sum(not file.closed for file in opened)) for one in merge.batches()]
    found = pl.concat(batch for batch, _ in batches)
    same(found, rows)
    assert (found["ts_ns"].is_sorted(), len(opened), max(count for _, count in batches)) == (True, 4, 1)
