"""One service on real Kafka, through all that can go wrong around it."""

import json
import resource
import signal
import subprocess
import time
from contextlib import closing

import polars as pl
import pytest

from fabricscope.ingest.kafka.base import Partition, ReplacedError
from fabricscope.ingest.kafka.broker import LocalBroker
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.wire import Topics
from fabricscope.model.tables import QUEUES
from tests.alerts.harness import Hook, alertmanager, get
from tests.environment import require
from tests.faults.site import Site
from tests.waiting import eventually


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

    site.assert_stored_once()
    rejects = site.store.read("rejects")
    assert rejects.filter(pl.col("source") == str(poisoned)).height == rejects.height == 2
    (storm,) = site.alerting()
    assert site.is_root(storm)
    assert (storm.id, storm.state) == (storm_id, "resolved")
    assert list(dict.fromkeys(hook.events())) == [("firing", storm_id), ("resolved", storm_id)]


def test_a_member_that_took_its_predecessors_place_outlasts_a_restart_of_the_broker(stack, tmp_path):
    require("java", "mvn")
    broker = stack.enter_context(LocalBroker(0, tmp_path / "kafka"))
    transport = stack.enter_context(closing(connect(broker.address)))
    transport.ensure_topics({"topic": 1})
    first = stack.enter_context(closing(transport.join(["topic"], "group", "same")))
    eventually(lambda: first.assignment()[1])
    second = stack.enter_context(closing(transport.join(["topic"], "group", "same")))
    eventually(lambda: second.assignment()[1])
    second.report({Partition("topic", 0): 0})
    with pytest.raises(ReplacedError):
        eventually(lambda: not first.assignment())
    broker.stop()
    broker.start()
    # The first heartbeat or report that the broker answers can fence it.
    time.sleep(12)
    eventually(lambda: second.assignment()[1])
