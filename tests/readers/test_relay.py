import json
import random
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

from fabricscope.config import Config
from fabricscope.ingest.collectors.gnmic_events import encode_events
from fabricscope.ingest.collectors.relay import Relay
from fabricscope.ingest.collectors.relay_peers import Cursor, cursor_name
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.kafka.base import Consumer, Partition
from fabricscope.ingest.kafka.connect import KafkaSettings, connect
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.errors import InputError
from fabricscope.model.schema import concat
from fabricscope.model.tables import TABLES
from fabricscope.service import Service
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation
from tests.readers.examples import inspector
from tests.readers.harness import SECOND, T0, octets, write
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
def relaying(transport, tmp_path, member="one", scraping=True, **settings):
    relay = Relay(transport, KafkaSettings(), ReaderSettings(**settings), Store.create(tmp_path / "store"), member)
    relay.scrape(scraping)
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


def test_a_servers_port_goes_to_the_nic_that_devices_gives_it(log, tmp_path, published):
    cable = {"a_device": "adapter7", "a_port": "ens1f0", "b_device": "leaf1", "b_port": "p1"}
    store = Store.create(tmp_path / "store")
    for name, row in (("links", cable), ("devices", {"device": "adapter7", "node": "gpu01"})):
        store.upsert(name, TABLES[name].complete(pl.DataFrame([row])))
    produce(log, "telemetry", 1, [(0, octets(1, port="ens1f0", source="gpu01"))])
    drain(log, tmp_path)
    assert concat(published)["ports"]["device", "port"].rows() == [("adapter7", "ens1f0")]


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


def sent_bytes(published, **where):
    return [
        value for batch in published if "ports" in batch for value in batch["ports"].filter(True, **where)["tx_bytes"]
    ]


def test_services_on_two_stores_each_read_the_whole_topic(log, tmp_path, published):
    produce(log, "telemetry", 2, [])
    with (
        relaying(log, tmp_path / "a", topics=["telemetry"]) as one,
        relaying(log, tmp_path / "b", "two", topics=["telemetry"]) as two,
    ):
        eventually(lambda: one.idle and two.idle)
        produce(log, "telemetry", 2, [(n, octets(n, T0 + n)) for n in range(2)])
        eventually(lambda: sorted(sent_bytes(published)) == [0, 0, 1, 1])


