"""One device whose clock is minutes ahead of the others', in every way of running."""

import polars as pl
import pytest

import fabricscope
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.status import Role
from fabricscope.model.units import MINUTE
from tests.analytics.made_up import STORM, analysis, links, queues
from tests.fabricscope.test_service import serving, stream

WRONG = {"always": range(40), "stepped": range(5, 40), "stepped back": range(3, 14)}


def polls(samples):
    """In the order in which they arrive, which is all that shows the clock to be wrong."""
    yield {"links": links()}
    for sample, rows in enumerate(queues(STORM).partition_by("ts_ns")):
        wrong = (pl.col("device") == "spine0") & (sample in samples)
        yield {"queues": rows.with_columns(pl.col("ts_ns") + wrong * 5 * MINUTE)}


def sent(samples):
    return pl.concat(batch["queues"] for batch in polls(samples) if "queues" in batch)


def outline(incidents):
    return [(one.id, one.kind, one.root, one.start_ns, one.end_ns, one.victims) for one in incidents]


@pytest.fixture(scope="module")
def with_sound_clocks():
    (storm,) = analysis(queues=queues(STORM)).incidents
    assert (storm.kind, len(storm.victims)) == ("pause_storm", 4)
    return outline([storm])


@pytest.mark.parametrize("case", WRONG)
def test_a_clock_that_is_ahead_opens_no_gap_in_batches(case, with_sound_clocks):
    found = analyze_batches(polls(WRONG[case]), Config())
    assert outline(found.incidents) == with_sound_clocks
    assert ["The clock of spine0 was found 5 min ahead" in note for note in found.notes if "clock" in note] == [True]


@pytest.mark.parametrize("case", WRONG)
def test_a_file_in_the_order_of_arrival_shows_the_clock(case, with_sound_clocks, tmp_path):
    links().write_csv(tmp_path / "links.csv")
    sent(WRONG[case]).write_csv(tmp_path / "queues.csv")
    found = fabricscope.analyze(tmp_path)
    assert outline(found.incidents) == with_sound_clocks
    assert any("clock of spine0" in note for note in found.notes)


def test_a_clock_that_is_ahead_splits_no_tree_among_workers(tmp_path, with_sound_clocks, caplog):
    with serving(f"file:{tmp_path / 'log'}", tmp_path / "store", [Role.ALL] * 2) as (store, publisher):
        for batch in polls(WRONG["stepped"]):
            publisher.publish(batch)
    assert outline(store.incidents()) == with_sound_clocks
    assert "The clock of spine0 was found 5 min ahead" in caplog.text


@pytest.mark.parametrize(("case", "ahead"), [("always", {"spine0": 5 * MINUTE}), ("stepped back", {})])
def test_a_restart_keeps_the_offset_and_the_store_keeps_the_times(tmp_path, with_sound_clocks, case, ahead):
    batches, places = list(polls(WRONG[case])), (f"file:{tmp_path / 'log'}", tmp_path / "store")
    stream(*places, *batches[:13])
    store = stream(*places, *batches[13:])
    assert outline(store.incidents()) == with_sound_clocks
    rows = sent(WRONG[case])
    assert store.read("queues", columns=rows.columns).sort(rows.columns).equals(rows.sort(rows.columns))
    assert store.statuses()[0].clocks_ahead_ns == ahead
