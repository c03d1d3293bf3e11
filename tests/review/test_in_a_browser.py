"""Two people at the dashboard."""

import pytest
from playwright.sync_api import expect

from fabricscope.dashboards.server import DashboardServer
from tests.dashboards.browsing import selection, settled, visit
from tests.dashboards.conftest import browser, tab  # noqa: F401
from tests.review.test_handover import holding
from tests.review.test_review import on_link, three_weeks
from tests.sql.stores import ODD


@pytest.mark.slow
def test_from_a_repeat_offender_to_a_handover(browser, tab, tmp_path):  # noqa: F811
    three_weeks(tmp_path)
    holding(tmp_path, on_link("now", 20, "leaf1", "p1", state="open", end_ns=None))
    with DashboardServer(tmp_path, 0) as server:
        visit(tab, f"{server.url.rstrip('/')}/review?last=30d", "Review")
        expect(tab.locator(".fs-title").first).to_have_text("1. leaf1:p1 to gpu01:eth0")
        tab.get_by_test_id("stExpander").first.get_by_text("4 incidents").click()
        tab.get_by_role("link", name="Corruption at").first.click()
        settled(tab, "Incident")
        assert selection(tab)["id"] == "now"

        tab.get_by_role("button", name="Acknowledge").click()
        expect(tab.get_by_text("Nothing was changed")).to_be_visible()
        tab.get_by_label("Your name").locator("visible=true").fill("ana")
        tab.get_by_role("button", name="Acknowledge").click()
        expect(tab.get_by_text("Acknowledged by ana")).to_be_visible()
        tab.get_by_label("What you found or did").fill(ODD)
        tab.get_by_role("button", name="Add note").click()
        expect(tab.locator(".fs-said")).to_have_text(["", ODD])

        with browser.new_page() as other:
            visit(other, tab.url, "Incident")
            expect(other.get_by_text("Acknowledged by ana")).to_be_visible()
            expect(other.locator(".fs-said")).to_have_text(["", ODD])
