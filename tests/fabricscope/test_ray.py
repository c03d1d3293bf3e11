import json
import subprocess
import sys
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fabricscope
from benchmarks.connected_load import ConnectedLoad
from benchmarks.tiles import misdiagnoses
from fabricscope.batch.engines.ray_cluster import ray_cluster
from fabricscope.batch.engines.ray_worker import RayWorker, packed
from fabricscope.config import Config
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.store import Store
from fabricscope.model.schema import concat
from fabricscope.model.units import SECOND
from tests.analytics.made_up import STORM, analysis, job, queues
from tests.environment import CLI


def test_ray_analyses_a_stores_history_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # at Ray's own 15, the other tests would starve its workers
    tables = {"queues": queues(STORM), "collectives": job(lambda step, rank: 900 if rank == 3 and step > 45 else 400)}
    history = Store.create(tmp_path / "history")
    analysis(**tables, store=history)
    alone = fabricscope.analyze(tmp_path / "history")
    command = [*CLI, "analyze", "history", "--engine", "ray", "--workers", "3", "--store", "again", "--format", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert {one.kind for one in alone.incidents} == {"pause_storm", "straggler"}
    assert json.loads(done.stdout) == json.loads(json.dumps(alone.to_json()))
    again = Store.open(tmp_path / "again")
    for name in ("links", "queues", "collectives", "tails"):
        assert_frame_equal(again.read(name), history.read(name), check_row_order=False)
    assert again.tables["queues"].files().height == 3


@pytest.mark.slow
def test_ray_reads_files_in_many_steps_with_the_result_of_one_process(tmp_path, monkeypatch):
    """Parquet by device and by time, text and a bad row; and then a wrong clock too."""
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setattr("fabricscope.batch.engines.on_ray.BATCH_ROWS", 4096)
    load = ConnectedLoad(192, 10)
    for name, rows in load.static.items():
        rows.write_parquet(tmp_path / f"{name}.parquet")
    whole = concat(polls := list(load))
    whole["ports"].sort("device").write_parquet(tmp_path / "ports.parquet")
    whole["collectives"].write_csv(tmp_path / "collectives.csv")
    polls[2]["queues"][0, "tx_bytes"] = -1
    with ray_cluster():
        for ahead_ns in (0, 300 * SECOND):
            for number, batch in enumerate(polls):
                stamped = pl.col("ts_ns") + pl.when(device="leaf9").then(ahead_ns).otherwise(0)
                batch["queues"].with_columns(stamped).write_parquet(tmp_path / f"queues.{number}.parquet")
            alone, spread = fabricscope.analyze(tmp_path), fabricscope.analyze(tmp_path, engine="ray", workers=2)
            assert misdiagnoses(alone.incidents, load.truth) == []
            assert (alone.rows["rejects"], any("leaf9" in note for note in alone.notes)) == (1, ahead_ns > 0)
            found = [replace(one, rejects=one.rejects.drop("received_ns")).to_json() for one in (alone, spread)]
            assert found[0] == found[1]


def test_a_piece_that_a_worker_cannot_see_is_left_to_the_driver(tmp_path):
    queues(samples=2).write_parquet(path := tmp_path / "queues.parquet")
    inputs, worker = open_inputs([path]), RayWorker()
    worker.start(Config(), inputs.sifter, None, None, {})
    (piece,) = inputs.pieces()
    contents, *parts = worker.read(packed(piece.load), 2)
    assert contents.rows["queues"] == sum(len(part["queues"]) for part in parts) == len(queues(samples=2))
    path.unlink()
    assert worker.read(packed(piece.load), 2) == (None, None, None)


def test_without_ray_the_error_names_the_extra(monkeypatch, tmp_path):
    queues(samples=2).write_parquet(tmp_path / "queues.parquet")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fabricscope.InputError, match=r"fabricscope\[ray\]"):
        fabricscope.analyze(tmp_path, engine="ray")


@pytest.mark.parametrize(
    ("options", "said"),
    [({"engine": "spark"}, "local or ray"), ({"workers": 2}, "needs --engine ray"), ({"store": "."}, "also an input")],
)
def test_options_that_make_no_sense_are_refused(tmp_path, monkeypatch, options, said):
    analysis(queues=queues(samples=2), store=Store.create(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fabricscope.InputError, match=said):
        fabricscope.analyze(tmp_path, **options)
