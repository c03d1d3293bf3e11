"""Devices that fall silent, and what only looks like it."""

import polars as pl
import pytest

from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.units import MINUTE, SECOND
from tests.analytics.made_up import EPOCH, analysis, job, links, queues

AT, DEVICE = (pl.col("ts_ns") - EPOCH) // SECOND, pl.col("device")
SPINES, ALL = DEVICE.str.starts_with("spine"), pl.lit(True)
IN_TURN = DEVICE.rank("dense").cast(pl.Int64) * 2


@pytest.fixture(scope="module")
def rows():
    return queues(samples=300)


def seconds(*times):
    return tuple(one and (one - EPOCH) // SECOND for one in times)


@pytest.mark.parametrize("who", [ALL, SPINES], ids=["all", "one collector"])
@pytest.mark.parametrize("phase", [0, IN_TURN], ids=["at once", "in turn"])
@pytest.mark.parametrize("every_s", [10, 60])
def test_slower_polling_is_no_gap(rows, who, phase, every_s):
    polled = rows.filter(~who | (AT <= 40) | ((AT + phase) % every_s == 0))
    assert analysis(queues=polled).incidents == []


def test_slower_polling_is_no_gap_beside_a_job(rows):
    assert (
        analysis(queues=rows.filter((AT <= 30) | (AT % 30 == 0), AT < 130), collectives=job(steps=240)).incidents == []
    )


def test_a_missed_poll_after_polling_has_slowed_is_no_gap(rows):
    polled = rows.filter((AT <= 40) | (AT % 6 == 0), AT < 100).remove(DEVICE == "leaf1", AT.is_in([54, 66, 72]))
    assert analysis(queues=polled).incidents == []


def test_a_device_that_stops_after_polling_has_slowed_is_a_gap(rows):
    polled = rows.filter((AT <= 40) | (AT % 10 == 0)).remove(DEVICE == "leaf1", AT > 150)
    (gap,) = analysis(queues=polled).incidents
    assert (str(gap.root), *seconds(gap.start_ns, gap.detected_ns)) == ("leaf1", 150, 200)


@pytest.mark.parametrize(
    ("who", "until_s", "told_s", "devices"),
    [
        pytest.param(DEVICE == "spine0", 30, 14, 0, id="one, at once"),
        pytest.param(SPINES, 30, 32, 2, id="several, when they are back at their pace"),
        pytest.param(SPINES, 200, 85, 2, id="several, when no usual poll is that slow"),
        pytest.param(ALL, 200, 202, 11, id="all, when they are back"),
    ],
)
def test_devices_that_fall_silent_together_are_one_gap(rows, who, until_s, told_s, devices):
    (gap,) = analysis(queues=rows.remove(who & AT.is_between(10, until_s))).incidents
    assert (gap.kind, gap.layer, gap.severity, gap.state) == ("telemetry_gap", "telemetry", "warn", "resolved")
    assert (*seconds(gap.start_ns, gap.detected_ns), len(gap.victims)) == (9, told_s, devices)
    assert abs(seconds(gap.end_ns)[0] - until_s) <= 1


def test_those_that_stay_away_keep_the_gap_open(rows):
    (gap,) = analysis(queues=rows.remove(SPINES & AT.is_between(10, 30)).remove(DEVICE == "spine1", AT > 9)).incidents
    assert (gap.state, len(gap.victims)) == ("open", 2)


def test_a_recording_that_ends_in_a_gap_has_it(rows):
    (gap,) = analysis(queues=rows.filter(AT < 30).remove(SPINES & (AT > 20))).incidents
    assert (gap.state, len(gap.victims)) == ("open", 2)


@pytest.mark.parametrize("off_s", [8, -8])
def test_a_clock_that_is_off_by_seconds_leaves_no_gap_at_the_end(rows, off_s):
    shifted = rows.filter(AT < 40).with_columns(pl.col("ts_ns") + (DEVICE == "spine0") * (off_s * SECOND))
    assert analysis(queues=shifted.sort("ts_ns")).incidents == []


def test_half_of_the_clocks_leaping_ahead_leaves_no_gap(rows):
    leap = (~DEVICE.str.starts_with("host") & (AT > 10)) * (5 * MINUTE)
    polls = ({"queues": one.with_columns(pl.col("ts_ns") + leap)} for one in rows.filter(AT < 30).partition_by("ts_ns"))
    assert analyze_batches([{"links": links()}, *polls], Config()).incidents == []
