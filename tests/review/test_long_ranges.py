"""Roll-ups stand in for samples in long ranges and after expiry, and give the same answers."""

import polars as pl
import pytest

import fabricscope
from fabricscope.analytics.sql.window import Window, extent
from fabricscope.analytics.views import health, signals
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.units import DAY, HOUR, MINUTE
from tests.dashboards.test_pages import shown
from tests.review.test_handover import holding
from tests.review.test_review import MONDAY, on_link
from tests.sql.stores import append

# Few periods, since each is a commit.
PERIOD = 12 * HOUR
TIMES = [MONDAY + day * DAY + minutes * MINUTE for day in (0, 1, 20, 30) for minutes in (10, 20, 30)]


def sample(ts_ns, **values):
    return {"ts_ns": ts_ns, "device": "leaf1", "port": "p1", "interval_ns": 10 * MINUTE, **values}


def rolled_up(path, **settings):
    store = holding(path, on_link("a", 0.01, "leaf1", "p1"))
    append(store, "ports", [sample(ns, errors=n * n, up=True) for n, ns in enumerate(TIMES)])
    append(
        store,
        "queues",
        [sample(ns, queue=3, drops=1, paused_fraction=0.9 if n == 1 else 0.0) for n, ns in enumerate(TIMES)],
    )
    StoreMaintenance(
        store, MaintenanceSettings(rollup_period="12h", **settings), thorough=True, clock=lambda: TIMES[-1] + DAY
    ).round()
    return store


def answers(store):
    period = Period(store, extent(store), rolled_up=True)
    (pause,) = signals.over_time(period, signals.best(period, "pause")).values()
    (count,) = fabricscope.review(store, "60d").parts[0].counts
    return period.rollup_ns, pause["value"].max(), health.loss_rule(period).value, count.count, count.trend


@pytest.mark.parametrize("settings", [{}, {"retention": "2d"}])
def test_a_long_range_counts_each_sample_once(tmp_path, settings):
    store = rolled_up(tmp_path, **settings)
    assert store.read("ports").height == (3 if settings else 12)
    assert answers(store) == (PERIOD, 0.9, "12", 506, "rising")
    if settings:
        assert "Drawn from roll-ups of 12 h" in shown(store, "fabric", {"device": "leaf1", "port": "p1"})


def test_a_late_sample_counts_before_it_is_rolled_up_and_a_short_range_has_samples(tmp_path):
    store = rolled_up(tmp_path)
    append(store, "ports", [sample(TIMES[6] + MINUTE, errors=1000)])
    assert answers(store)[3] == 1506
    short = Period(store, Window(MONDAY, MONDAY + DAY), rolled_up=True)
    assert (short.rollup_ns, short.query("FROM ports").select(pl.len()).item()) == (0, 3)
