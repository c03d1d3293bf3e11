"""What a power cut leaves of a store in a folder. A file that was not synced is empty, or has lost its name too."""

import os
from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.checkpoints import CHECKPOINT_COMMITS
from fabricscope.ingest.store.delta.table import Change, WriterState
from fabricscope.ingest.store.maintenance import expiry
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.derived_tables import STORED
from tests.ingest.writers import merge, samples


class Disk:
    """Keeps a copy of the store as a cut would leave it, from just before each sync."""

    def __init__(self, root, keeps_all_names, monkeypatch):
        self.root, self._keeps_all_names = root, keeps_all_names
        self._synced, self._names, self._held, self._cuts = set(), {}, [], []
        self._count = 0
        monkeypatch.setattr(os, "fsync", self._sync)

    def _sync(self, descriptor):
        self.cut()
        self._held.append(os.dup(descriptor))  # or its inode could be used again
        inode = os.fstat(descriptor).st_ino
        self._synced.add(inode)
        for folder in (self.root, *self.root.rglob("*/")):
            if folder.stat().st_ino == inode:
                self._names[folder] = {entry.name for entry in folder.iterdir()}

    def cut(self):
        self._count += 1
        self._cuts.append(self.root.with_name(f"cut-{self._count}"))
        self._copy(self.root, self._cuts[-1])

    def _copy(self, folder, target):
        target.mkdir()
        for entry in folder.iterdir():
            if self._keeps_all_names or entry.name in self._names.get(folder, ()):
                if entry.is_dir():
                    self._copy(entry, target / entry.name)
                else:
                    (target / entry.name).write_bytes(entry.read_bytes() * (entry.stat().st_ino in self._synced))

    def take_cuts(self):
        cuts, self._cuts = self._cuts, []
        return cuts

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)


def content(location):
    store = Store.open(location)
    tables = {name: store.tables[name] for name in ("queues", "placement")}
    return {name: (sorted(table.read().rows(), key=str), table.committed("offset")) for name, table in tables.items()}


def placed(*ends_ns):
    rows = pl.DataFrame({"rank": ends_ns, "end_ns": ends_ns}).with_columns(job=pl.lit("j"), host=pl.lit("h"))
    return STORED["placement"].complete(rows)


def writes(store):
    """One of every kind."""
    queues = store.tables["queues"]
    yield lambda: queues.append(samples("a", 0, 2), WriterState(progress={"offset": 1}))
    yield lambda: queues.append(samples("b", 0, 2), WriterState(progress={"offset": 2}))
    yield lambda: merge(queues, samples("a", 1), WriterState(progress={"offset": 3}))
    yield lambda: StoreMaintenance(store, MaintenanceSettings(rollup_period=None), thorough=True).round()
    yield lambda: queues.commit(
        lambda _: Change(samples("b", 5), supersedes=samples("b", 0).select("device")),
        WriterState(progress={"offset": 4}),
    )
    yield lambda: store.upsert("placement", placed(1, 9))
    yield lambda: expiry.forget_placements(store, 5)
    while queues.version() < CHECKPOINT_COMMITS - 2:
        queues.claim(["a"])
    yield lambda: queues.append(samples("c", 0), WriterState(progress={"offset": 5}))


@pytest.mark.parametrize("keeps_all_names", [True, False], ids=["all names", "synced names"])
def test_a_write_is_whole_or_absent_after_a_cut_and_there_once_it_has_returned(tmp_path, monkeypatch, keeps_all_names):
    (root := tmp_path / "store").mkdir()
    disk = Disk(root, keeps_all_names, monkeypatch)
    store = Store.create(root)
    for write in writes(store):
        disk.take_cuts()
        before = content(root)
        write()
        disk.cut()
        after, (*during, finished) = content(root), disk.take_cuts()
        assert during
        assert all(content(cut) in (before, after) for cut in during)
        assert content(finished) == after
        assert DeltaTable(finished / "queues").count() == len(after["queues"][0])
    disk.close()
    assert any(file.stat().st_size for file in finished.glob("queues/_delta_log/*.checkpoint.parquet"))
    assert len(store.read("placement")) == 1


def test_writing_goes_on_after_a_cut_that_left_a_commit_and_a_checkpoint_empty(tmp_path):
    queues = Store.create(tmp_path).tables["queues"]
    for second in range(CHECKPOINT_COMMITS):
        queues.append(samples("a", second))
    log = Path(queues.uri) / "_delta_log"
    for file in (*log.glob("*checkpoint*"), log / f"{queues.version():020}.json"):
        file.write_bytes(b"")
    queues = Store.create(tmp_path).tables["queues"]
    for second in range(CHECKPOINT_COMMITS - 1, 2 * CHECKPOINT_COMMITS):
        queues.append(samples("a", second))
    assert len(list(log.glob("*.checkpoint.parquet"))) == 2
    assert Store.open(tmp_path).read("queues")["ts_ns"].is_unique().sum() == 2 * CHECKPOINT_COMMITS
    assert DeltaTable(queues.uri).count() == 2 * CHECKPOINT_COMMITS
