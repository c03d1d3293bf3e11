"""Which orders of rows show a clock to be ahead, and above all which do not."""

import numpy as np
import polars as pl
import pytest

from fabricscope.ingest.event_time.clock_offsets import Offsets
from fabricscope.ingest.event_time.clocks import Clocks
from fabricscope.ingest.event_time.times import AHEAD
from fabricscope.ingest.store import Store
from fabricscope.model.tables import QUEUES
from fabricscope.model.units import MINUTE, MS, SECOND
from tests.analytics.made_up import EPOCH

T, DEVICE = pl.col("t"), pl.col("d")
ONE, TWO = DEVICE == 0, DEVICE < 2
LEAD = 5 * MINUTE


def feed(every=SECOND, ahead=0, arrives=T, kept=True, devices=9, polls=40):
    """Each device is polled at its own moment `t`. `tx_bytes` has how far its clock is ahead."""
    poll, device = np.divmod(np.arange(polls * devices), devices)
    phase = np.random.default_rng(1).integers(0, every, devices)
    rows = pl.DataFrame({"t": poll * every + phase[device], "d": device, "poll": poll}).filter(kept)
    rows = rows.sort(arrives, maintain_order=True).with_row_index("tx_packets").with_columns(tx_bytes=ahead)
    named = rows.with_columns(ts_ns=T + pl.col("tx_bytes") + EPOCH, device=pl.format("d{}", DEVICE), port=pl.lit("p"))
    return QUEUES.complete(named)


def marks(rows, size=10_000, clocks=None):
    clocks = clocks or Clocks(QUEUES, live=False)
    given = pl.concat([*map(clocks.mark, rows.iter_slices(size)), clocks.give_up()], how="diagonal").sort("tx_packets")
    assert given[rows.columns].equals(rows)
    return given.get_column(AHEAD, default=pl.repeat(0, rows.height, eager=True)).fill_null(0)


def during(first, last=99):
    return pl.col("poll").is_between(first, last)


def flushed(period):
    return (T + DEVICE * period // 9) // period * period - DEVICE * period // 9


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
    "the others are always a minute late": {"polls": 150, "arrives": T + ~ONE * MINUTE, "kept": ~ONE | during(60, 150)},
    "most are always minutes late": {"every": 10 * SECOND, "arrives": T + ~TWO * 3 * MINUTE, "kept": ~TWO | during(18)},
    "collectors that flush": {"polls": 100, "arrives": flushed(30 * SECOND)},
    "a device at a time": {"every": 10 * SECOND, "arrives": DEVICE, "kept": ~during(5, 30)},
    "rows in no order": {"every": 10 * SECOND, "arrives": T * 7919 % 1009},
    "a row that comes early": {"every": 10 * SECOND, "arrives": T - (ONE & during(30, 30)) * (4 * MINUTE)},
    "a clock that is behind": {"ahead": ONE * -LEAD},
    "a clock that is behind, beside one other": {"ahead": ONE * -LEAD, "devices": 2},
    "a lead of two polls": {"every": MINUTE, "ahead": (ONE & during(5)) * 2 * MINUTE},
}


@pytest.mark.parametrize("case", SOUND)
def test_no_offset_is_given_for(case):
    assert not marks(feed(**SOUND[case])).sum()
    assert not marks(feed(**SOUND[case]), size=23).sum()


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
    "two devices": {"ahead": (TWO & during(5)) * LEAD},
    "through an outage": {"ahead": ONE * LEAD, "every": 10 * SECOND, "kept": ~during(10, 25)},
}


@pytest.mark.parametrize("case", WRONG)
def test_the_offset_is_right_to_a_poll_however_rows_are_batched(case):
    rows = feed(**WRONG[case])
    found = marks(rows)
    assert ((found - rows["tx_bytes"]).abs() <= rows["tx_bytes"].sign() * WRONG[case].get("every", SECOND)).all()
    assert marks(rows, size=13).to_list() == found.to_list()


def test_the_wall_clock_tells_a_wrong_clock_from_others_that_are_late(monkeypatch):
    def live(rows, delay_ns):
        clocks = Clocks(QUEUES)
        for poll, part in enumerate(rows.iter_slices(9)):
            monkeypatch.setattr("time.time_ns", lambda now_ns=EPOCH + poll * SECOND + delay_ns: now_ns)
            clocks.mark(part)
        return list(clocks.offsets.current)

    rows = feed(ahead=ONE * LEAD, polls=6)
    assert (live(rows, SECOND), live(rows, LEAD + SECOND)) == (["d0"], [])
    assert sorted(live(feed(ahead=TWO * (30 * SECOND), polls=6), SECOND)) == ["d0", "d1"]


def test_one_row_in_the_future_is_moved_back(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: EPOCH + 9 * SECOND)
    rows = feed(ahead=(ONE & during(5, 5)) * LEAD, polls=9)
    assert ((marks(rows, clocks=Clocks(QUEUES)) - rows["tx_bytes"]).abs() < SECOND).all()


def test_a_successor_gives_the_same_offset_without_new_proof(tmp_path):
    rows, store = feed(ahead=(ONE & during(5)) * (MINUTE + 7 * MS)), Store.create(tmp_path)
    first = marks(rows, clocks=Clocks(QUEUES, Offsets.kept_in(store, "queues[0]")))
    assert first.max() == MINUTE + 7 * MS
    for start in (0, 100):
        again = marks(rows[start:], clocks=Clocks(QUEUES, Offsets.kept_in(store, "queues[0]")))
        assert again.to_list() == first[start:].to_list()


def test_held_rows_keep_their_offsets_back_until_they_are_given_up(monkeypatch):
    rows, clocks = feed(ahead=(ONE & during(5)) * LEAD, polls=6), Clocks(QUEUES, live=False)
    assert (clocks.mark(rows[:45]).height, clocks.complete(7)) == (45, 7)
    assert (clocks.mark(rows[45:]).height, clocks.complete(8), clocks.overdue) == (8, 7, False)
    monkeypatch.setattr("time.monotonic_ns", lambda: 2**62)
    assert (clocks.overdue, clocks.give_up()["device"].to_list(), clocks.complete(8)) == (True, ["d0"], 8)
