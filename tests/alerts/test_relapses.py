"""A part that relapses reopens its incident under the same id, and that must be heard again."""

import pytest

from tests.alerts.harness import alertmanager, incident
from tests.alerts.test_alertmanager import firing, statuses
from tests.waiting import eventually

EPISODES = [incident(), incident(resolved=True)] * 2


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
        for count, revision in enumerate(EPISODES[:3], 1):
            service.record(revision)
            eventually(lambda count=count: len(statuses(hook, "pager")) == count)
        assert (statuses(hook, "pager"), len(firing(url))) == (["firing", "resolved", "firing"], 1)
        service.stop()
