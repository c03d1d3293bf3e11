"""The dashboard beside a running service, in Chromium."""

import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import polars as pl
import pytest
from playwright.sync_api import expect

from fabricscope.config import Config
from fabricscope.dashboards.server import DashboardServer
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.tables import QUEUES
from fabricscope.model.units import SECOND
from fabricscope.service import Service
from tests.alerts.harness import Hook
from tests.analytics.made_up import STORM, links, queues
from tests.dashboards.browsing import go, headline, screenshot, tile, visit
from tests.environment import CLI
from tests.waiting import eventually

pytestmark = pytest.mark.slow

_COUNTERS = QUEUES.names("counter")
_PATIENCE_S = 180


class Switches:
    """Publishes a sample for each second, with whatever `fault` is at the time."""

    def __init__(self, publisher):
        self.fault, self._publisher, self._totals = {}, publisher, 0
        publisher.publish({"links": links()})

    def sample(self, second):
        rows = queues(self.fault, during=[0], samples=1)
        self._totals = self._totals + rows[_COUNTERS].to_numpy()
        counters = pl.DataFrame(self._totals, _COUNTERS, orient="row")
        self._publisher.publish({"queues": rows.with_columns(*counters, ts_ns=pl.lit(second * SECOND))})
        self._publisher.flush()

    @contextmanager
    def polled(self):
        def poll():
            second = int(time.time()) - 20
            while not stop.wait(max(0, second - time.time())):
                self.sample(second)
                second += 1

        with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
            stop = threading.Event()
            stack.callback(thread.submit(poll).result)
            stack.callback(stop.set)
            yield


class SlowLog:
    """The embedded log, in which a topic can be made to deliver nothing while it goes on growing."""

    def __init__(self, log):
        self._log, self.stuck = log, None

    def __getattr__(self, name):
        return getattr(self._log, name)

    def reader(self, *args, **options):
        reader = self._log.reader(*args, **options)
        poll = reader.poll

        def unless_stuck(timeout_s):
            if self.stuck and any(partition.topic.endswith(self.stuck) for partition in reader.positions()):
                time.sleep(0.05)
                return {}
            return poll(timeout_s)

        reader.poll = unless_stuck
        return reader


class Site:
    """A service with a webhook, the switches that feed it, and a dashboard on its store."""

    def __init__(self, folder, stack):
        self.hook, self.store = stack.enter_context(closing(Hook())), Store.create(folder / "store")
        receiver = {"type": "webhook", "url": self.hook.url}
        config = Config(pipeline={"lateness": "1s", "commit_every": "1s"}, alerts={"receivers": {"pager": receiver}})
        self.log = SlowLog(stack.enter_context(closing(connect(f"file:{folder / 'log'}", config.kafka))))
        self.switches = Switches(stack.enter_context(closing(Publisher(self.log, config.kafka))))
        self._stop, thread = threading.Event(), stack.enter_context(ThreadPoolExecutor(1))
        self._service = thread.submit(Service(config, self.store, self.log).run, self._stop)
        stack.callback(self.stop)
        self.url = stack.enter_context(DashboardServer(self.store.path, 0)).url

    def stop(self):
        self._stop.set()
        self._service.result()

    def told(self, device):
        """The events that the webhook has received about faults there."""
        about = (body for body in self.hook.bodies if "incident" in body)
        return [body["event"] for body in about if body["incident"]["root"]["device"] == device]

    def is_open(self, device):
        return any(one.state == "open" and one.root.device == device for one in self.store.incidents())


