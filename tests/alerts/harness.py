"""A store to write incidents into, and servers on loopback to receive them."""

import json
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import yaml

from fabricscope.analytics.alerts import AlertSettings, Dispatcher
from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.incident import Incident, Root
from fabricscope.model.units import SECOND
from tests.environment import REPOSITORY, free_port, require
from tests.waiting import eventually

# Long ago, as in a replayed capture.
T0 = 1_600_000_000 * SECOND
CONFIGS = REPOSITORY / "deploy" / "prometheus"


def incident(id="a", resolved=False, **changes):
    fields = {
        "id": id,
        "kind": "pause_storm",
        "severity": "page",
        "layer": "host",
        "root": Root(device="host6", port="p1"),
        "start_ns": T0,
        "detected_ns": T0 + SECOND,
        "last_seen_ns": T0 + 5 * SECOND,
        "summary": "host6 takes nothing.",
        "action": "Shut leaf1:p3.",
    }
    ended = {"state": "resolved", "end_ns": T0 + 5 * SECOND} if resolved else {}
    return Incident(**{**fields, **ended, **changes})


class Service:
    """Does to a store and a dispatcher what the real service does."""

    def __init__(self, path):
        self.store, self.revision, self.dispatcher = Store.create(path), 0, None

    def start(self, receivers, transport=None, kafka_settings=None, catching_up=False, **settings):
        self.stop()
        settings = AlertSettings(receivers=receivers, **{"repeat_interval": "100ms", **settings})
        self.dispatcher = Dispatcher(Store.open(self.store.path), settings, transport, kafka_settings)
        self.dispatcher.set_catching_up(catching_up)
        self.dispatcher.start()

    def record(self, *incidents, at_ns=None):
        common = {"recorded_ns": at_ns or time.time_ns()}
        rows = [
            {**common, "revision": revision, "id": one.id, "state": one.state, "document": one.model_dump_json()}
            for revision, one in enumerate(incidents, self.revision + 1)
        ]
        self.revision += len(rows)
        self.store.tables[INCIDENT_LOG.name].append(pl.DataFrame(rows))
        if self.dispatcher:
            self.dispatcher.wake()

    def delivery(self, name):
        return next(one for one in self.dispatcher.deliveries() if one.receiver == name)

    def stop(self):
        """Everything that was owed to a working receiver has been delivered when this returns."""
        if self.dispatcher:
            self.dispatcher.close(wait_s=60)
            self.dispatcher = None


class Hook:
    """Keeps what it accepts. `answer` gives the status for a body."""

    def __init__(self):
        self.bodies, self.requests, self.answer, self.reply_headers = [], [], lambda body: 200, {}
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                hook.requests.append((self.path, self.headers, time.monotonic()))
                if (status := hook.answer(body)) == 200:
                    hook.bodies.append(body)
                self.send_response(status)
                for header in hook.reply_headers.items():
                    self.send_header(*header)
                self.end_headers()

            def do_GET(self):
                self.do_POST()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def events(self):
        return [(body["event"], body["incident"]["id"]) for body in self.bodies if "incident" in body]

    def notifications(self, receiver):
        """What Alertmanager routed to that receiver: the status and the alert."""
        return [
            (alert["status"], alert) for body in self.bodies if body["receiver"] == receiver for alert in body["alerts"]
        ]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=10) as reply:
            return reply.read().decode()
    except OSError:
        return None


@contextmanager
def alertmanager(folder, hook, port=None):
    """The real one with the shipped routes, sped up, and with every receiver pointed at `hook`. Gives its URL."""
    require("prometheus-alertmanager")
    config = yaml.safe_load((CONFIGS / "alertmanager.yml").read_text())
    config["route"].update(group_wait="10ms", group_interval="200ms")
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": hook.url}]
    folder.mkdir()
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{port or free_port()}"
    flags = [f"--config.file={folder}/config.yml", f"--storage.path={folder}", f"--web.listen-address={address}"]
    with tethered(["prometheus-alertmanager", *flags, "--cluster.listen-address="], folder / "log"):
        eventually(lambda: get(f"http://{address}/-/ready"))
        yield f"http://{address}"
