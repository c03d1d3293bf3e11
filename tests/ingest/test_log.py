"""Our own reading and writing of the Delta log, against `deltalake`'s."""

import json
import random
import shutil
import threading

import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from deltalake.transaction import AddAction
from polars.testing import assert_frame_equal

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.backends.location import Folder
from fabricscope.ingest.store.delta import checkpoints, listing, properties
from fabricscope.ingest.store.delta import table as delta
from fabricscope.ingest.store.delta.table import Change, WriterState
from fabricscope.ingest.store.maintenance import compaction, expiry
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.errors import UnavailableError
from tests.ingest.writers import EPOCH, merge, samples


def table(location):
    return Store.create(location).tables["queues"]


def by_delta(folder):
    return DeltaTable(folder.uri, storage_options=folder.location.delta_options)


def assert_same_as_delta(*folders):
    theirs = by_delta(folders[0])
    files = pl.DataFrame(theirs.get_add_actions(flatten=True))
    marks = {name: theirs.transaction_version(name) for name in ("offset", "expired_ns")}
    files = files.drop("min.reset", "max.reset", strict=False)
    for folder in folders:
        # A checkpoint's parsed statistics leave out the range of a boolean.
        assert_frame_equal(folder.files()[files.columns], files, check_row_order=False)
        assert (folder.version(), folder.identity()) == (theirs.version(), theirs.metadata().id)
        assert {name: folder.committed(name) for name in marks} == marks
        assert folder.bounds("ts_ns") == (files["min.ts_ns"].min(), files["max.ts_ns"].max())


def log_file(folder, version, kind="json"):
    return folder.location.path / f"queues/_delta_log/{version:020}.{kind}"


def appended(location, count):
    folder = table(location)
    for second in range(count):
        folder.append(samples("a", second), WriterState({}, {"offset": second}))
    return folder


@pytest.mark.parametrize(("where", "rounds"), [("tmp_path", 4), ("s3", 2)])
def test_readers_old_and_new_list_what_delta_lists_whatever_happens(request, monkeypatch, where, rounds):
    monkeypatch.setattr(listing, "PART_FILES", 8)
    monkeypatch.setattr(checkpoints, "CHECKPOINT_COMMITS", 7)
    monkeypatch.setattr(compaction, "SMALL_FILES_ALLOWED", 4)
    monkeypatch.setattr(expiry, "UNUSED_FILES_KEPT_HOURS", 0)
    place, chance = request.getfixturevalue(where), random.Random(0)
    writer, follower, seldom = table(place), table(place), table(place)
    maintenance = StoreMaintenance(
        Store.open(place), MaintenanceSettings(retention="1h", rollup_period=None), thorough=True
    )
    for number in range(rounds):
        seconds = [3600 * number + 10 * step for step in range(5)]
        steps = [
            maintenance.round,
            lambda late=seconds[0] + 1: merge(writer, samples("a", late), WriterState()),
            lambda last=seconds[-1]: writer.commit(
                lambda _: Change(samples("b", last), supersedes=samples("b", 0).select("device"))
            ),
        ]
        for second in seconds:
            writer.append(samples("a", second, second + 2), WriterState({}, {"offset": second}))
            follower.listing()
        for step in chance.sample(steps, len(steps)):
            step()
            assert_same_as_delta(follower, table(place))
        assert_same_as_delta(seldom)
    assert rounds < 3 or follower.committed("expired_ns") > EPOCH


def test_a_reader_that_keeps_up_reads_only_the_new_commit(tmp_path, monkeypatch):
    writer, reader, read = appended(tmp_path, 25), table(tmp_path), []
    before = reader.listing()
    assert reader.listing() is before
    writer.append(samples("a", 99))
    monkeypatch.delattr(Folder, "names")
    monkeypatch.setattr(Folder, "read", lambda self, name, real=Folder.read: read.append(name[-7:]) or real(self, name))
    assert (reader.listing().count, before.count) == (26, 25)
    assert read == ["ckpoint", "26.json", "27.json", "25.json"]


def test_a_reader_notices_a_log_that_was_cleaned_up_or_made_anew(tmp_path):
    reader = appended(tmp_path, 3)
    assert reader.version() == 3
    writer = appended(tmp_path, 20)
    for version in range(4, 19):  # a clean-up that was stopped before it had deleted the reader's own version
        log_file(writer, version).unlink()
    assert_same_as_delta(reader)
    shutil.rmtree(tmp_path / "queues")
    appended(tmp_path, 24)
    assert_same_as_delta(reader)
    shutil.rmtree(tmp_path / "queues")
    assert (reader.version(), reader.read().height) == (None, 0)