@pytest.fixture
def site(browser, tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


def banner(tab):
    return tab.locator(".fs-banner").first


def test_stale_lagging_live_and_stopped(tab, site):
    long_ago = int(time.time()) - 600
    for second in range(long_ago, long_ago + 20):
        site.switches.sample(second)
    visit(tab, site.url, "Overview")
    expect(banner(tab)).to_contain_text("min old")
    expect(headline(tab)).to_have_text("The state of the fabric is not known.")
    expect(tab.locator(".fs-top .fs-badge")).to_have_text("stale")
    screenshot(tab, "stale")

    eventually(lambda: any((one.watermark_ns or 0) >= long_ago * SECOND for one in site.store.statuses()), _PATIENCE_S)
    site.log.stuck = "digests"
    with site.switches.polled():
        go(tab, "Pipeline")
        expect(banner(tab)).to_contain_text("min behind the data; the service is catching up, with")
        expect(tile(tab, "Consumer lag")).to_contain_text("catching up")
        assert int(tile(tab, "Consumer lag").locator(".fs-value").inner_text().replace(",", "")) > 0
        screenshot(tab, "lag")

        site.log.stuck = None
        go(tab, "Overview")
        expect(tab.locator(".fs-top .fs-badge")).to_have_text("live")
        expect(banner(tab)).to_have_class("fs-banner fs-healthy")
        screenshot(tab, "live")

        site.stop()
        expect(banner(tab)).to_contain_text("The service has been stopped")
        expect(tab.locator(".fs-top .fs-badge")).to_have_text("stopped")
        expect(tab.locator(".fs-healthy")).to_have_count(0)


def test_a_silence_stops_the_alerts_to_a_receiver(tab, site):
    with site.switches.polled():
        visit(tab, site.url, "Overview")
        expect(headline(tab)).to_have_text("The fabric is healthy.")
        site.switches.fault = STORM
        eventually(lambda: site.told("host0") == ["firing"], _PATIENCE_S)

        tab.get_by_role("link", name="Root, victims and evidence").click()
        tab.get_by_role("button", name="Silence").click()
        tab.get_by_text("Its root device").click()
        tab.get_by_label("For how long").fill("1h")
        tab.get_by_label("Reason").fill("NIC swap")
        tab.get_by_test_id("stPopoverBody").get_by_label("Your name").fill("ana")
        tab.get_by_role("button", name="Silence alerts").click()
        eventually(lambda: site.told("host0")[-1] == "silenced", _PATIENCE_S)
        expect(tab.get_by_role("button", name="End silence")).to_be_visible()
        screenshot(tab, "silenced")
        told = site.told("host0")

        site.switches.fault = {}
        eventually(lambda: not site.is_open("host0"), _PATIENCE_S)
        site.switches.fault = STORM
        eventually(lambda: site.is_open("host0"), _PATIENCE_S)
        # Alerts go out in order, so once a later fault has been told, the second storm has had its turn.
        site.switches.fault = STORM | {"leaf2:p1": {"drops": 5000}}
        eventually(lambda: site.told("leaf2"), _PATIENCE_S)
        assert site.told("host0") == told

        tab.get_by_role("button", name="End silence").click()
        eventually(lambda: site.told("host0") == [*told, "firing"], _PATIENCE_S)


def test_the_demo_injects_once_for_a_click_and_is_stopped_by_ctrl_c(tab, tmp_path):
    def repeat_clicks(page):
        """As a busy browser does, when a refresh goes out before it has forgotten the click."""

        def relay(message):
            for _ in range(2):
                server.send(message)

        server = page.connect_to_server()
        page.on_message(relay)

    log, store = tmp_path / "log", tmp_path / "store"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*CLI, "demo", "--port", "0", "--history", "2h", "--store", store], stdout=output, stderr=output
        ) as demo,
    ):
        try:
            eventually(lambda: "Ctrl-C" in log.read_text(), _PATIENCE_S)
            url = log.read_text().partition("Dashboard: ")[2].split()[0]
            tab.route_web_socket("**/stream", repeat_clicks)
            visit(tab, url + "/inject", "Inject a fault")
            for kind in ("straggler", "corruption"):
                tab.get_by_role("button", name=kind).click()
                expect(tab.get_by_text(f"You asked for: {kind}")).to_be_visible()
            eventually(lambda: "corruption" in log.read_text().partition("njected")[2], _PATIENCE_S)
            eventually(lambda: "RESOLVED  pause_storm" in log.read_text(), _PATIENCE_S)
            expect(tab.get_by_role("heading", name="Recently resolved")).to_be_visible()
            screenshot(tab, "injected")
            tab.goto("data:,")
        finally:
            demo.send_signal(signal.SIGINT)
    asked = [
        line.split()[:2] for line in log.read_text().splitlines() if line.startswith(("Injected", "Could not inject"))
    ]
    assert asked == [["Injected", "straggler"], ["Injected", "corruption"]]

    with DashboardServer(store, 0) as server:
        visit(tab, server.url, "Overview")
        expect(tab.locator(".fs-top .fs-badge")).to_have_text("stopped")
        expect(banner(tab)).to_contain_text("The service has been stopped")
        expect(banner(tab)).not_to_contain_text("pause storm")
        screenshot(tab, "a stopped demo")
