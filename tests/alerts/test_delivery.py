import base64
import json
import threading
import time
from contextlib import closing

import pytest

from fabricscope.analytics.alerts import AlertSettings, Dispatcher, dispatcher, outbox
from fabricscope.analytics.alerts.silences import Scope, Silences
from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Topics
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Evidence, JobImpact, Root, Victim
from fabricscope.model.settings import validate
from fabricscope.model.units import HOUR, MINUTE
from tests.alerts.harness import Hook, incident
from tests.environment import free_port
from tests.waiting import eventually


@pytest.fixture
def receivers(hook):
    return {"hook": {"type": "webhook", "url": hook.url}}


def told(hook, count):
    eventually(lambda: len(hook.events()) >= count)


def test_an_incident_fires_once_reports_changes_that_matter_and_resolves(service, hook, receivers):
    service.start(receivers, labels={"cluster": "east"})
    service.record(incident(severity="warn"), incident("quiet", severity="info"))
    told(hook, 1)
    service.record(incident(severity="warn", harm=9))
    service.record(incident())
    told(hook, 2)
    service.record(incident(root=Root(device="host7")))
    told(hook, 3)
    service.record(incident(resolved=True), incident("quiet", resolved=True, severity="info"))
    service.stop()
    assert hook.events() == [("firing", "a"), ("updated", "a"), ("updated", "a"), ("resolved", "a")]
    last = hook.bodies[-1]
    assert (last["version"], last["labels"], last["missed"], last["revision"]) == (1, {"cluster": "east"}, False, 6)
    link = {"url": "http://127.0.0.1:8501/incident?id=a"}
    assert last["incident"] == incident(resolved=True).model_dump(mode="json") | link


def test_a_restart_repeats_nothing_and_still_resolves(service, hook, receivers):
    service.start(receivers)
    service.record(incident())
    service.start(receivers, catching_up=True)
    service.record(incident(resolved=True))
    service.start(receivers)
    service.stop()
    assert hook.events() == [("firing", "a"), ("resolved", "a")]


def test_a_dead_receiver_loses_nothing_across_a_restart_and_hears_first_of_what_still_burns(service, hook, receivers):
    hook.answer = lambda _: 503
    service.start(receivers)
    service.record(incident("over"), incident("warning", severity="warn"), incident("burning"))
    eventually(lambda: service.delivery("hook").failures >= 3)
    assert service.delivery("hook")[1:3] == (3, 0)
    assert not service.delivery("hook").healthy
    service.start(receivers, catching_up=True)
    service.record(incident("over", resolved=True))
    service.stop()
    hook.answer = lambda _: 200
    service.start(receivers)
    told(hook, 3)
    assert hook.events() == [("firing", "burning"), ("firing", "warning"), ("resolved", "over")]
    assert hook.bodies[-1]["missed"]


def test_a_receiver_that_hangs_holds_up_no_other(service, hook, receivers):
    release = threading.Event()
    with closing(Hook()) as stuck:
        stuck.answer = lambda _: release.wait(60) and 200
        service.start({"stuck": {"type": "webhook", "url": stuck.url}, **receivers})
        service.record(incident())
        eventually(lambda: stuck.requests)
        service.record(incident("b"))
        told(hook, 2)
        assert not stuck.bodies
        release.set()
        service.stop()
        assert stuck.events() == hook.events()


def test_a_notice_that_is_refused_holds_up_no_other_and_stays_owed(service, hook, receivers):
    hook.answer = lambda body: 400 if body["incident"]["id"] == "a" else 200
    service.start(receivers)
    service.record(incident("a"), incident("b"))
    eventually(lambda: hook.events() and not service.delivery("hook").healthy)
    hook.answer = lambda _: 200
    eventually(lambda: service.delivery("hook").healthy)
    assert hook.events() == [("firing", "b"), ("firing", "a")]


def test_retries_back_off_and_respect_retry_after(service, hook, receivers):
    def answer(_):
        hook.reply_headers = {"Retry-After": "1"} if len(hook.requests) == 5 else {}
        return 429 if len(hook.requests) <= 5 else 200

    hook.answer = answer
    service.start(receivers)
    service.record(incident())
    told(hook, 1)
    times = [at for *_, at in hook.requests]
    assert times[4] - times[3] >= 0.08
    assert times[5] - times[4] >= 1


def test_history_pages_nobody_but_what_is_still_open_afterwards_does(service, hook, receivers):
    service.start(receivers, catching_up=True)
    service.record(incident("history"), incident("current"))
    service.start(receivers, catching_up=True)
    service.record(incident("history", resolved=True))
    service.start(receivers, catching_up=True)
    assert not hook.bodies
    service.dispatcher.set_catching_up(False)
    service.stop()
    assert hook.events() == [("firing", "current")]


def test_an_escalation_that_is_over_by_the_end_of_catching_up_is_history_too(service, hook, receivers):
    receivers["hook"]["min_severity"] = "page"
    service.start(receivers)
    service.record(incident(severity="warn"))
    service.dispatcher.set_catching_up(True)
    service.record(incident(), incident(resolved=True))
    service.dispatcher.set_catching_up(False)
    service.stop()
    assert not hook.requests


