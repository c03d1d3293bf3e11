import tempfile

import numpy as np
import polars as pl
import pyarrow.dataset as ds
import pytest
from polars.testing import assert_frame_equal

from fabricscope.analytics import tails
from fabricscope.analytics.tail_spool import TailSpool
from fabricscope.analytics.tails import refresh_tails, tails_of
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.tables import COLLECTIVES
from fabricscope.model.units import DAY, MINUTE, SECOND
from tests.analytics.made_up import EPOCH, job

WINDOW = 10 * SECOND


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "store")


def untidy_collectives(n):
    """Keys repeat, and any column that may be empty sometimes is."""
    random = np.random.default_rng(1)

    def some(values, known=0.8):
        return pl.Series(values).scatter(np.flatnonzero(random.random(n) > known), None)

    columns = {
        "job": random.choice(["a", "it's"], n),
        "attempt": some(random.integers(0, 2, n)),
        "communicator": some(random.choice(["dp", "tp"], n)),
        "op": random.choice(["all_reduce", "all_to_all", "send", "compute"], n),
        "seq": random.integers(0, 30, n),
        "rank": random.integers(0, 4, n),
        "start_ns": some(EPOCH + random.integers(0, MINUTE, n)),
        "duration_ns": some(random.integers(0, 10**10, n)),
        "bytes": some(random.choice([8, 1024], n, p=[0.02, 0.98])),
        "n_ranks": some(np.full(n, 3)),
    }
    return COLLECTIVES.complete(pl.DataFrame(columns))


@pytest.mark.parametrize(("rows", "in_memory"), [(0, 10), (9000, 10**6), (9000, 1000)])
def test_the_spool_gives_the_very_same_tails_and_leaves_nothing_behind(tmp_path, monkeypatch, rows, in_memory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    given = untidy_collectives(rows)
    with TailSpool(in_memory) as spool:
        for part in given.iter_slices(700):
            spool.add(part)
        expected = tails_of(ds.dataset(COLLECTIVES.merge_duplicates(given).to_arrow()))
        assert_frame_equal(spool.result(), expected, check_exact=True)
        assert any(tmp_path.iterdir()) == (rows > in_memory)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("named", [True, False])
def test_a_worker_that_read_earlier_does_not_undo_the_tails_of_another(store, monkeypatch, named):
    def add(to, rows):
        to.tables["collectives"].append(rows)
        refresh_tails(to, EPOCH, EPOCH + MINUTE, WINDOW, set(rows["job"]) if named else None)

    def overtaken(*arguments, **options):
        monkeypatch.undo()
        found = tails_of(*arguments, **options)
        add(Store.open(store.location), job(name="b").filter(pl.col("seq") >= 10))
        return found

    add(store, job(name="b").filter(pl.col("seq") < 10))
    monkeypatch.setattr(tails, "tails_of", overtaken)
    add(store, job(name="it's"))
    assert store.read("tails").group_by("job").agg(pl.sum("n")).sort("job").rows() == [("b", 240), ("it's", 240)]


def test_a_late_duration_does_not_replace_tails_whose_durations_have_expired(store):
    store.tables["collectives"].append(job())
    before = refresh_tails(store, EPOCH, EPOCH + MINUTE, WINDOW)
    store.tables["collectives"].append(job(name="later").with_columns(pl.col("start_ns") + 2 * DAY))
    StoreMaintenance(store, MaintenanceSettings(retention="1d")).round()
    store.tables["collectives"].append(job().filter(seq=30, rank=0))
    refresh_tails(store, EPOCH + 15 * SECOND, EPOCH + 15 * SECOND, WINDOW)
    assert_frame_equal(store.read("tails").sort("start_ns"), before)
