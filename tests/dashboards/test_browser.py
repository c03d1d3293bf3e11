"""The dashboard as a user meets it: its own process, in Chromium."""

import csv
import re
import time

import pytest
from playwright.sync_api import expect

from fabricscope.analytics.alerts.silences import Silences
from fabricscope.dashboards.demo_control import DemoControl
from fabricscope.dashboards.server import DashboardServer
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Root
from fabricscope.model.status import ServiceStatus
from fabricscope.model.units import SECOND
from tests.dashboards.browsing import centre, go, headline, selection, settled
from tests.environment import cli
from tests.sql.stores import ODD, append, at, queue_row, record, storm

pytestmark = pytest.mark.slow

PAGES = ["Overview", "Incident", "Fabric", "Jobs", "Capacity", "SQL", "Pipeline"]


@pytest.fixture(scope="module")
def demo(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("demo")
    cli("demo", "--headless", "--duration", "36s", "--store", path)
    store = Store.open(path)
    (incident,) = (one for one in store.incidents() if one.kind == "pause_storm")
    with DashboardServer(path, 0) as server:
        yield server.url, store, incident


def test_every_page_opens_and_keeps_the_range(tab, demo):
    tab.goto(demo[0])
    tab.get_by_role("button", name="Whole store").click()
    tab.get_by_role("button", name="5m", exact=True).click()
    expect(tab.get_by_role("button", name="Last 5 min")).to_be_visible()
    expect(tab.get_by_label("From", exact=True)).to_be_hidden()
    signs = [
        "Paused time",
        "Pause tree",
        "Map",
        "Waiting against transfer",
        "Single failures",
        "Named queries",
        "Who supplies",
    ]
    for title, sign in zip(PAGES, signs, strict=True):
        go(tab, title)
        expect(tab.get_by_text(sign).first).to_be_visible()
        assert selection(tab)["last"] == "5m"
    assert tab.get_by_test_id("stTopNavLink").filter(has_text="Inject").count() == 0


def test_from_the_verdict_to_the_roots_queue(tab, demo, tmp_path):
    url, store, incident = demo
    tab.goto(url)
    expect(headline(tab)).to_contain_text(f"pause storm at {incident.root}")
    tab.get_by_role("link", name="Root, victims and evidence").click()
    settled(tab, "Incident")
    assert selection(tab)["id"] == incident.id

    tab.get_by_role("button", name="Silence").click()
    tab.get_by_label("Reason").fill("NIC swap")
    tab.get_by_test_id("stPopoverBody").get_by_label("Your name").fill("ana")
    tab.get_by_role("button", name="Silence alerts").click()
    expect(tab.get_by_role("button", name="End silence")).to_be_visible()
    assert Silences(store).covering(incident).reason == "NIC swap"

    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export report").click()
    download.value.save_as(tmp_path / "report.html")

    tab.get_by_role("link", name="Root's queue").click()
    settled(tab, "Fabric")
    expect(tab.get_by_role("heading", name=f"{incident.root}, queue 3")).to_be_visible()
    expect(tab.locator(".js-plotly-plot")).to_contain_text("Pause sent")
    assert tab.locator(".js-plotly-plot").evaluate("plot => plot.data.some(line => line.text.includes('100%'))")

    tab.goto((tmp_path / "report.html").as_uri())
    expect(headline(tab)).to_contain_text(str(incident.root))
    expect(tab.locator(".js-plotly-plot .scatterlayer")).not_to_have_count(0)


def test_clicks_drill_down_and_a_drag_narrows_the_range(tab, demo):
    url, store, _ = demo
    tab.goto(url + "/fabric?tier=spine")
    settled(tab, "Fabric")
    tab.mouse.click(*centre(tab.locator(".js-plotly-plot .point").first), delay=150)
    expect(tab.get_by_role("heading", name="Paused time on spine0")).to_be_visible()
    settled(tab, "Fabric")
    tab.mouse.click(*centre(tab.locator(".nsewdrag"), down=0.1), delay=150)
    expect(tab.get_by_role("heading", name=re.compile(r"spine0:p\d+, queue 3"))).to_be_visible()
    settled(tab, "Fabric")

    plot = tab.locator(".nsewdrag").first
    tab.mouse.move(*centre(plot, 0.25))
    tab.mouse.down()
    tab.mouse.move(*centre(plot, 0.75), steps=4)
    tab.mouse.up()
    expect(tab.get_by_role("button", name="Fixed range")).to_be_visible()
    first, last = store.time_range("queues")
    chosen = selection(tab)
    assert [(int(chosen[end]) - first) / (last - first) for end in ("from", "to")] == pytest.approx(
        [0.25, 0.75], abs=0.03
    )
    assert chosen["device"] == "spine0"


def test_a_what_if(tab, demo):
    tab.goto(demo[0] + "/capacity")
    busiest = tab.locator(".fs-tile", has_text="Busiest link").locator(".fs-value")
    before = busiest.inner_text()
    tab.get_by_role("combobox").fill("spine1")
    tab.get_by_role("option", name="spine1", exact=True).click()
    expect(busiest).not_to_have_text(before)
    # Three spines now carry what four did.
    assert int(busiest.inner_text()[:-1]) == pytest.approx(int(before[:-1]) * 4 / 3, abs=2)
    assert selection(tab)["fail"] == "spine1"


def test_a_query_its_chart_and_its_download(tab, demo):
    url, store, _ = demo
    tab.goto(url + "/sql")
    settled(tab, "SQL")
    tab.get_by_label("Query", exact=True).fill(
        "SELECT ts_ns, max(gbps) AS gbps, '=1+1' AS name FROM queue_rates GROUP BY 1 ORDER BY 1 DESC LIMIT 5"
    )
    tab.get_by_role("button", name="Run").click()
    expect(tab.get_by_role("heading", name="5 rows")).to_be_visible()
    newest = str(store.time_range("queues")[1])
    expect(tab.get_by_test_id("glide-cell-0-0")).to_have_text(newest)
    with tab.expect_download() as download:
        tab.get_by_test_id("stDownloadButton").get_by_role("button").click()
    row = next(csv.DictReader(download.value.path().read_text().splitlines()))
    assert (row["ts_ns"], row["name"]) == (newest, "'=1+1")
    tab.get_by_text("Chart", exact=True).click()
    expect(tab.locator(".js-plotly-plot .point")).to_have_count(5)


def test_an_empty_store_fills_while_it_is_watched(tab, empty, tmp_path):
    control = DemoControl(tmp_path / "control")
    control.offer(["pause_storm"])
    with DashboardServer(empty.path, 0, control, password="correct horse") as server:
        assert tab.request.get(server.url).status == 401
        assert tab.request.get(server.url, headers={"Authorization": "Basic bWU6Y29ycmVjdCBob3JzZQ=="}).ok
        tab.goto(server.url)
        expect(headline(tab)).to_have_text("No telemetry yet.")
        for title in (*PAGES[1:], "Inject a fault"):
            go(tab, title)
        tab.get_by_role("button", name="Pause storm").click()
        expect(tab.get_by_text("You asked for")).to_be_visible()
        assert control.take() == ["pause_storm"]

        now = (time.time_ns() - at(0)) // SECOND
        append(empty, "links", [{"a_device": ODD, "a_port": "p1", "b_device": "leaf1", "b_port": "p2"}])
        append(empty, "queues", [queue_row(now - back, ODD, "p1") for back in range(5)])
        empty.save_status(ServiceStatus(worker_id="one", updated_ns=time.time_ns(), detectors={"pause": "healthy"}))
        expect(headline(tab)).to_have_text("The fabric is healthy.")
        record(empty, storm(root=Root(device=ODD, port="p1"), start_ns=at(now - 2), detected_ns=at(now)))
        expect(headline(tab)).to_contain_text(f"pause storm at {ODD}:p1")

        tab.get_by_role("link", name="Root, victims and evidence").click()
        tab.get_by_role("link", name="Root's queue").click()
        tab.get_by_role("link", name="Far end").click()
        link = tab.get_by_role("link", name="Far end, =1")
        assert ODD in link.inner_text().replace("\u2060", "")
        chosen, shown = selection(tab), tab.locator(".fs-top").inner_text()
        append(empty, "queues", [queue_row(now + 1, ODD, "p1")])
        expect(tab.locator(".fs-top")).not_to_have_text(shown, use_inner_text=True)
        assert selection(tab) == chosen
        expect(tab.get_by_role("heading", name="leaf1:p2, queue 3")).to_be_visible()
        assert tab.locator("img[src=x]").count() == 0
