"""A part that relapses reopens its incident under the same id, and that must be heard again."""

import pytest

from fabricscope.model.incident import Episode
from fabricscope.model.units import MINUTE, SECOND
from tests.alerts.harness import T0, alertmanager, incident
from tests.alerts.test_alertmanager import firing, statuses
from tests.waiting import eventually

FIRST, BACK_NS, OVER_NS = Episode(start_ns=T0, end_ns=T0 + 5 * SECOND), T0 + 9 * MINUTE, T0 + 10 * MINUTE
EPISODES = [
    incident(),
    incident(resolved=True),
    incident(relapses=1, episodes=(FIRST, Episode(start_ns=BACK_NS))),
    incident(resolved=True, end_ns=OVER_NS, relapses=1, episodes=(FIRST, Episode(start_ns=BACK_NS, end_ns=OVER_NS))),
]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_webhook_hears_of_each_episode(service, hook, restarts):
    receivers = {"hook": {"type": "webhook", "url": hook.url}}
    service.start(receivers)
    for count, revision in enumerate(EPISODES, 1):
        service.record(revision)
        eventually(lambda count=count: len(hook.events()) == count)
        if restarts:
            service.start(receivers)
    service.stop()
    assert hook.events() == [("firing", "a"), ("resolved", "a")] * 2
    assert not any(body["missed"] for body in hook.bodies)


def test_a_receiver_that_was_down_is_never_told_that_an_incident_which_has_reopened_is_over(service, hook):
    receivers = {"hook": {"type": "webhook", "url": hook.url}}
    service.start(receivers)
    service.record(EPISODES[0])
    service.stop()
    service.record(*EPISODES[1:3])
    service.start(receivers)
    service.stop()
    assert hook.events() == [("firing", "a")]


def test_alertmanager_pages_again(service, hook, tmp_path):
    with alertmanager(tmp_path / "am", hook) as url:
        service.start({"am": {"type": "alertmanager", "url": url}})
        for count, revision in enumerate(EPISODES, 1):
            service.record(revision)
            eventually(lambda count=count: len(statuses(hook, "pager")) == count)
        assert (statuses(hook, "pager"), firing(url)) == (["firing", "resolved"] * 2, [])
        service.stop()
    assert [alert["annotations"]["status"] for _, alert in hook.notifications("pager")[2:]] == [
        "Open, and back since 2020-09-13 12:35:40 UTC",
        "Resolved after 2 episodes in 10 min",
    ]
