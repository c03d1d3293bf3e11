"""Which orders of rows show a clock to be wrong, and above all which do not."""

import time

import numpy as np
import polars as pl
import pytest

from fabricscope.ingest.event_time.clock_offsets import Offsets
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.times import AFTER_ALL, AHEAD, WRITTEN
from fabricscope.ingest.store import Store
from fabricscope.model.schema import concat
from fabricscope.model.tables import COLLECTIVES, QUEUES
from fabricscope.model.units import DAY, MINUTE, MS, SECOND
from tests.analytics.made_up import EPOCH, job
from tests.readers.harness import write

T, DEVICE = pl.col("t"), pl.col("d")
ONE, TWO = DEVICE == 0, DEVICE < 2
LEAD = 5 * MINUTE


def feed(every=SECOND, ahead=0, arrives=T, kept=True, devices=9, polls=40, written=None):
    """Each device is polled at its own moment `t`. `tx_bytes` has how far its clock is ahead."""
    poll, device = np.divmod(np.arange(polls * devices), devices)
    phase = np.random.default_rng(1).integers(0, every, devices)
    rows = pl.DataFrame({"t": poll * every + phase[device], "d": device, "poll": poll}).filter(kept)
    rows = rows.sort(arrives, maintain_order=True).with_row_index("tx_packets").with_columns(tx_bytes=ahead)
    named = rows.with_columns(ts_ns=T + pl.col("tx_bytes") + EPOCH, device=pl.format("d{}", DEVICE), port=pl.lit("p"))
    stamps = [] if written is None else named.select((written + EPOCH).alias(WRITTEN)).get_columns()
    return QUEUES.complete(named).hstack(stamps)


def corrected(rows, size=10_000, clocks=None):
    clocks = clocks or Clocks(QUEUES, "test")
    return concat([*map(clocks.correct, rows.iter_slices(size)), clocks.give_up()])


def offsets(rows, size=10_000, clocks=None):
    given = corrected(rows, size, clocks)["queues"].sort("tx_packets")
    assert given[QUEUES.schema.names()].equals(rows.drop(WRITTEN, strict=False))
    return given.get_column(AHEAD, default=pl.repeat(0, rows.height, eager=True)).fill_null(0)


def during(first, last=99):
    return pl.col("poll").is_between(first, last)


