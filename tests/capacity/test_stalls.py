"""A job that hangs wants no less than before, and one that has just begun no less than later."""

import polars as pl
import pytest

from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.capacity.study import Study
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import STORED
from fabricscope.model.units import SECOND
from tests.capacity.fabrics import outlook_of, study_of
from tests.capacity.test_telemetry import CABLES, EPOCH, record, ring

ORDER = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]
RING = ring(ORDER, 320)
TRUE = study_of(CABLES, RING, True).rank().n1_utilization


def recorded(path, running, timed=None, op="all_reduce", ranks=ORDER):
    """300 s of counters. The job sends in the `running` seconds, and has timings for the `timed` ones."""
    store = record(path, RING, [0.25 * (at in running) for at in range(300)], ranks, op=None)
    steps = pl.DataFrame({"seq": list(running if timed is None else timed)}, {"seq": pl.Int64})
    steps = steps.join(store.read("placement").select("job", "rank", "host"), how="cross")
    steps = steps.with_columns(op=pl.lit(op), start_ns=EPOCH + pl.col("seq") * SECOND + SECOND * 3 // 4)
    store.tables["collectives"].append(STORED["collectives"].complete(steps.with_columns(duration_ns=SECOND // 4)))
    return store


@pytest.mark.parametrize(
    "running",
    [range(300), range(150), range(20), range(270, 300), range(100, 140), [*range(50), *range(250, 300)]],
    ids=["steady", "hangs half way", "hangs early", "has just begun", "begins and hangs", "hangs and resumes"],
)
def test_demand_is_that_of_the_time_in_which_the_job_ran(tmp_path, running):
    store = recorded(tmp_path, running)
    assert Study.from_store(store).rank().n1_utilization == pytest.approx(TRUE, rel=0.02)
    assert outlook_of(store, CapacitySettings()).n1_utilization == pytest.approx(TRUE, rel=0.02)


def test_timings_that_stop_while_the_traffic_goes_on_give_bounds(tmp_path):
    bounds = Study.from_store(recorded(tmp_path, range(300), timed=range(100))).rank().bounds
    assert (bounds.least, bounds.most) == pytest.approx((TRUE, 4 / 3), rel=0.02)
    assert bounds.reason == "the timings of train cover only a part of the time"


@pytest.mark.parametrize("placed", [True, False], ids=["placed", "known from its waiting ranks"])
def test_a_job_that_hung_before_the_window_leaves_headroom_unknown(tmp_path, placed):
    store = recorded(tmp_path, [], timed=[] if placed else range(0, 300, 10), op="waiting")
    if not placed:
        store.upsert("placement", store.read("placement").with_columns(end_ns=pl.lit(EPOCH - 1)))
    ranking = Study.from_store(store).rank()
    assert (ranking.safe, ranking.bounds.least, ranking.bounds.within(0.9)) == (None, 0, None)
    assert ranking.bounds.most == pytest.approx(4 / 3)
    outlook = outlook_of(store, CapacitySettings())
    assert outlook.n1_utilization is None
    assert "the hosts of train are running and sent nothing. Ask about a time" in outlook.advisories["n1_unknown"]


def test_a_silent_job_that_could_fill_no_link_is_no_obstacle(tmp_path):
    ranking = Study.from_store(recorded(tmp_path, [], ranks=[0, 4])).rank()
    assert (ranking.safe, ranking.bounds.most) == (True, pytest.approx(1 / 3))


def test_a_silent_job_adds_to_the_busy_ones(tmp_path):
    store = record(tmp_path, ring(ORDER[:8], 320), ranks=ORDER[:8])
    store.upsert("placement", pl.DataFrame({"job": "hung", "rank": [0, 1], "host": ["host2", "host6"]}))
    bounds = Study.from_store(store).rank().bounds
    assert (bounds.least, bounds.most) == pytest.approx((2 * 0.8 / 3, (2 * 0.8 + 1) / 3), rel=0.01)


def test_a_job_that_has_ended_or_is_on_one_server_wants_nothing(tmp_path):
    ended, alone = recorded(tmp_path / "ended", []), recorded(tmp_path / "alone", [], ranks=[0, 4])
    ended.upsert("placement", ended.read("placement").with_columns(end_ns=pl.lit(EPOCH + 100 * SECOND)))
    alone.upsert("devices", pl.DataFrame({"device": ["host0", "host4"], "role": "host", "node": "server"}))
    assert [Study.from_store(store).doubt for store in (ended, alone)] == [None, None]


def polled(path, transfers, poll_s):
    """Counters and timings of transfers that each take a quarter of the second in which they are listed."""
    store = recorded(path, [], timed=transfers)
    slow, ports = Store.create(path / "slow"), store.topology().ports
    rates = ports.with_columns(gbps=study_of(CABLES, RING).now.port_gbps)
    polls = pl.DataFrame({"second": range(poll_s, max(600, 2 * poll_s) + 1, poll_s)}).join(rates, how="cross")
    share = {at: sum(at - poll_s <= one < at for one in transfers) / 4 / poll_s for at in polls["second"].unique()}
    polls = polls.with_columns(tx_gbps=pl.col("gbps") * pl.col("second").replace_strict(share), up=True)
    polls = polls.with_columns(ts_ns=EPOCH + pl.col("second") * SECOND, interval_ns=poll_s * SECOND)
    slow.tables["ports"].append(STORED["ports"].complete(polls))
    for name in ("links", "placement", "collectives"):
        slow.tables[name].append(store.read(name))
    return slow


@pytest.mark.parametrize(
    ("transfers", "poll_s"),
    [
        ([*range(100, 110), *range(450, 460)], 120),
        ([at for step in range(30, 600, 130) for at in range(step, step + 10)], 30),
        (range(592, 600), 30),
        (range(340), 60),
        ([*range(650, 660), *range(720, 730), *range(1190, 1195)], 600),
    ],
    ids=["one step", "two steps", "begun within a poll", "hung within a poll", "a poll longer than the window"],
)
def test_few_steps_and_slow_polls_do_not_lower_the_demand(tmp_path, transfers, poll_s):
    ranking = Study.from_store(polled(tmp_path, transfers, poll_s)).rank()
    assert ranking.bounds.most == pytest.approx(TRUE, rel=0.02)
    assert ranking.bounds.within(1) is not True


@pytest.mark.parametrize("late_s", [3, 12])
def test_timings_that_are_a_little_behind_the_counters_change_nothing(tmp_path, late_s):
    store = recorded(tmp_path, range(300), timed=range(300 - late_s))
    bounds = Study.from_store(store, EPOCH + 275 * SECOND).rank().bounds
    assert (bounds.least, bounds.most) == pytest.approx((TRUE, TRUE), rel=0.02)
