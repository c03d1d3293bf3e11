"""The Capacity page in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from fabricscope.dashboards.server import DashboardServer
from tests.capacity.test_telemetry import record, ring


@pytest.mark.slow
def test_failures_are_ranked_by_harm_and_averages_are_not_called_safe(tab, tmp_path):
    """Twelve hosts run a job without timings. The four under leaf3 are idle."""
    order = [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    record(tmp_path, ring(order, 360), ranks=order, op=None)
    with DashboardServer(tmp_path, 0) as server:
        tab.goto(server.url + "/capacity?fail=spine3")
        expect(tab.locator(".fs-headline")).to_contain_text("N+1 headroom is unknown")
        rows = tab.locator("table", has_text="No path for").locator("tbody tr")
        expect(rows).to_have_text(
            [
                re.compile(r"leaf0 and 2 alike.*stops 1 job"),
                re.compile(r"host0:p1 and 11 alike.*stops 1 job"),
                re.compile(r"spine0 and 3 alike.*133%"),
                re.compile(r"leaf0:p5 and 11 alike.*133%"),
            ]
        )
        busiest = tab.locator(".fs-tile", has_text="Busiest link")
        expect(busiest).to_contain_text("30% to 133%")
        expect(busiest.locator(".fs-value")).to_have_text("unknown")
        expect(tab.locator(".ytick")).to_have_text([re.compile("spine[012]")] * 12)

        tab.goto(server.url + "/capacity?fail=leaf1")
        expect(tab.locator(".fs-tile", has_text="Jobs stopped")).to_contain_text("train")
