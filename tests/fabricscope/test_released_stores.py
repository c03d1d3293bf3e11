"""A store of every released format opens whole, and the service carries on in it."""

import tarfile

import polars as pl
import pytest

import fabricscope
from fabricscope.ingest.store import FORMAT_VERSION
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH, STORM, queues
from tests.environment import REPOSITORY
from tests.fabricscope.test_service import stream


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_whole_and_its_open_storm_resolves(tmp_path, version):
    with tarfile.open(REPOSITORY / "tests" / "fixtures" / f"store-v{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    sql = fabricscope.connect(tmp_path / "store").sql
    sizes = {"links": 12, "queues": 384, "queue_rates": 360, "ports": 72, "collectives": 80, "tails": 1}
    assert {name: sql(f"SELECT count(*) FROM {name}").fetchall()[0][0] for name in sizes} == sizes
    ((storm, state),) = sql("SELECT id, state FROM incidents").fetchall()
    assert state == "open"

    later = queues(STORM).filter(pl.col("ts_ns") >= EPOCH + 16 * SECOND)
    stream(f"file:{tmp_path / 'log'}", tmp_path / "store", {"queues": later})
    assert sql("SELECT id, state FROM incidents WHERE kind = 'pause_storm'").fetchall() == [(storm, "resolved")]
