"""`run --prometheus`, on a real Prometheus that scrapes simulated exporters."""

import json
import signal
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import polars as pl
import pytest

from fabricscope.ingest.collectors.prometheus_poll import PrometheusPoll
from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.model.schema import concat
from tests.alerts.harness import Hook, get
from tests.analytics import made_up
from tests.environment import CLI, free_port
from tests.readers.harness import SECOND, write
from tests.site.servers import exported, prometheus
from tests.waiting import eventually


class LiveCounters:
    """Counters that follow the wall clock. host0 storms from `began_s` to `ended_s`."""

    def __init__(self):
        self._start_s, self.began_s, self.ended_s = time.time(), float("inf"), float("inf")

    def page(self):
        now_s = time.time()
        stormed_s = max(0, min(now_s, self.ended_s) - self.began_s)
        for name, peer in made_up.PEERS.items():
            held_s, holding_s = (stormed_s * (end in made_up.STORM) for end in (name, peer))
            row = dict(zip(("device", "port"), name.split(":"), strict=True))
            row["tx_bytes"] = int((now_s - self._start_s - held_s) * 5e9)
            row["depth_bytes"] = 4_000_000 * (held_s > 0 and now_s < self.ended_s)
            yield from exported(row | {"pfc_rx_pause_ns": int(held_s * 1e9), "pfc_tx_pause_ns": int(holding_s * 1e9)})


@contextmanager
def exporter(fabric):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = "".join(f"{line}\n" for line in fabric.page()).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def scraped_times(url):
    query = 'node_ethtool_transmitted_prio3_bytes{node="host0"}[1h]'
    result = json.loads(get(f"{url}/api/v1/query?query={query}"))["data"]["result"]
    return [round(at * 1000) * 10**6 for series in result for at, _ in series["values"]]


@pytest.mark.slow
def test_a_storm_fires_and_resolves_once_across_a_kill_and_every_scrape_is_stored_once(tmp_path):
    fabric, store, links = LiveCounters(), tmp_path / "store", tmp_path / "links.csv"
    made_up.links().write_csv(links)
    with exporter(fabric) as target, closing(Hook()) as hook:
        scrapes = [{"job_name": "fabric", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}]
        with prometheus(tmp_path / "prometheus", config={"scrape_configs": scrapes}) as url:
            settings = {
                "readers": {"prometheus": {"poll_interval": "500ms", "delay": "1s"}},
                "alerts": {"receivers": {"hook": {"type": "webhook", "url": hook.url}}},
            }
            config = write(tmp_path, "config.yaml", settings)
            run = ["run", "--prometheus", url, "--topology", links, "--store", store, "--config", config]
            command = [*CLI, *map(str, run), "--metrics", "off"]
            with tethered(command, tmp_path / "first.log") as service:
                eventually(lambda: len(scraped_times(url)) > 5)
                fabric.began_s = time.time()
                eventually(hook.events)
                # A notice whose delivery is not yet on record would rightly be sent again.
                seen = len(scraped_times(url))
                eventually(lambda: len(scraped_times(url)) > seen + 2)
                service.send_signal(signal.SIGKILL)
            with tethered(command, tmp_path / "second.log"):
                restarted_ns = time.time_ns()
                eventually(lambda: Store.open(store).time_range("queues")[1] > restarted_ns + 2 * SECOND)
                fabric.ended_s = time.time()
                eventually(lambda: "resolved" in dict(hook.events()), 120)
            scraped = scraped_times(url)
    (incident,) = Store.open(store).incidents()
    assert (incident.kind, str(incident.root)) == ("pause_storm", "host0:p1")
    assert [event for event, _ in hook.events() if event != "updated"] == ["firing", "resolved"]
    stored = Store.open(store).read("queues").filter(device="host0")["ts_ns"].sort().to_list()
    assert stored == scraped[: len(stored)]
    assert stored[-1] > fabric.ended_s * SECOND


@pytest.mark.slow
def test_replicas_count_once_while_one_is_down_and_after_a_restart(tmp_path):
    def history(offset_s, gap):
        line = 'ifHCInOctets{{instance="leaf1",ifName="Et1"}} {}'
        return [(line.format(at), start_ns + at * SECOND) for at in range(offset_s, 1200, 15) if at not in gap]

    def poll_until(until_s):
        """As a service that has just started would, at that time."""
        behind = f"{time.time_ns() - start_ns - until_s * SECOND}ns"
        following = {"urls": urls, "delay": behind, "warm_up": f"{time.time_ns() - start_ns + SECOND}ns"}
        batches.extend(PrometheusPoll(ReaderSettings(prometheus=following), store).new_rows())

    start_ns, store, batches = (int(time.time()) - 1800) * SECOND, Store.create(tmp_path / "store"), []
    ports = sorted((free_port(), free_port()))
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with prometheus(tmp_path / "a", history=history(0, range(100, 200)), port=ports[0]):
        with prometheus(tmp_path / "b", history=history(6, ()), port=ports[1]):
            poll_until(307)
            poll_until(500)
        poll_until(900)
        with prometheus(tmp_path / "b", port=ports[1]):
            poll_until(1200)
    times = concat(batches)["ports"].select((pl.col("ts_ns").unique().sort() - start_ns) // SECOND).to_series()
    assert (times[0], times[-1] >= 1185) == (0, True)
    assert {after - before for before, after in pairwise(times)} <= set(range(14, 30))
