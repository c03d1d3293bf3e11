"""When a node is drained and put back, and when not. test_schedulers.py has the real schedulers."""

import time

import pytest

import fabricscope
from fabricscope.analytics.alerts import AlertSettings
from fabricscope.analytics.alerts.draining import drainer
from fabricscope.analytics.alerts.draining.schedulers import Node
from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.analytics.alerts.silences import Scope, Silences
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Episode, Remedy
from fabricscope.model.settings import validate
from fabricscope.model.units import HOUR
from tests.automation.draining import Rig, fault


class Scheduler:
    """It has every node whose name starts with gpu."""

    def __init__(self):
        self.out, self.asked, self.loses_answers = {}, [], False

    def node(self, name):
        self.asked.append(name)
        return Node(name, self.out.get(name)) if name.startswith("gpu") and "." not in name else None

    def drain(self, node, reason):
        self.out[node.name] = reason
        if self.loses_answers:
            raise DeliveryError("timed out")

    def resume(self, node):
        del self.out[node.name]


@pytest.fixture
def scheduler():
    return Scheduler()


@pytest.fixture
def rig(tmp_path, scheduler, monkeypatch):
    monkeypatch.setattr(drainer, "CHECK_EVERY_S", 0)
    return Rig(Store.create(tmp_path / "store"), lambda _: scheduler)


def test_it_only_says_what_it_would_do_until_it_is_told_to_act(rig, scheduler):
    assert AlertSettings().drain is None
    rig.restart(act=AlertSettings(drain={"scheduler": "slurm", "kinds": ["hang"]}).drain.act)
    rig.step(fault("gpu01.example.com", "a"))
    rig.step()
    assert (scheduler.out, rig.notes("a")) == ({}, ["Would drain gpu01, but alerts.drain.act is off."])
    rig.restart()
    rig.step()
    assert scheduler.out == {"gpu01": "fabricscope:incident:a"}
    assert rig.notes("a")[1].startswith("Drained gpu01 in slurm.")


def test_it_needs_a_named_kind_direct_evidence_and_a_fault_of_this_moment(rig, scheduler):
    rig.step(
        fault("gpu01", kind="slow_receiver"),
        fault("gpu02", direct=False),
        fault("gpu03", severity="info"),
        fault("gpu04", last_seen_ns=time.time_ns() - HOUR),
        fault("gpu05", resolved=True),
        fault("gpu06", episodes=[Episode(start_ns=1, end_ns=2)]),
        fault("gpu07", remedy=Remedy(action="drain_link", nodes=["gpu07"], direct=True)),
        fault("gpu08"),
    )
    assert list(scheduler.out) == ["gpu08"]


def test_a_backlog_drains_nothing_until_the_fault_shows_live(rig, scheduler):
    rig.log.set_catching_up(True)
    rig.step(fault("gpu01"), fault("gpu02"))
    rig.log.set_catching_up(False)
    rig.step()
    rig.restart()
    rig.step()
    assert not scheduler.out
    rig.step(fault("gpu02"))
    assert list(scheduler.out) == ["gpu02"]


def test_a_silence_an_acknowledgement_or_a_job_holds_it_back(rig, scheduler):
    silence = Silences(rig.store).add(Scope(device="gpu*2"), HOUR, "firmware")
    rig.restart(only_if_safe=True)
    rig.step(fault("gpu01"), fault("gpu02.example.com", "gpu02"))
    fabricscope.incidents(rig.store).ack("gpu02", by="night shift")
    Silences(rig.store).expire(silence.id)
    rig.step()
    assert not scheduler.out
    rig.restart()
    rig.step()
    assert list(scheduler.out) == ["gpu01"]
    assert rig.notes("gpu02") == [
        f"Did not drain gpu02.example.com: silence {silence.id} covers it.",
        "Did not drain gpu02.example.com: night shift has the incident in hand.",
    ]


def test_the_limits_outlast_a_restart_and_the_most_harmful_go_first(rig, scheduler, monkeypatch):
    rig.step(*(fault(f"gpu0{nth}", harm=nth) for nth in range(5)))
    rig.restart(max_drained=3)
    rig.step()
    assert list(scheduler.out) == ["gpu04", "gpu03"]
    monkeypatch.setattr(drainer, "HOUR", 0)
    rig.step()
    assert list(scheduler.out) == ["gpu04", "gpu03", "gpu02"]
    assert rig.notes("gpu00") == [
        "Did not drain gpu00: the limit of 2 nodes an hour has been reached.",
        "Did not drain gpu00: the limit of 3 drained nodes has been reached.",
    ]


def test_a_node_goes_back_only_when_all_its_incidents_are_closed_and_leaves_again_if_one_reopens(rig, scheduler):
    desk = fabricscope.incidents(rig.store)
    rig.step(first := fault("gpu01", "a"), fault("gpu01", "b"))
    rig.step(first.ended())
    desk.close("b", by="day shift")
    rig.restart()
    rig.step()
    assert list(scheduler.out) == ["gpu01"]
    desk.close("a", by="day shift")
    rig.step()
    assert not scheduler.out
    assert rig.notes("a")[-1] == "Put gpu01 back in service, as day shift closed the incident."
    rig.step(fault("gpu01", "a"))
    assert list(scheduler.out) == ["gpu01"]


def test_it_undoes_only_its_own_and_does_not_fight_a_person(rig, scheduler):
    rig.restart(resume_after="0s", max_per_hour=9)
    scheduler.out["gpu01"] = "bad fan"
    faults = [fault(f"gpu0{nth}") for nth in (1, 2, 3, 4)]
    rig.step(*faults)
    scheduler.out["gpu02"] = "RMA"
    del scheduler.out["gpu03"]
    rig.step(fault("gpu03"))
    rig.step()
    assert list(scheduler.out) == ["gpu01", "gpu02", "gpu04"]
    rig.step(*(one.ended() for one in faults))
    assert scheduler.out == {"gpu01": "bad fan", "gpu02": "RMA"}
    assert rig.notes("gpu01") == ["Did not drain gpu01: someone else has taken it out of service (bad fan)."]


def test_a_drain_whose_answer_was_lost_is_counted_and_recorded(rig, scheduler):
    scheduler.loses_answers = True
    with pytest.raises(DeliveryError):
        rig.step(*(fault(f"gpu0{nth}") for nth in range(4)))
    rig.restart()
    rig.step()
    assert list(scheduler.out) == ["gpu00", "gpu01"]
    assert [text.split()[0] for text in rig.notes("gpu00")] == ["Could", "Drained"]


def test_a_name_that_could_mean_more_than_one_node_never_reaches_the_scheduler(rig, scheduler):
    names = ["gpu[01-99]", "gpu01,gpu02", "gpu01 State=DOWN", "gpu01;true", "gpu01/../gpu02", "-a", "gpu01\n"]
    rig.step(*(fault(name, str(nth)) for nth, name in enumerate(names)))
    assert not scheduler.asked
    assert rig.notes("0") == ["Did not drain gpu[01-99]: slurm has no such node."]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"scheduler": "slurm"}, "drain.kinds"),
        ({"scheduler": "slurm", "kinds": ["storm"]}, "no kind 'storm'"),
        ({"scheduler": "kubernetes", "kinds": ["gpu_fault"]}, "needs the url"),
    ],
)
def test_settings_must_say_where_and_for_what(given, words):
    with pytest.raises(InputError, match=words):
        validate(AlertSettings, {"drain": given}, "config.yaml")
