import json
import random
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

from fabricmodel.errors import InputError
from fabricmodel.schema import concat
from fabricmodel.tables import TABLES
from fabricscope.config import Config
from fabricscope.service import Service
from ingest.gnmic_events import encode_events
from ingest.readers import ReaderSettings
from ingest.relay import Relay
from ingest.store import Store
from ingest.transport.base import Partition
from ingest.transport.connect import KafkaSettings, connect
from ingest.wire import Publisher
from synth.scenario import load_scenario
from synth.simulation import Simulation
from tests.readers.examples import inspector
from tests.readers.harness import SECOND, T0, octets
from tests.waiting import eventually


@pytest.fixture
def log(tmp_path):
    with closing(connect(f"file:{tmp_path / 'log'}")) as transport:
        yield transport


@pytest.fixture
def published(monkeypatch):
    """The batches that relays publish, in order."""
    batches, publish = [], Publisher.publish
    monkeypatch.setattr(Publisher, "publish", lambda self, batch: (publish(self, batch), batches.append(batch)))
    return batches


def produce(transport, topic, partitions, messages):
    """Messages are (partition, value)."""
    transport.ensure_topics({topic: partitions})
    with closing(transport.producer()) as producer:
        for number, value in messages:
            producer.send(Partition(topic, number), value if isinstance(value, bytes) else json.dumps(value).encode())
        producer.flush()


@contextmanager
def relaying(transport, tmp_path, **settings):
    relay = Relay(transport, KafkaSettings(), ReaderSettings(**settings), Store.create(tmp_path / "store"), "one")
    relay.start()
    with closing(relay):
        yield relay
    relay.check()


def drain(transport, tmp_path):
    with relaying(transport, tmp_path, topics=["telemetry"]) as relay:
        eventually(lambda: relay.check() or relay.idle)


def test_every_streamed_format_shares_a_topic_with_bad_messages(log, tmp_path, published):
    messages = [
        [octets(1)],
        b"\x0a\xff protobuf",
        f"if,source=b,name=p in_octets=2i {T0}\nif,source=c,name=p in_octets=3i {T0}".encode(),
        {"timestamp": 1767225600, "src": "a", "dst": "b", "rtt_ns": "1,500"},
        b'{"name": "cut',
        inspector(1, 5),
    ]
    produce(log, "telemetry", 1, [(0, message) for message in messages])
    drain(log, tmp_path)
    rows = concat(published)
    assert rows["ports"]["device"].to_list() == ["leaf1", "b", "c"]
    assert rows["probes"].row(0) == (T0, "a", "b", 1500)
    assert rows["collectives"].select("job", "rank", "host").row(0) == ("job/0xa", 1, "gpu1")
    assert rows["rejects"].select("source", "position").rows() == [("telemetry[0]", "1"), ("telemetry[0]", "4")]


def test_a_restart_carries_on_from_the_saved_offsets(log, tmp_path, published):
    for value in (1, 2):
        produce(log, "telemetry", 2, [(value % 2, octets(value, T0 + value))])
        drain(log, tmp_path)
    assert concat(published)["ports"]["tx_bytes"].to_list() == [1, 2]


def test_a_backlog_comes_out_in_time_order_however_its_partitions_are_fetched(log, tmp_path, published, monkeypatch):
    consumer = type(log.consumer(["x"], "probe", "probe"))
    poll = consumer.poll

    def unevenly(self, timeout_s):
        """Partition 0 gives 40 messages for every 5 of partition 1."""
        polled = {each: messages[: 5 if each.number else 40] for each, messages in poll(self, timeout_s).items()}
        for each, messages in polled.items():
            self.seek(each, messages[-1].offset + 1)
        return polled

    monkeypatch.setattr(consumer, "poll", unevenly)
    produce(log, "telemetry", 2, [(n % 2, octets(n, T0 + n * SECOND)) for n in range(200)])
    drain(log, tmp_path)
    values = pl.concat(batch["ports"].sort("ts_ns") for batch in published if "ports" in batch)["tx_bytes"]
    assert sorted(values) == list(range(200))
    assert (values.cum_max() - values).max() < 10


def test_a_busy_switch_with_a_slow_clock_does_not_hold_the_others_back(log, tmp_path, published, monkeypatch):
    consumer, slow = type(log.consumer(["x"], "probe", "probe")), (0, octets(1, T0 - 86400 * SECOND, source="slow"))
    end_offsets = consumer.end_offsets
    monkeypatch.setattr(consumer, "end_offsets", lambda self: produce(log, "telemetry", 2, [slow]) or end_offsets(self))
    produce(log, "telemetry", 2, [slow, (1, octets(1))])
    with relaying(log, tmp_path, topics=["telemetry"]):
        eventually(lambda: any("leaf1" in batch["ports"]["device"] for batch in published if "ports" in batch))


def test_our_own_topics_are_refused(log, tmp_path):
    with pytest.raises(InputError, match="own topic"), relaying(log, tmp_path, topics=["fabricscope.queues"]):
        pass


class Exporter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        page = f'node_ethtool_transmitted_prio3_pause{{device="ens1"}} {len(self.server.asked)}\n'
        body = (page * (1000 if self.path == "/large" else 1)).encode()
        self.send_response(302 if self.path.startswith("/moved") else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_exporters_are_scraped_and_a_bad_one_stops_no_other(log, tmp_path, published, caplog):
    with ThreadingHTTPServer(("127.0.0.1", 0), Exporter) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        base = f"http://127.0.0.1:{server.server_port}"
        targets = [{"url": f"{base}/moved?token=hunter2"}, {"url": f"{base}/large"}, {"url": base, "device": "gpu1"}]
        try:
            with relaying(log, tmp_path, scrape=targets, scrape_interval="100ms", limits={"message_bytes": 5000}):
                eventually(lambda: len(published) >= 3)
        finally:
            server.shutdown()
    rows = concat(published)["queues"]
    assert set(rows.select("device", "port", "queue").rows()) == {("gpu1", "ens1", 3)}
    assert rows["ts_ns"].n_unique() == rows["pfc_tx_frames"].n_unique() == rows.height
    assert "/elsewhere" not in server.asked
    assert [caplog.text.count(text) for text in ("answered 302", "message_bytes", "hunter2")] == [1, 1, 0]


def test_a_simulated_storm_as_unkeyed_gnmic_events_through_kafka(kafka, kafka_settings, tmp_path):
    simulation = Simulation(load_scenario("pause_storm"), seed=1, epoch_ns=T0)
    batch = simulation.advance(25 * SECOND)
    messages, rest = encode_events({"queues": batch["queues"]})
    topic, rng, store = f"{kafka_settings.topic_prefix}-gnmic", random.Random(0), Store.create(tmp_path / "store")
    with closing(connect(kafka, kafka_settings)) as transport:
        with closing(Publisher(transport, kafka_settings)) as publisher:
            publisher.publish(simulation.static | rest)
            publisher.flush()
        produce(transport, topic, 3, [(rng.randrange(3), message) for _, message in messages])
        config = Config(kafka=kafka_settings, readers=ReaderSettings(topics=[topic]))
        Service(config, store, transport).run(threading.Event(), lambda: SECOND)
    keys = TABLES["queues"].keys
    assert (
        store.read("queues")
        .sort(keys)
        .select(*keys, "tx_bytes")
        .equals(batch["queues"].sort(keys).select(*keys, "tx_bytes"))
    )
    (truth,) = simulation.truth
    (incident,) = [one for one in store.incidents() if one.severity != "info"]
    assert (incident.kind, incident.root.device in (truth.device, truth.peer_device)) == ("pause_storm", True)
