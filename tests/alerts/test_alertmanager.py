"""Against the real Alertmanager, with the routes in deploy/. What counts is whom it notifies."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fabricscope.model.incident import Root
from fabricscope.model.units import DAY
from tests.alerts.harness import T0, alertmanager, get, incident
from tests.environment import free_port
from tests.waiting import eventually


def firing(url):
    alerts = json.loads(get(f"{url}/api/v2/alerts"))
    return [alert for alert in alerts if alert["labels"]["alertname"] == "FabricIncident"]


def statuses(hook, receiver):
    return [status for status, _ in hook.notifications(receiver)]


@pytest.mark.parametrize("onset", [T0, T0 + 20_000 * DAY], ids=["past", "future"])
def test_one_firing_and_one_resolved_whatever_the_event_time_and_later_revisions(service, hook, tmp_path, onset):
    times = {"start_ns": onset, "last_seen_ns": onset}
    revised = {**times, "kind": "slow_receiver", "severity": "warn", "root": Root(device="host7")}
    with alertmanager(tmp_path / "am", hook) as url:
        receivers = {"am": {"type": "alertmanager", "url": url}}
        service.start(receivers, labels={"cluster": "east"})
        service.record(incident(**times))
        eventually(lambda: statuses(hook, "pager"))
        service.record(incident(**revised))
        service.start(receivers, labels={"cluster": "renamed"})
        eventually(lambda: firing(url)[0]["annotations"]["title"] == "Slow receiver at host7")
        assert len(firing(url)) == 1
        service.record(incident(resolved=True, end_ns=onset, **revised))
        eventually(lambda: "resolved" in statuses(hook, "pager"))
        service.stop()
    assert (statuses(hook, "pager"), statuses(hook, "chat")) == (["firing", "resolved"], [])
    (_, first), (_, last) = hook.notifications("pager")
    own = {"incident": "a", "severity": "page", "kind": "pause_storm", "layer": "host"}
    place = {"device": "host6", "port": "p1"}
    assert first["labels"] == last["labels"] == {"alertname": "FabricIncident", "cluster": "east", **own, **place}
    assert abs(datetime.now(UTC) - datetime.fromisoformat(first["startsAt"])) < timedelta(minutes=10)


def test_an_escalation_reaches_the_pager_and_the_warning_resolves_only_with_it(service, hook, tmp_path):
    with alertmanager(tmp_path / "am", hook) as url:
        service.start({"am": {"type": "alertmanager", "url": f"{url}/api/v2/alerts"}})
        service.record(incident(severity="warn"))
        eventually(lambda: statuses(hook, "chat"))
        service.record(incident())
        eventually(lambda: statuses(hook, "pager"))
        states = {alert["labels"]["severity"]: alert["status"]["state"] for alert in firing(url)}
        assert states == {"warn": "suppressed", "page": "active"}
        assert statuses(hook, "chat") == ["firing"]
        service.record(incident(resolved=True))
        eventually(lambda: statuses(hook, "pager") == ["firing", "resolved"] and not firing(url))
        service.stop()


def test_a_slow_receiver_that_becomes_a_storm_pages_again_and_leaves_no_stale_alert(service, hook, tmp_path):
    def kinds():
        return [alert["labels"]["kind"] for alert in firing(url)]

    with alertmanager(tmp_path / "am", hook) as url:
        service.start({"am": {"type": "alertmanager", "url": url}})
        service.record(incident(kind="slow_receiver"))
        eventually(lambda: statuses(hook, "pager"))
        service.record(incident())
        eventually(lambda: kinds() == ["pause_storm"])
        eventually(lambda: any(alert["labels"]["kind"] == "pause_storm" for _, alert in hook.notifications("pager")))
        assert {body["status"] for body in hook.bodies if body["receiver"] == "pager"} == {"firing"}
        service.record(incident(resolved=True))
        eventually(lambda: not kinds())
        service.stop()


def test_an_outage_of_alertmanager_loses_nothing_and_a_dead_service_ends_the_heartbeat(service, hook, tmp_path):
    port = free_port()
    service.start({"am": {"type": "alertmanager", "url": f"http://127.0.0.1:{port}"}}, repeat_interval="500ms")
    with alertmanager(tmp_path / "first", hook, port):
        service.record(incident("lasting"))
        eventually(lambda: statuses(hook, "pager") and statuses(hook, "dead-mans-switch"))
    service.record(incident("brief", severity="warn"))
    service.record(incident("brief", severity="warn", resolved=True))
    eventually(lambda: service.delivery("am").failures)
    with alertmanager(tmp_path / "second", hook, port) as url:
        eventually(lambda: statuses(hook, "chat") == ["firing", "resolved"])
        assert "before this alert could be delivered" in hook.notifications("chat")[0][1]["annotations"]["status"]
        service.stop()
        eventually(lambda: statuses(hook, "dead-mans-switch")[-1] == "resolved")
        assert [alert["labels"]["incident"] for alert in firing(url)] == ["lasting"]
