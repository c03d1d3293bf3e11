"""One device whose clock is minutes ahead of the others'."""

import polars as pl
import pytest

from fabricmodel.units import MINUTE
from fabricscope.analysis import analyze_batches
from fabricscope.config import Config
from tests.analytics.made_up import STORM, links, queues
from tests.fabricscope.test_service import stream


def polls(from_sample):
    """In the order in which they arrive, which is all that shows the clock to be wrong."""
    yield {"links": links()}
    for sample, rows in enumerate(queues(STORM).partition_by("ts_ns")):
        wrong = (pl.col("device") == "spine0") & (sample >= from_sample)
        yield {"queues": rows.with_columns(pl.col("ts_ns") + wrong * 5 * MINUTE)}


def is_one_whole_storm(incidents):
    return [(one.kind, str(one.root), len(one.victims)) for one in incidents] == [("pause_storm", "host0:p1", 4)]


@pytest.mark.parametrize("from_sample", [0, 5], ids=["always", "stepped"])
def test_a_clock_that_is_ahead_opens_no_gap_in_batches(from_sample):
    assert is_one_whole_storm(analyze_batches(polls(from_sample), Config()).incidents)


def test_a_clock_that_is_ahead_splits_no_tree_in_the_service(tmp_path):
    assert is_one_whole_storm(stream(f"file:{tmp_path / 'log'}", tmp_path / "store", *polls(0)).incidents())