def test_a_service_that_never_catches_up_still_pages(service, hook, receivers, monkeypatch):
    monkeypatch.setattr(outbox, "HOLD_S", 0.1)
    service.start(receivers, catching_up=True)
    service.record(incident())
    assert eventually(hook.events) == [("firing", "a")]


def test_a_new_receiver_hears_only_of_what_is_open(service, hook, receivers):
    service.record(incident("old"), incident("open"), incident("old", resolved=True))
    service.start(receivers)
    service.stop()
    assert hook.events() == [("firing", "open")]


def test_a_silence_mutes_and_an_incident_that_outlives_it_alerts(service, hook, receivers):
    silences = Silences(service.store)
    service.start(receivers)
    service.record(incident("before"))
    told(hook, 1)
    silence = silences.add(Scope(device="host6"), HOUR, "new NIC")
    service.record(incident("within"), incident("outlives"))
    told(hook, 2)
    service.record(incident("within", resolved=True), incident("before", resolved=True))
    service.start(receivers)
    assert hook.events() == [("firing", "before"), ("silenced", "before")]
    assert hook.bodies[1]["silence"] == silence.id
    silences.expire(silence.id)
    service.stop()
    assert hook.events()[2:] == [("firing", "outlives")]


def test_what_began_and_ended_in_a_past_silence_is_not_delivered_late(service, hook, receivers):
    past = {"all": True, "start": "2021-01-01T00:00Z", "end": "2021-01-01T02:00Z", "reason": "upgrade"}
    service.start(receivers, silences=[past])
    service.stop()
    start = Silences(service.store).all()[0].start_ns
    service.record(incident("within"), incident("within", resolved=True), incident("longer"), at_ns=start + MINUTE)
    service.record(incident("longer", resolved=True), at_ns=start + 3 * HOUR)
    service.start(receivers, silences=[past])
    service.stop()
    assert hook.events() == [("resolved", "longer")]


