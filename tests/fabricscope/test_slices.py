"""However an input reaches a store, the store ends as if all of it had been analysed at once."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fabricscope.batch import replay
from fabricscope.batch.analysis import analyze_batches, analyze_files
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import Change
from fabricscope.ingest.store.incident_log import last_revision
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.derived_tables import STORED
from fabricscope.model.tables import TABLES
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND
from tests.analytics.made_up import EPOCH, STORM, job, links, queues
from tests.fabricscope.test_clocks import WRONG, polls

CABLES = {"links": links()}
SAMPLES = {"queues": queues(STORM), "collectives": job(lambda step, rank: 900 if rank == 3 and step > 45 else 400)}


def load(path, *inputs):
    store = Store.create(path)
    for tables in inputs:
        analysis = analyze_batches([{name: rows} for name, rows in tables.items() if name == "links"] + [
            {name: rows for name, rows in tables.items() if name != "links" and rows.height}
        ], Config(), store)  # fmt: skip
        assert "error" not in analysis.detectors.values()
    return store


def seconds(first, last, tables=SAMPLES):
    within = {name: (pl.col(TABLES[name].time) - EPOCH).is_between(first * SECOND, last * SECOND) for name in tables}
    return CABLES | {name: rows.filter(within[name]) for name, rows in tables.items()}


def moved(tables, by_ns=0, prefix=""):
    names = pl.col("^(a_device|b_device|device|job|host)$")
    return {
        n: rows.with_columns(pl.col("^(ts|start)_ns$") + by_ns, (prefix + names).name.keep())
        for n, rows in tables.items()
    }


def incidents(*stores):
    return {one.id: one for store in stores for one in store.incidents()}


def assert_same(store, whole):
    assert incidents(store) == incidents(whole)
    for name in ("queues", "collectives", "tails"):
        assert_frame_equal(*(one.read(name).sort(STORED[name].keys) for one in (store, whole)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    store = load(tmp_path_factory.mktemp("whole"), CABLES | SAMPLES)
    assert {one.kind for one in store.incidents()} == {"pause_storm", "straggler"}
    return store


WAYS = {
    "cut in mid-storm": [seconds(0, 15), seconds(15.001, 99)],
    "cut before the storm is sure": [seconds(0, 10), seconds(10.001, 99)],
    "backwards": [seconds(15.001, 99), seconds(0, 15)],
    "the middle last": [seconds(0, 12), seconds(26, 99), seconds(12, 26)],
    "overlapping": [seconds(13, 99), seconds(0, 17)],
    "a part again": [seconds(0, 99), seconds(14, 18)],
    "the topology later": [SAMPLES, CABLES],
    "again with the topology": [SAMPLES, CABLES | SAMPLES],
    "a table later": [CABLES | {"queues": SAMPLES["queues"]}, {"collectives": SAMPLES["collectives"]}],
    "device by device": [
        {"queues": SAMPLES["queues"].filter(pl.col("device") < "leaf1")},
        {"queues": SAMPLES["queues"].filter(pl.col("device") >= "leaf1")},
        CABLES | {"collectives": SAMPLES["collectives"]},
    ],
}


QUICK = ("the middle last", "device by device")


@pytest.mark.parametrize("way", [way if way in QUICK else pytest.param(way, marks=pytest.mark.slow) for way in WAYS])
def test_parts_add_up_to_the_whole(tmp_path, whole, way):
    assert_same(load(tmp_path, *WAYS[way]), whole)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0, 11, 21, 27])
def test_wherever_the_cut_is(tmp_path, whole, cut):
    for number, order in enumerate(itertools.permutations([seconds(0, cut), seconds(cut + 0.001, 99)])):
        assert_same(load(tmp_path / str(number), *order), whole)


@pytest.mark.slow
def test_slices_that_are_loaded_at_once_add_up(tmp_path, whole):
    Store.create(tmp_path)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda part: load(tmp_path, part), WAYS["cut in mid-storm"]))
    assert_same(Store.open(tmp_path), whole)


def test_a_first_analysis_reads_nothing_back_and_a_repeat_writes_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(replay, "_defer")
        store = load(tmp_path, CABLES | SAMPLES)
    before = last_revision(store), store.version("queues"), store.version("collectives")
    load(tmp_path, CABLES | SAMPLES)
    assert (last_revision(store), store.version("queues"), store.version("collectives")) == before


def test_a_slice_reports_the_incidents_of_its_time_as_the_store_has_them(tmp_path, whole):
    store, later = load(tmp_path, seconds(0, 15)), seconds(15.001, 22)
    found = analyze_batches([{name: later[name] for name in SAMPLES}], Config(), store)
    assert [(one.kind, one.id in incidents(whole)) for one in found.incidents] == [("pause_storm", True)]
    assert "diagnosed again, from 2026-01-01 00:00:00" in found.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("by_ns", "prefix"), [(DAY, ""), (-10 * MINUTE, ""), (7 * SECOND, "east-")])
def test_unrelated_captures_keep_their_own_incidents(tmp_path, by_ns, prefix):
    first, other = seconds(0, 15), moved(CABLES | SAMPLES, by_ns, prefix)
    apart = load(tmp_path / "a", first), load(tmp_path / "b", other)
    store = load(tmp_path / "both", first, other, first)
    assert incidents(store) == incidents(*apart)
    assert store.read("collectives").height == sum(one.read("collectives").height for one in apart)


@pytest.mark.parametrize(("samples", "apart_ns"), [(40, 20 * MINUTE), (2, DAY)], ids=["an outage", "two snapshots"])
def test_a_cut_in_a_long_silence_joins_up(tmp_path, samples, apart_ns):
    rows = queues(STORM, samples=samples)
    parts = [{"queues": rows.head(rows.height // 2)}, moved({"queues": rows.tail(rows.height // 2)}, apart_ns)]
    both = {"queues": pl.concat(part["queues"] for part in parts)}
    assert_same(load(tmp_path / "parts", CABLES, *parts), load(tmp_path / "whole", CABLES | both))


def test_a_clock_that_was_found_wrong_is_still_known_to_a_repeat(tmp_path):
    store = Store.create(tmp_path)
    first, again = (analyze_batches(polls(WRONG["stepped"]), Config(), store).incidents for _ in range(2))
    assert [one.kind for one in first] == ["pause_storm"]
    assert first == again == store.incidents()


def test_an_incident_whose_first_rows_have_expired_is_followed_on(tmp_path):
    rows, shift_ns = {"queues": queues(STORM, during=range(10, 30))}, HOUR - 15 * SECOND
    store = load(tmp_path, moved(seconds(0, 25, rows), shift_ns))
    (before,) = store.incidents()
    StoreMaintenance(store, MaintenanceSettings(retention="5s"), thorough=True, clock=lambda: EPOCH + DAY).round()
    assert store.time_range("queues")[0] == EPOCH + HOUR
    (after,) = load(tmp_path, moved(seconds(26, 99, rows), shift_ns)).incidents()
    assert (after.id, after.start_ns, before.state, after.state) == (before.id, before.start_ns, "open", "resolved")
    assert store.read("queues")["gbps"].null_count() == 0


def test_a_slice_that_an_earlier_release_stored_is_completed(tmp_path, whole):
    store = load(tmp_path, seconds(0, 15))
    for record in (tmp_path / "state").glob("analysis-*"):
        record.unlink()
    store.tables["incident_log"].commit(lambda read: Change(read(None).drop("analysis"), replaces_all=True))
    assert_same(load(tmp_path, seconds(15.001, 99)), whole)


def test_collectives_that_end_after_the_last_time_asked_for_show_no_gap(tmp_path):
    tables = CABLES | {
        "queues": queues(STORM),
        "collectives": job(transfer_ms=lambda step: 10_000 if step == 20 else 100),
    }
    for name, rows in tables.items():
        rows.write_parquet(tmp_path / f"{name}.parquet")
    found = analyze_files([tmp_path], None, None, Config(readers={"to_time": EPOCH + 14 * SECOND})).incidents
    assert [(one.kind, one.state) for one in found] == [("pause_storm", "open")]


def test_a_hang_that_has_ended_is_found_again_in_the_store(tmp_path):
    ranks = job(lambda step, rank: 200_000 if (step, rank) == (30, 2) else 400)
    late = (pl.col("rank") == 2) | (pl.col("step") > 30)
    before = ranks.filter((pl.col("step") < 30) | ~late)
    waiting = before.with_columns(duration_ns=pl.when(pl.col("duration_ns") < MINUTE).then("duration_ns"))
    rows, cut = queues(samples=240), pl.col("ts_ns") < EPOCH + 210 * SECOND
    batches = (
        CABLES,
        {"collectives": waiting, "queues": rows.filter(cut)},
        {"collectives": ranks.filter(pl.col("step") >= 30), "queues": rows.remove(cut)},
    )
    first = analyze_batches(batches, Config(), Store.create(tmp_path)).incidents
    again = analyze_files([tmp_path], None, None, Config()).incidents
    assert [(one.kind, one.root.ranks, one.state) for one in first] == [("hang", (2,), "resolved")]
    assert [(one.id, one.kind, one.root, one.state) for one in again] == [
        (one.id, one.kind, one.root, one.state) for one in first
    ]
