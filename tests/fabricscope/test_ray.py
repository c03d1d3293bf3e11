import json
import subprocess
import sys

import pytest
from polars.testing import assert_frame_equal

import fabricscope
from fabricscope.ingest.store import Store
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