def test_a_full_disk_does_not_stop_a_page(service, hook, receivers, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    service.start(receivers)
    monkeypatch.setattr(Store, "save", full)
    service.record(incident())
    service.stop()
    assert hook.events() == [("firing", "a")]


def test_silences_that_cannot_be_read_do_not_stop_a_page(service, hook, receivers):
    Silences(service.store).add(Scope(all=True), HOUR, "upgrade")
    for file in service.store.path.glob("silences/*.parquet"):
        file.write_bytes(b"damaged")
    service.start(receivers)
    service.record(incident())
    service.stop()
    assert hook.events() == [("firing", "a")]


def test_the_heartbeat_stops_when_the_pipeline_does(service, hook, receivers, monkeypatch):
    service.start({"hook": {**receivers["hook"], "heartbeat": True}})
    eventually(lambda: len(hook.bodies) >= 2)
    assert {body["event"] for body in hook.bodies} == {"heartbeat"}
    monkeypatch.setattr(dispatcher, "STALLED_S", 0)
    service.record(incident())
    told(hook, 1)
    service.record(incident(resolved=True))
    told(hook, 2)
    seen = len(hook.bodies)
    time.sleep(0.3)
    assert len(hook.bodies) == seen


def test_slack_gets_words_in_which_names_stay_text(service, hook):
    service.start({"chat": {"type": "slack", "url": hook.url}})
    storm = {
        "root": Root(device="<!channel>", port="p1"),
        "jobs": [JobImpact(job="llm", gpus=2048, slowdown=1.5, gpu_hours_lost=12.5)],
        "evidence": [Evidence(what="paused", value=0.98, unit="fraction", normal=0.001)],
    }
    service.record(incident(**storm))
    eventually(lambda: hook.bodies)
    service.record(incident(resolved=True, **storm))
    service.stop()
    assert [body["text"].splitlines() for body in hook.bodies] == [
        [
            "[PAGE] Pause storm at &lt;!channel&gt;:p1",
            "host6 takes nothing.",
            "Onset: 2020-09-13 12:26:40 UTC",
            "Jobs: llm (2,048 GPUs, 1.50x step time)",
            "GPU-hours lost: 12.5",
            "Evidence: paused: 98% (normally 0.1%)",
            "Next: Shut leaf1:p3.",
            "Incident a",
            "http://127.0.0.1:8501/incident?id=a",
        ],
        [
            "[RESOLVED] Pause storm at &lt;!channel&gt;:p1",
            "Resolved after 5 s",
            "Incident a",
            "http://127.0.0.1:8501/incident?id=a",
        ],
    ]


def test_slack_advises_nothing_for_an_incident_that_ended_before_it_was_told(service, hook):
    receivers, hook.answer = {"chat": {"type": "slack", "url": hook.url}}, lambda _: 503
    service.start(receivers)
    service.record(incident(), incident(resolved=True))
    service.stop()
    hook.answer = lambda _: 200
    service.start(receivers)
    eventually(lambda: hook.bodies)
    text = hook.bodies[-1]["text"]
    assert "before this alert could be delivered\nhost6 takes nothing." in text
    assert "Next:" not in text


def test_secrets_are_used_and_reach_neither_the_log_nor_the_store(service, hook, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOOK", f"{hook.url}/s3cret")
    monkeypatch.setenv("DEAD", f"http://127.0.0.1:{free_port()}/s3cret")
    (token := tmp_path / "token").write_text("s3cret\n")
    hook.answer, hook.reply_headers = lambda _: 302, {"Location": "/elsewhere"}
    receivers = {
        "bearer": {"type": "webhook", "url": {"env": "HOOK"}, "bearer_token": {"file": token}},
        "basic": {"type": "webhook", "url": {"env": "HOOK"}, "username": "me", "password": {"file": token}},
        "dead": {"type": "slack", "url": {"env": "DEAD"}},
    }
    service.start(receivers)
    service.record(incident())
    eventually(lambda: all(delivery.failures for delivery in service.dispatcher.deliveries()))
    service.stop()
    assert {(path, headers["Authorization"]) for path, headers, _ in hook.requests} == {
        ("/s3cret", "Bearer s3cret"),
        ("/s3cret", "Basic " + base64.b64encode(b"me:s3cret").decode()),
    }
    assert "alerts to basic are waiting, and will be retried: it answered 302 Found" in caplog.text
    assert "alerts to dead are waiting, and will be retried: Connection refused" in caplog.text
    assert "s3cret" not in caplog.text + "".join(file.read_text() for file in service.store.path.glob("state/*"))


@pytest.mark.parametrize(
    ("receiver", "message"),
    [
        ({"url": "file:///s3cret"}, "receivers.x.url: expected a URL that starts with http"),
        ({"url": {"evn": "HOOK"}}, "receivers.x.url.evn: unknown key; did you mean env"),
        ({"url": "http://me:s3cret@127.0.0.1/"}, "keep credentials out of the URL"),
        ({"url": {"env": "UNSET_HOOK"}}, "alerts.receivers.x: the environment variable UNSET_HOOK"),
        ({"url": {"env": "TWO_LINES"}}, "starts with http"),
        ({"bearer_token": "s3cret"}, "bearer_token: say where the secret is kept"),
        ({"bearer_token": {"env": "TWO_LINES"}}, "one line"),
        ({"bearer_token": {"file": "absent"}}, "cannot read a secret from the file absent"),
        ({"username": "me"}, "both username and password"),
        ({"ca_file": "absent"}, "ca_file: cannot read absent"),
    ],
)
def test_a_bad_receiver_stops_the_start_without_showing_a_secret(service, receiver, message, monkeypatch):
    monkeypatch.setenv("TWO_LINES", "s3cret\nmore")
    config = {"receivers": {"x": {"type": "webhook", "url": "http://127.0.0.1/", **receiver}}}
    with pytest.raises(InputError, match=message) as error:
        Dispatcher(service.store, validate(AlertSettings, config, "config.yaml"))
    assert "s3cret" not in str(error.value)


def test_the_topic_gets_every_revision_once_in_order_however_many_victims(service, kafka, kafka_settings):
    victims = [Victim(device=f"leaf{number}", port="Ethernet1/1") for number in range(20_000)]
    service.record(incident(severity="info"))
    with closing(connect(kafka)) as transport:
        service.start({}, transport, kafka_settings, catching_up=True)
        service.record(incident(victims=victims))
        service.start({}, transport, kafka_settings)
        silence = Silences(service.store).add(Scope(all=True), HOUR, "upgrade")
        service.record(incident(resolved=True))
        service.stop()
        partition, messages = Partition(Topics(kafka_settings).incidents, 0), []
        with closing(transport.consumer([partition.topic], kafka_settings.consumer_group, "test")) as consumer:
            eventually(lambda: consumer.assignment()[1])
            consumer.seek(partition, 0)
            assert consumer.end_offsets() == {partition: 3}
            eventually(lambda: messages.extend(consumer.poll(0.1).get(partition, ())) or len(messages) == 3)
    found = [json.loads(message.value) for message in messages]
    assert [(one["revision"], one["catching_up"], one["silence"], one["victim_count"]) for one in found] == [
        (1, False, None, 0),
        (2, True, None, 20_000),
        (3, False, silence.id, 0),
    ]


def test_a_graver_kind_is_told_at_once_however_lately_the_last_update_was(service, hook, receivers):
    service.start(receivers, repeat_interval="1m")
    for count, changes in enumerate(({"kind": "slow_receiver", "severity": "warn"}, {"kind": "slow_receiver"}, {}), 1):
        service.record(incident(**changes))
        told(hook, count)
    service.record(incident(kind="slow_receiver"))
    service.stop()
    assert [body["incident"]["kind"] for body in hook.bodies] == ["slow_receiver", "slow_receiver", "pause_storm"]
