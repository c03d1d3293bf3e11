import json

import polars as pl
import pytest
from typer.testing import CliRunner

import fabricscope
from fabricscope.cli.main import build_app
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.tables import COLLECTIVES, QUEUES
from tests.readers.harness import SECOND, T0, read


def samples(device, seconds):
    return QUEUES.complete(
        pl.DataFrame({"ts_ns": [T0 + n * SECOND for n in seconds], "tx_bytes": list(seconds)}).with_columns(
            device=pl.lit(device), port=pl.lit("p1"), queue=3
        )
    )


@pytest.fixture
def store(tmp_path):
    """As two workers leave it: files that overlap in time, and are not in order."""
    store = Store.create(tmp_path / "store")
    for device, seconds in (("a", range(20, 40)), ("b", range(29, -1, -1)), ("a", range(20)), ("b", range(30, 40))):
        store.tables["queues"].append(samples(device, seconds))
    steps = {"job": "j", "op": "compute", "seq": [1, 2], "rank": 0, "start_ns": [T0 + SECOND, None], "duration_ns": 5}
    store.tables["collectives"].append(COLLECTIVES.complete(pl.DataFrame(steps)))
    return store


def test_history_comes_once_and_in_time_order(store, monkeypatch):
    monkeypatch.setattr("fabricscope.ingest.readers.inputs.TimeMerge", lambda: TimeMerge(batch_rows=16))
    inputs = open_inputs([store.location])
    batches = list(inputs.batches())
    rows = pl.concat(batch["queues"] for batch in batches if "queues" in batch)
    assert len(batches) > 4
    assert rows["ts_ns"].is_sorted()
    assert rows.sort("device", "ts_ns").equals(pl.concat([samples("a", range(40)), samples("b", range(40))]))
    assert inputs.total_rows == sum(frame.height for batch in batches for frame in batch.values()) == 82


def test_a_time_range_includes_both_ends_and_opens_no_other_file(store, tmp_path):
    files = store.tables["queues"].files()
    for early in files.filter(pl.col("max.ts_ns") < T0 + 30 * SECOND)["path"]:
        (tmp_path / "store" / "queues" / early).unlink()
    result = read(store.location, from_time="2026-01-01T00:00:30Z", to_time=T0 // SECOND + 31)
    assert sorted(result.rows("queues", "device", "tx_bytes")) == [("a", 30), ("a", 31), ("b", 30), ("b", 31)]
    with pytest.raises(UnavailableError, match=r"queues: No such file.*compacted or expired"):
        read(store.location)


@pytest.mark.parametrize(
    ("bounds", "complaint"),
    [
        ({"from_time": "noon"}, "--from 'noon' is not a time"),
        ({"from_time": "2026-01-02", "to_time": "2026-01-01"}, "is after --to"),
        ({"from_time": "2026-01-02"}, "no sample"),
    ],
)
def test_a_range_that_selects_nothing_is_an_error(store, bounds, complaint):
    with pytest.raises(InputError, match=complaint):
        read(store.location, **bounds)


def test_a_store_gives_the_incidents_of_the_capture_that_filled_it(tmp_path):
    first = fabricscope.analyze("examples/pause-storm", store=tmp_path / "store")
    again = CliRunner().invoke(
        build_app("analyze"), ["analyze", str(tmp_path / "store"), "--from", "2020-01-01", "--format", "json"]
    )
    assert [incident.kind for incident in first.incidents] == ["pause_storm"]
    assert json.loads(again.stdout)["incidents"] == first.to_json()["incidents"]
