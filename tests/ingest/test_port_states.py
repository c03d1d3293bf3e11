"""The last word of each port on its state is found without reading its samples, and outlives them."""

import numpy as np
import polars as pl
import pytest

import fabricscope
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.reading import ReadableFolder
from fabricscope.ingest.store.maintenance import port_states, state_runs
from fabricscope.ingest.store.maintenance.port_states import PortStates, said_before
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.derived_tables import STORED
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.units import DAY, HOUR, MINUTE

EPOCH = 1_767_225_600 * 10**9


def write(store, rows):
    rows = pl.DataFrame(rows).with_columns(device=pl.lit("leaf0"), ts_ns=EPOCH + (pl.col("minute") * MINUTE).cast(int))
    store.tables["ports"].append(STORED["ports"].complete(rows))


def last_words(frames):
    rows = pl.concat(one.select("ts_ns", pl.col("port").cast(pl.String), *LINK_STATE) for one in frames).sort("ts_ns")
    words = rows.group_by("port").agg(pl.col(LINK_STATE).drop_nulls().last())
    return {port: said for port, *said in words.iter_rows() if said != [None, None]}


def at(store, minute):
    return last_words(said_before(store, EPOCH + minute * MINUTE, LINK_STATE))


def take_in(store):
    PortStates(store).take_in(list, everything=True)


@pytest.mark.parametrize("order", ["012345", "543210", "052413", "305142", "405231", "051234"])
def test_the_answer_is_that_of_the_samples_whenever_they_are_taken_in(tmp_path, monkeypatch, order):
    seed = int(order)
    monkeypatch.setattr(state_runs, "ROW_GROUP_ROWS", 25)
    store, rng = Store.create(tmp_path), np.random.default_rng(seed)
    for hour in map(int, order):
        rows = pl.DataFrame({"minute": np.repeat(60 * hour + np.arange(60), 8), "port": list("abcdefgh") * 60})
        # Ports from those that tell seldom to those that always do, and from the steady to the flapping.
        tells, fails = (np.tile(chances, 60) for chances in ([0.01, 0.1, 0.5, 1] * 2, [0, 0, 0.01, 0.01] + [0.3] * 4))
        up, speed = (pl.when(pl.Series(rng.random(480) < tells)) for _ in LINK_STATE)
        good = pl.Series(rng.random(480) >= fails)
        write(
            store, rows.with_columns(up=up.then(good), speed_gbps=speed.then(100 + 300 * good.shuffle(seed).cast(int)))
        )
        if rng.random() < 0.7:
            take_in(store)
    samples = store.read("ports")
    for _ in range(2):
        for minute in range(7, 380, 13):
            assert at(store, minute) == last_words([samples.filter(pl.col("ts_ns") < EPOCH + minute * MINUTE)])
        take_in(store)


def test_a_link_that_is_mended_is_up_from_then_on(tmp_path, monkeypatch):
    monkeypatch.setattr(state_runs, "ROW_GROUP_ROWS", 1)
    store = Store.create(tmp_path)
    for minutes, up in (([0, 1, 2], [True, False, False]), ([5, 9], True)):
        write(store, {"minute": minutes, "port": "p1", "up": up})
        take_in(store)
    assert [at(store, minute)["p1"][0] for minute in (1, 5, 6)] == [True, False, True]


def test_a_sample_that_comes_late_does_not_replace_the_last_word(tmp_path):
    store = Store.create(tmp_path)
    for minutes, up in (([0, 9], True), ([5], False)):
        write(store, {"minute": minutes, "port": "p1", "up": up})
        take_in(store)
    assert [at(store, minute)["p1"][0] for minute in (5, 6, 10)] == [True, False, True]


@pytest.mark.parametrize("at_once", [False, True])
def test_an_outage_that_is_filled_in_later_ends_with_the_next_sample(tmp_path, at_once):
    store = Store.create(tmp_path)
    for minutes, up in (([*range(10), *range(20, 100)], True), ([12, 13], False), ([50.5], False), ([70.5], True)):
        write(store, {"minute": minutes, "port": "p1", "up": up})
        if not at_once:
            take_in(store)
    take_in(store)
    assert [at(store, minute)["p1"][0] for minute in (12, 20, 21, 51, 52)] == [True, False, True, False, True]


def test_only_samples_that_were_not_taken_in_are_read(tmp_path, monkeypatch):
    store, read, row_groups = Store.create(tmp_path), [], ReadableFolder.row_groups
    write(store, {"minute": range(1000), "port": "p1", "up": True})
    take_in(store)
    write(store, {"minute": [1000], "port": "p1", "up": False})

    def counted(folder, paths, schema):
        for rows in row_groups(folder, paths, schema):
            read.append(rows.height)
            yield rows

    monkeypatch.setattr(ReadableFolder, "row_groups", counted)
    assert (at(store, 1001), read) == ({"p1": [False, None]}, [1, 1])


def test_a_state_outlives_its_sample_and_superseded_ones_go(tmp_path):
    store = Store.create(tmp_path)
    write(store, {"minute": [0, 1, 2, 3], "port": "p1", "up": [True, False, True, False], "speed_gbps": 100.0})
    write(store, {"minute": range(600, 900, 10), "port": "p2", "up": True})
    maintenance = StoreMaintenance(
        store, MaintenanceSettings(retention="2h", rollup_period=None), clock=lambda: EPOCH + DAY
    )
    maintenance.round()
    assert store.time_range("ports")[0] >= EPOCH + 10 * HOUR
    write(store, {"minute": [900], "port": "p2", "up": True})
    take_in(store)
    assert at(store, 890) == {"p1": [False, 100], "p2": [True, None]}
    assert store.read("port_states").height == 3
    fabricscope.analyze(tmp_path, store=tmp_path / "copy")
    assert at(Store.open(tmp_path / "copy"), 890) == at(store, 890)


def test_a_long_history_is_taken_in_step_by_step_and_expires_no_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(port_states, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(port_states, "_ROWS_A_RUN", 0)
    store = Store.create(tmp_path)
    for hour in range(5):
        write(store, {"minute": range(60 * hour, 60 * hour + 10), "port": f"p{hour}", "up": False})
    maintenance = StoreMaintenance(
        store, MaintenanceSettings(retention="1m", rollup_period=None), clock=lambda: EPOCH + DAY
    )
    for hour in range(1, 5):
        maintenance.round()
        assert store.time_range("ports")[0] == EPOCH + hour * HOUR
        assert at(store, 300) == {f"p{number}": [False, None] for number in range(5)}