def test_a_table_from_before_parsed_statistics_is_read_and_then_given_them(tmp_path, monkeypatch):
    monkeypatch.setattr(delta, "initial_properties", lambda table: {})
    folder = appended(tmp_path, 3)
    folder.maintain(DeltaTable.create_checkpoint)
    assert_same_as_delta(Store.open(tmp_path).tables["queues"])
    appended(tmp_path, 17)
    assert_same_as_delta(folder, table(tmp_path))
    written = sorted((tmp_path / "queues/_delta_log").glob("*.parquet"))
    assert ["stats_parsed" in pq.read_schema(one).field("add").type.names for one in written] == [False, True]


def test_other_writers_files_and_checkpoints(tmp_path):
    folder = appended(tmp_path, 3)
    path, size = folder.files().select("path", "size_bytes").row(0)
    folder.maintain(lambda theirs: theirs.delete(f"ts_ns = {EPOCH}"))
    again = AddAction(path, size, {}, 1, False, None)
    folder.maintain(lambda theirs: theirs.create_write_transaction([again], "append", theirs.schema()))
    assert_same_as_delta(folder)
    folder.maintain(DeltaTable.create_checkpoint)
    assert_same_as_delta(table(tmp_path))
    whole = log_file(folder, 5, "checkpoint.parquet")
    rows = pq.read_table(whole)
    for number, piece in enumerate((rows[:2], rows[2:]), 1):
        pq.write_table(piece, log_file(folder, 5, f"checkpoint.{number:010}.{2:010}.parquet"))
    for file in (whole, *(log_file(folder, version) for version in range(5))):
        file.unlink()
    counted = (one.listing().between(None, None).drop(listing.UNPARSED) for one in (table(tmp_path), folder))
    assert_frame_equal(*counted, check_row_order=False)
    assert (table(tmp_path).committed("offset"), folder.files()["num_records"].null_count()) == (2, 1)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "2.json: missing"),
        ('{"add": {"pa', "2.json: damaged"),
        ('{"add": {"size": 1}}', "is damaged"),
        (json.dumps({"add": {"path": "a", "stats": "{"}}), "is damaged"),
        (json.dumps({"protocol": {"minReaderVersion": 3}}), "cannot read"),
    ],
)
def test_a_log_that_cannot_be_read_is_neither_read_in_part_nor_written_to(tmp_path, content, reason):
    file = log_file(appended(tmp_path, 3), 2)
    file.write_text(content) if content else file.unlink()
    for action in (table(tmp_path).files, lambda: table(tmp_path).append(samples("a", 9))):
        with pytest.raises(UnavailableError, match=reason):
            action()


def test_checkpoints_come_less_often_as_files_grow_and_clean_up_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_COMMITS", 2)
    monkeypatch.setattr(checkpoints, "_MANY_FILES", 8)
    folder = appended(tmp_path, 32)
    versions = sorted(int(file.name[:20]) for file in (tmp_path / "queues/_delta_log").glob("*.parquet"))
    assert versions == [1, 3, 5, 7, 11, 15, 23, 31]
    monkeypatch.setitem(properties._HOUSEKEEPING, "delta.logRetentionDuration", "interval 0 seconds")
    folder = appended(tmp_path / "brief", 6)
    assert not log_file(folder, 1).exists()
    assert table(tmp_path / "brief").read().select(pl.len()).item() == 6


def test_commits_need_not_wait_for_a_checkpoint(tmp_path, monkeypatch):
    store, go, create = Store.create(tmp_path), threading.Event(), DeltaTable.create_checkpoint
    monkeypatch.setattr(checkpoints, "CHECKPOINT_COMMITS", 2)
    monkeypatch.setattr(DeltaTable, "create_checkpoint", lambda self: go.wait(60) and create(self))
    log = tmp_path / "queues/_delta_log"
    with store.checkpoints.apart():
        for second in range(7):
            store.tables["queues"].append(samples("a", second))
        assert not list(log.glob("*.parquet"))
        go.set()
    assert json.loads((log / "_last_checkpoint").read_text())["version"] == 7
    assert_same_as_delta(store.tables["queues"], table(tmp_path))
