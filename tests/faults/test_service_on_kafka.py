"""`fabricscope run` as a process of its own, on real Kafka, with a simulated pause storm."""

import json
import resource
import signal
import subprocess
from contextlib import ExitStack, closing

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from fabricmodel.schema import concat
from fabricmodel.tables import COLLECTIVES, PORTS, QUEUES
from fabricmodel.units import SECOND
from ingest.broker import LocalBroker
from ingest.store import Store
from ingest.transport.base import Partition
from ingest.transport.connect import connect
from ingest.wire import Publisher, Topics
from synth.scenario import load_scenario
from synth.simulation import Simulation
from tests.alerts.harness import Hook, alertmanager, get
from tests.environment import CLI, free_port, require
from tests.waiting import eventually


class Site:
    """A fabric that publishes to Kafka, and services that read it into one store."""

    def __init__(self, stack, folder, address, kafka_settings, receivers):
        self._stack, self._folder, self._address = stack, folder, address
        self.simulation, self.sent = Simulation(load_scenario("pause_storm"), seed=1), []
        self.transport = stack.enter_context(closing(connect(address)))
        self.publisher = stack.enter_context(closing(Publisher(self.transport, kafka_settings)))
        self.publisher.publish(self.simulation.static)
        self.store = Store.create(folder / "store")
        config = {
            "kafka": {"topic_prefix": kafka_settings.topic_prefix},
            "pipeline": {"commit_every": "500ms"},
            "alerts": {"receivers": receivers},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))

    def run(self, *flags, **options):
        self.metrics = f"127.0.0.1:{free_port()}"
        command = [*CLI, "run", "--kafka", self._address, "--store", "store", "--config", "config.yaml"]
        service = subprocess.Popen([*command, "--metrics", self.metrics, *flags], cwd=self._folder, **options)
        self._stack.callback(service.wait)
        self._stack.callback(service.kill)
        return service

    def advance(self, to_s):
        self.sent.append(self.simulation.advance(to_s * SECOND - self.simulation.elapsed_ns))
        return self.sent[-1]

    def stream(self, to_s):
        self.publisher.publish(self.advance(to_s))
        self.publisher.flush()

    def await_live(self):
        eventually(lambda: "fabricscope_catching_up 0" in (get(f"http://{self.metrics}/metrics") or ""))

    def alerting(self):
        return [one for one in self.store.incidents() if one.severity != "info"]

    def is_root(self, incident):
        (fault,) = self.simulation.truth
        ends = [(fault.device, fault.port), (fault.peer_device, fault.peer_port)]
        return incident.kind == "pause_storm" and (incident.root.device, incident.root.port) in ends


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_alertmanager_gets_one_firing_and_one_resolved_alert_for_a_storm(stack, tmp_path, kafka, kafka_settings):
    hook = stack.enter_context(closing(Hook()))
    url = stack.enter_context(alertmanager(tmp_path / "am", hook))
    site = Site(stack, tmp_path, kafka, kafka_settings, {"am": {"type": "alertmanager", "url": url}})
    service = site.run()
    site.stream(10)
    site.await_live()
    site.stream(26)
    eventually(lambda: hook.notifications("pager"))
    eventually(lambda: 'fabricscope_incidents_open{severity="page"} 1' in get(f"http://{site.metrics}/metrics"))
    site.stream(45)
    eventually(lambda: len(hook.notifications("pager")) > 1)
    service.terminate()
    assert service.wait() == 0

    (storm,) = site.alerting()
    assert site.is_root(storm)
    told = [(status, alert["labels"]["incident"]) for status, alert in hook.notifications("pager")]
    assert told == [("firing", storm.id), ("resolved", storm.id)]
    assert hook.notifications("pager")[0][1]["annotations"]["root"] == str(storm.root)
    assert not hook.notifications("chat")
    assert {alert["labels"]["alertname"] for alert in json.loads(get(f"{url}/api/v2/alerts"))} == {
        "FabricscopeHeartbeat"
    }


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux to limit another process's files")
def test_every_row_is_stored_once_and_the_incident_keeps_its_id_through_every_fault(stack, tmp_path, kafka_settings):
    require("java", "mvn")
    broker, hook = stack.enter_context(LocalBroker(0, tmp_path / "kafka")), stack.enter_context(closing(Hook()))
    site = Site(stack, tmp_path, broker.address, kafka_settings, {"hook": {"type": "webhook", "url": hook.url}})
    first = site.run()

    site.stream(5)
    poisoned = Partition(Topics(kafka_settings).of(QUEUES), 0)
    with closing(site.transport.producer()) as producer:
        for poison in (b"\x00not ours", b"FSCP\x09 from a later release"):
            producer.send(poisoned, poison)
        producer.flush()
    late = site.advance(6)
    site.stream(10)
    site.await_live()

    broker.stop()
    site.publisher.publish(site.advance(24))
    broker.start()
    site.publisher.flush()
    ((_, storm_id),) = eventually(hook.events)

    site.stream(26)
    first.kill()
    second = site.run(stderr=subprocess.PIPE, text=True)
    site.publisher.publish(late)
    site.publisher.publish(site.sent[-1])
    site.stream(28)
    site.await_live()

    # As on a full disk, a write stops part of the way through a file.
    resource.prlimit(second.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    site.stream(30)
    said = second.communicate(timeout=60)[1]
    assert second.returncode == 2
    assert "File too large" in said
    assert "Traceback" not in said

    third = site.run()
    site.await_live()
    third.send_signal(signal.SIGSTOP)
    site.stream(45)
    fourth = site.run("--until-idle", "2s")
    site.await_live()
    third.send_signal(signal.SIGCONT)
    assert (third.wait(60), fourth.wait(60)) == (2, 0)

    for table in (QUEUES, PORTS, COLLECTIVES):
        sent = table.merge_duplicates(concat(site.sent)[table.name])
        assert_frame_equal(site.store.read(table.name, columns=sent.columns), sent, check_row_order=False)
    rejects = site.store.read("rejects")
    assert rejects.filter(pl.col("source") == str(poisoned)).height == rejects.height == 2
    (storm,) = site.alerting()
    assert site.is_root(storm)
    assert (storm.id, storm.state) == (storm_id, "resolved")
    assert list(dict.fromkeys(hook.events())) == [("firing", storm_id), ("resolved", storm_id)]
