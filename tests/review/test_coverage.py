"""Periods are compared only if the store was watching in both."""

import pytest

import fabricscope
from fabricscope.analytics.sql.window import extent
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.incident import Root
from fabricscope.model.units import DAY, MINUTE
from tests.review.test_handover import command, holding
from tests.review.test_review import MONDAY, fault
from tests.sql.stores import append

END = "2026-01-19"


def watched(path, days, table="ports", poll_ns=5 * MINUTE):
    """A fault in each of two weeks. All the rows are in one file."""
    store = holding(path, fault("before", 3, hours=10), fault("now", 10, hours=30))
    times = [ns for since, until in days for ns in range(MONDAY + int(since * DAY), MONDAY + int(until * DAY), poll_ns)]
    sample = {"device": "leaf1", "port": "p1", "interval_ns": poll_ns, "job": "4711", "op": "all_reduce", "rank": 0}
    append(store, table, [sample | {"ts_ns": ns, "start_ns": ns, "seq": ns} for ns in times])
    return store


@pytest.mark.parametrize(("table", "poll_ns"), [("ports", 5 * MINUTE), ("collectives", 5 * MINUTE)])
@pytest.mark.parametrize(
    ("days", "change"),
    [
        ([(0, 14)], 2),
        ([(0, 2), (2.3, 14)], 2),
        ([(0, 2), (2.4, 14)], None),
        ([(-1, 0.01), (3, 3.1), (7, 14)], None),
        ([(7, 14)], None),
    ],
    ids=["whole", "96%", "94%", "a little", "only an incident"],
)
def test_the_period_before_needs_95_percent(tmp_path, table, poll_ns, days, change):
    review = fabricscope.review(watched(tmp_path, days, table, poll_ns), end=END)
    assert (review.change, review.before is None) == (change, change is None)
    assert (review.covered, review.notes) == (1, ())


def test_a_period_with_a_gap_says_so_and_shows_no_change(tmp_path):
    store = watched(tmp_path, [(0, 10.5)])
    review = fabricscope.review(store, end=END)
    assert (review.covered, review.before.gpu_hours_lost, review.change) == (pytest.approx(0.5, abs=0.001), 10, None)
    said = command(store, "review", "--from", "2026-01-05", "--to", "2026-01-26")
    assert "2026-01-12 (part)" in said
    assert "not measured" in next(line for line in said.splitlines() if line.lstrip().startswith("2026-01-19"))
    assert "The store covers 50% of this period" in review.notes[0]


@pytest.mark.parametrize("kept", [{}, {"rollup_retention": "1d"}], ids=["roll-ups", "only incidents"])
def test_a_period_whose_samples_have_expired_is_still_compared(tmp_path, kept):
    store = watched(tmp_path, [(0, 14)])
    tidy(store, retention="1d", rollup_period="1d", **kept)
    assert store.time_range("ports")[0] >= MONDAY + 12 * DAY
    assert fabricscope.review(store, start="2026-01-13T12:00", end=END).change == pytest.approx(2)


def test_roll_ups_show_a_gap_too(tmp_path):
    store = watched(tmp_path, [(0, 4), (5.5, 14)])
    assert tidy(store, retention="1d", rollup_period="1d").before is None


def tidy(store, **settings):
    StoreMaintenance(store, MaintenanceSettings(**settings), thorough=True, clock=lambda: MONDAY + 15 * DAY).round()
    return fabricscope.review(store, end=END)


def test_roll_ups_of_a_few_samples_do_not_cover_their_period(tmp_path):
    store = watched(tmp_path, [(day + at, day + at + 1 / 24) for day in range(14) for at in (0, 23 / 24)])
    assert tidy(store, retention="1d", rollup_period="1d").covered == pytest.approx(2 / 24, abs=0.02)


def test_a_period_whose_incidents_have_expired_is_not_compared(tmp_path):
    store = holding(watched(tmp_path, [(0, 14)]).path, fault("kept", 6, hours=1))
    review = tidy(store, rollup_period=None, incident_retention="9d")
    assert (review.before, review.covered) == (None, 1)


def test_an_outage_is_a_gap_though_only_its_incident_is_left(tmp_path):
    store = watched(tmp_path, [(0, 8), (11.5, 14)])
    holding(tmp_path, fault("silent", 8, days=3.5, kind="telemetry_gap", root=Root()))
    review = tidy(store, retention="1d", rollup_period="1d", rollup_retention="1d")
    assert (review.covered, review.change) == (pytest.approx(0.5, abs=0.01), None)


def test_tails_keep_the_period_of_timings_that_have_expired(tmp_path):
    store = watched(tmp_path, [(0, 14)], "collectives")
    days = [{"start_ns": MONDAY + day * DAY, "end_ns": MONDAY + (day + 1) * DAY} for day in range(14)]
    append(store, "tails", [one | {"job": "4711", "op": "all_reduce"} for one in days])
    assert tidy(store, retention="1d", rollup_period="1d").change == pytest.approx(2)
    assert extent(store).start_ns == MONDAY