def flushed(period):
    return (T + DEVICE * period // 9) // period * period - DEVICE * period // 9


SLOWLY = pl.when(ONE & during(20, 400)).then(pl.max_horizontal(T, 62 * SECOND + T * 9 // 10)).otherwise(T)
BACKLOG = pl.when(ONE).then(pl.max_horizontal(T, 2 * MINUTE + T // 2)).otherwise(T)
SOUND = {
    "slow polls": {"every": MINUTE},
    "an outage of all": {"every": 10 * SECOND, "kept": ~during(10, 25)},
    "one comes back first": {"every": 10 * SECOND, "kept": ~during(10, 25) & (ONE | ~during(26, 30))},
    "one is left": {"every": 10 * SECOND, "kept": during(0, 10) | (ONE & during(30))},
    "one resumes while the others catch up": {
        "every": 10 * SECOND,
        "kept": ~(ONE & during(10, 24)),
        "arrives": pl.when(ONE | during(0, 9)).then(T).otherwise(pl.max_horizontal(T, 200 * SECOND + T // 2)),
    },
    "the others fall behind": {"every": 10 * SECOND, "arrives": T + (~ONE & during(10)) * 3 * MINUTE},
    "the others are always a minute late": {"arrives": T + ~ONE * MINUTE, "written": T + ~ONE * MINUTE, "polls": 150},
    "one falls behind": {"every": 10 * SECOND, "arrives": T + (ONE & during(10)) * 3 * MINUTE},
    "one of many falls behind": {"arrives": T + (ONE & during(9)) * (15 * SECOND), "devices": 200},
    "one catches up, slowly": {"arrives": SLOWLY, "written": SLOWLY, "polls": 400},
    "one starts with a backlog": {"arrives": BACKLOG, "written": BACKLOG, "polls": 400},
    "one starts late and one stops early": {"kept": ~(ONE & during(0, 25)) & ~((DEVICE == 1) & during(12))},
    "an old capture, sent at once": {"written": 30 * DAY + T // 1000, "every": MINUTE},
    "an old capture, at its own pace": {"written": 30 * DAY + T},
    "an old capture of one device": {"written": 30 * DAY + T, "devices": 1},
    "an old capture, in parts": {"written": 30 * DAY + T // (10 * SECOND) * MINUTE},
    "collectors that flush": {"polls": 100, "arrives": flushed(30 * SECOND)},
    "a device at a time": {"every": 10 * SECOND, "arrives": DEVICE, "kept": ~during(5, 30)},
    "rows in no order": {"every": 10 * SECOND, "arrives": T * 7919 % 1009},
    "a row that comes early": {"every": 10 * SECOND, "arrives": T - (ONE & during(30, 30)) * (4 * MINUTE)},
    "two devices that disagree": {"ahead": ONE * -LEAD, "devices": 2},
    "all are ahead of their sender": {"written": T - LEAD},
    "a sender's clock steps back": {"written": T - during(5) * LEAD},
    "a feed at ten times its pace": {"written": T // 10, "polls": 100},
    "a feed that is sent as fast as it is made": {"written": T // 1000, "every": 10 * SECOND},
    "the same, of many": {"written": T // 1000, "every": 10 * SECOND, "devices": 300, "polls": 8},
    "half against half": {"ahead": TWO * LEAD, "devices": 4},
    "a lead of two polls": {"every": MINUTE, "ahead": (ONE & during(5)) * 2 * MINUTE},
}


@pytest.mark.parametrize("case", SOUND)
def test_no_offset_is_given_for(case):
    rows = feed(**SOUND[case])
    assert not offsets(rows).sum()
    assert not offsets(rows, size=23 if len(rows) < 1000 else 170).sum()


WRONG = {
    "always": {"ahead": ONE * LEAD},
    "a step": {"ahead": (ONE & during(5)) * LEAD},
    "a step of seconds": {"ahead": (ONE & during(5)) * (20 * SECOND)},
    "a step, at slow polls": {"ahead": (ONE & during(5)) * LEAD, "every": MINUTE},
    "a step and back, twice": {"ahead": (ONE & (during(5, 12) | during(20, 30))) * LEAD},
    "two steps": {"ahead": (ONE & during(5)) * LEAD + (ONE & during(20)) * LEAD},
    "half a step back": {"ahead": (ONE & during(5)) * LEAD + (ONE & during(5, 20)) * LEAD},
    "first in one poll and last in the next": {
        "ahead": (ONE & during(5)) * LEAD,
        "every": 10 * SECOND,
        "arrives": pl.col("poll") * 20 + pl.when(ONE & during(6)).then(10).otherwise(DEVICE),
    },
    "behind": {"ahead": ONE * -LEAD},
    "behind by years": {"ahead": ONE * (-3000 * DAY)},
    "behind until it is set": {"ahead": (ONE & during(0, 20)) * -LEAD},
    "a step into the past": {"ahead": (ONE & during(5)) * -LEAD},
    "one ahead and one behind": {"ahead": ONE * LEAD - (DEVICE == 4) * LEAD},
    "behind, beside one that is on time": {"ahead": ONE * -LEAD, "devices": 2, "written": T},
    "ahead of its records, and alone": {"ahead": ONE * LEAD, "devices": 1, "written": T},
    "ahead of its record once": {"ahead": (ONE & during(5, 5)) * LEAD, "written": T},
    "behind, in an old capture": {"ahead": ONE * -LEAD, "written": 30 * DAY + T // 1000},
    "behind, with its sender's clock": {"ahead": (ONE & during(5)) * -LEAD, "written": T - (ONE & during(5)) * LEAD},
    "a step, among many": {"ahead": (ONE & during(5)) * LEAD, "devices": 300, "polls": 12},
    "a step into the past, among many": {"ahead": (TWO & during(5)) * -LEAD, "devices": 300, "polls": 12},
    "most are ahead of their records": {"ahead": (DEVICE > 1) * LEAD, "written": T},
    "half step ahead of their records": {"ahead": (TWO & during(5)) * LEAD, "devices": 4, "written": T},
    "a hundred in a row": {
        "ahead": (DEVICE.is_between(100, 199) & during(3)) * LEAD,
        "arrives": pl.col("poll") * 1000 + DEVICE,
        "written": pl.col("poll") * SECOND,
        "devices": 400,
        "polls": 9,
    },
    "two devices": {"ahead": (TWO & during(5)) * LEAD},
    "through an outage": {"ahead": ONE * LEAD, "every": 10 * SECOND, "kept": ~during(10, 25)},
}


@pytest.mark.parametrize("case", WRONG)
def test_the_offset_is_right_to_a_poll_however_rows_are_batched(case):
    rows = feed(**WRONG[case])
    found = offsets(rows)
    assert ((found - rows["tx_bytes"]).abs() <= rows["tx_bytes"].sign().abs() * WRONG[case].get("every", SECOND)).all()
    assert offsets(rows, size=13 if len(rows) < 1000 else 170).to_list() == found.to_list()


@pytest.mark.parametrize("step_ms", [500, 30_000])
@pytest.mark.parametrize(("ahead_s", "found_s"), [(40, 40), (300, 300), (5, 0), (-40, 0)])
def test_the_host_of_a_rank_is_corrected_only_if_it_is_ahead_of_its_records(step_ms, ahead_s, found_s):
    """Rank 1 straggles, which is no matter of clocks."""
    rows = job(lambda step, rank: step_ms * (1 + (rank == 1)), steps=12)
    rows = rows.with_columns((pl.col("start_ns") + pl.col("duration_ns")).alias(WRITTEN)).sort(WRITTEN)
    rows = rows.with_columns(pl.col("start_ns") + (pl.col("rank") == 2) * (ahead_s * SECOND))
    for size in (3, 1000):
        found = corrected(rows, size, Clocks(COLLECTIVES, "test"))["collectives"]
        given = found.get_column(AHEAD, default=pl.repeat(0, rows.height, eager=True)).fill_null(0)
        assert given.to_list() == [found_s * SECOND * (rank == 2) for rank in found["rank"]]


def test_a_clock_that_drifts_past_its_records_is_kept_near_the_others():
    rows = feed(ahead=ONE * (T // 10), polls=400, written=T)
    assert rows["tx_bytes"].max() > 39 * SECOND
    assert (rows["tx_bytes"] - offsets(rows, size=90)).max() < 22 * SECOND


@pytest.mark.parametrize("ahead_ns", [MINUTE, -MINUTE])
def test_a_successor_gives_the_same_offsets(tmp_path, ahead_ns):
    rows, store = feed(ahead=(ONE & during(5)) * ahead_ns), Store.create(tmp_path)
    first = offsets(rows, clocks=Clocks(QUEUES, "test", Offsets.kept_in(store, "queues[0]")))
    assert abs(first.filter(first != 0).unique().item() - ahead_ns) < SECOND
    for start in (0, 30, 100):
        again = offsets(rows[start:], clocks=Clocks(QUEUES, "test", Offsets.kept_in(store, "queues[0]")))
        assert again.to_list() == first[start:].to_list()


def test_an_offset_that_the_first_release_stored_is_used_at_once(tmp_path):
    store = Store.create(tmp_path)
    write(tmp_path, "state/clocks-a.json", {"devices": {"d0": {"ahead_ns": LEAD + 7 * MS, "until_ns": None}}})
    clocks = Clocks(QUEUES, "test", Offsets.kept_in(store, "a"))
    assert clocks.correct(feed(ahead=ONE * LEAD, polls=1))["queues"][AHEAD].drop_nulls().to_list() == [LEAD + 7 * MS]


def test_held_rows_keep_the_checkpoint_back_until_they_are_given_up(monkeypatch):
    rows, clocks = feed(ahead=(ONE & during(5)) * LEAD, polls=6), Clocks(QUEUES, "test")
    assert (clocks.correct(rows[:45], 6)["queues"].height, clocks.held_from) == (45, AFTER_ALL)
    assert (clocks.correct(rows[45:], 7)["queues"].height, clocks.held_from, clocks.overdue) == (8, 7, False)
    monkeypatch.setattr("time.monotonic_ns", lambda: 2**62)
    assert clocks.overdue
    assert (clocks.give_up()["queues"]["device"].to_list(), clocks.held_from) == (["d0"], AFTER_ALL)


def test_a_device_that_falls_silent_in_doubt_is_not_held_for_ever():
    rows, clocks = (
        feed(ahead=ONE * -LEAD, every=10 * SECOND, polls=50, kept=~ONE | during(0, 0)),
        Clocks(QUEUES, "test"),
    )
    assert sum(clocks.correct(part)["queues"].height for part in rows.iter_slices(20)) == rows.height


@pytest.mark.parametrize("ahead_ns", [DAY, time.time_ns() - EPOCH + DAY], ids=["in the past", "in the future"])
@pytest.mark.parametrize(
    "when", [during(0, 0), during(9, 9), during(39), during(0)], ids=["first", "once", "last", "all"]
)
def test_rows_far_ahead_that_nobody_follows_are_rejected(ahead_ns, when):
    rows = feed(ahead=(ONE & when) * ahead_ns)
    for size in (20, 10_000):
        found = corrected(rows, size)
        assert found["queues"].equals(rows.filter(tx_bytes=0))
        assert found["rejects"].height == rows.height - found["queues"].height


@pytest.mark.parametrize("devices", [1, 2, 9, 200])
def test_rows_after_a_long_outage_are_believed(devices):
    rows = feed(ahead=during(5) * DAY, polls=10, devices=devices)
    found = corrected(rows, size=7)
    assert list(found) == ["queues"]
    assert found["queues"].sort("tx_packets").equals(rows)


def test_a_whole_feed_that_leaps_into_the_future_is_rejected():
    found = corrected(feed(ahead=during(5) * (time.time_ns() - EPOCH + DAY), polls=8, devices=200), size=700)
    assert (found["queues"].height, found["rejects"].height) == (1000, 600)