def test_partitions_move_between_relays_and_nothing_is_lost_or_made_up(log, tmp_path, published):
    """Each of a switch's ports has its own partition. One that has moved away has not stopped changing."""
    settings = {"topics": ["telemetry"], "unchanged_after": "1s"}

    def poll(seconds):
        ports = [(port, n) for n in seconds for port in range(2)]
        produce(log, "telemetry", 2, [(port, octets(n, T0 + n * SECOND, f"p{port}")) for port, n in ports])
        eventually(lambda: all(set(sent_bytes(published, port=f"p{port}")) >= set(seconds) for port in range(2)))

    produce(log, "telemetry", 2, [])
    with relaying(log, tmp_path, **settings) as one:
        poll([0])
        eventually(lambda: one.idle)
        with relaying(log, tmp_path, "two", **settings) as two:
            # A poll that began before the move would still read both.
            eventually(lambda: [len(relay._sources) for relay in (one, two)] == [1, 1])
            poll(range(1, 6))
        poll([6])
    rows = concat(published)["ports"].select("port", (pl.col("ts_ns") - T0) // SECOND, "tx_bytes").unique().rows()
    assert sorted(rows) == [(f"p{port}", n, n) for port in range(2) for n in range(7)]


class SharedBacklog:
    """Two relays, a partition each. Partition 0 gives all that it has, and partition 1 ten messages at a time.

    `stalls(number)` says whether that partition's relay stands still. It counts turns, and never reads a clock.
    """

    def __init__(self, log, tmp_path, monkeypatch):
        self.log, self.tmp_path, self.monkeypatch = log, tmp_path, monkeypatch
        self.turns, self.store = [0, 0], Store.create(tmp_path / "store")

    def said(self, number):
        return self.store.load(cursor_name(Partition("telemetry", number)), Cursor) or Cursor(topic_id="", offset=0)

    def run(self, stalls):
        poll, shared = Consumer.poll, threading.Event()

        def unevenly(consumer, timeout_s):
            if not shared.wait(timeout_s):
                return {}
            (mine,) = consumer.assignment()[1]
            eventually(lambda: not stalls(mine.number))
            polled = poll(consumer, 0.005)
            self.turns[mine.number] += 1
            if polled and mine.number:
                polled[mine] = polled[mine][:10]
                consumer.seek(mine, polled[mine][-1].offset + 1)
            return polled

        self.monkeypatch.setattr(Consumer, "poll", unevenly)
        self.monkeypatch.setattr("fabricscope.ingest.collectors.relay_peers._STEP_ROWS", 20)
        produce(self.log, "telemetry", 2, [(n % 2, octets(n, T0 + n * SECOND, f"p{n % 2}")) for n in range(200)])
        with (
            relaying(self.log, self.tmp_path, topics=["telemetry"]) as one,
            relaying(self.log, self.tmp_path, "two", topics=["telemetry"]) as two,
        ):
            eventually(lambda: [len(relay._sources) for relay in (one, two)] == [1, 1])
            shared.set()
            eventually(lambda: one.check() or two.check() or (one.idle and two.idle))
            # Then nothing is held for anybody.
            eventually(lambda: one.through_ns == two.through_ns == AFTER_ALL)
            shared.clear()
        assert [(self.said(n).behind, self.said(n).held_ns) for n in range(2)] == [(False, AFTER_ALL)] * 2


@pytest.fixture
def backlog(log, tmp_path, monkeypatch):
    return SharedBacklog(log, tmp_path, monkeypatch)


def assert_in_step(published):
    """Two polls of the slow partition span 40 values."""
    values = sent_bytes(published)
    assert sorted(values) == list(range(200))
    assert (pl.Series(values).cum_max() - pl.Series(values)).max() < 45


def test_relays_that_share_a_backlog_wait_for_the_slowest(backlog, published):
    backlog.run(lambda number: False)
    assert_in_step(published)


def test_a_relay_that_has_read_everything_and_stalls_is_waited_for(backlog, published):
    def stalls(number):
        read_all = backlog.said(0).time_ns > T0
        return not read_all if number else read_all and backlog.turns[1] < 20

    backlog.run(stalls)
    assert_in_step(published)


def test_a_relay_that_starts_late_does_not_overtake_the_polls_that_another_holds(backlog, published):
    def stalls(number):
        filled_up = backlog.turns[1] >= 12
        return filled_up and backlog.turns[0] < 5 if number else not filled_up

    backlog.run(stalls)
    assert_in_step(published)


def test_a_cursor_saved_by_an_earlier_release_is_taken_up(log, tmp_path, published):
    produce(log, "telemetry", 1, [(0, octets(n, T0 + n)) for n in range(3)])
    Store.create(tmp_path / "store")
    old = {"topic_id": log.topic_id("telemetry"), "offset": 2, "time_ns": T0, "behind": True, "saved_ns": T0}
    write(tmp_path, "store/state/relay-telemetry-0.json", old)
    drain(log, tmp_path)
    assert sent_bytes(published) == [2]


@pytest.mark.parametrize("running", [False, True])
def test_messages_lost_to_retention_are_listed_in_rejects(log, tmp_path, published, running):
    def lose_two_of_three():
        with closing(sqlite3.connect(next((tmp_path / "log").glob("*.sqlite*")).with_suffix(".sqlite"))) as sql, sql:
            row = ("telemetry", 0, 3, time.time_ns(), None, json.dumps(octets(3, T0 + 3)).encode())
            sql.execute("INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?)", row)
            sql.execute("UPDATE partitions SET oldest = 3, next = 4 WHERE topic = 'telemetry'")

    produce(log, "telemetry", 1, [(0, octets(0))])
    with relaying(log, tmp_path, topics=["telemetry"]) as relay:
        eventually(lambda: relay.idle)
        if running:
            lose_two_of_three()
            eventually(lambda: 3 in sent_bytes(published))
    if not running:
        lose_two_of_three()
    drain(log, tmp_path)
    assert sent_bytes(published) == [0, 3]
    assert concat(published)["rejects"].select("source", "position", "reason").rows() == [
        ("telemetry[0]", "offsets 1 to 2", "2 messages expired before they were read")
    ]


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
        complaints = ("answered 302", "message_bytes")
        try:
            with (
                relaying(log, tmp_path, scrape=targets, scrape_interval="100ms", limits={"message_bytes": 5000}),
                relaying(log, tmp_path, "standby", scraping=False, scrape=[{"url": f"{base}/twice"}]),
            ):
                eventually(lambda: len(published) >= 3 and all(text in caplog.text for text in complaints))
        finally:
            server.shutdown()
    rows = concat(published)["queues"]
    assert set(rows.select("device", "port", "queue").rows()) == {("gpu1", "ens1", 3)}
    assert rows["ts_ns"].n_unique() == rows["pfc_tx_frames"].n_unique() == rows.height
    assert not {"/elsewhere", "/twice"} & set(server.asked)
    assert [caplog.text.count(text) for text in (*complaints, "hunter2")] == [1, 1, 0]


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
