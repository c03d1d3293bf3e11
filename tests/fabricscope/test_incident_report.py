"""An incident in the terminal."""

import pytest

from fabricscope.cli.incident_report import Announcer, print_incident
from fabricscope.model.incident import Episode, JobImpact
from tests.sql.stores import at, storm


def printed(capsys, incident, show=print_incident):
    show(incident)
    return [line.strip() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("measured", "words"),
    [
        ({}, "slowdown and cost not measured"),
        ({"gpu_hours_lost": 0.0}, "stalled, 0 GPU-hours lost"),
        ({"slowdown": 1.5, "gpu_hours_lost": 2.0}, "up to 1.50x slower, 2 GPU-hours lost"),
    ],
)
def test_what_a_job_lost(capsys, measured, words):
    assert f"Job a (8 GPUs): {words}." in printed(capsys, storm(jobs=(JobImpact(job="a", gpus=8, **measured),)))


def test_only_an_open_incident_gives_orders(capsys):
    assert printed(capsys, storm())[-1] == "Next: Isolate host3."
    lines = printed(capsys, storm(state="resolved", end_ns=at(40)))
    assert lines[2] == "From 2026-01-01 00:00:20 UTC, for 20 s. It has ended."
    assert lines[-1] == "Advice while it was open: Isolate host3."


@pytest.mark.parametrize("show", [print_incident, Announcer()])
def test_of_many_episodes_the_first_and_the_latest_are_listed(capsys, show):
    episodes = tuple(Episode(start_ns=at(start), end_ns=at(start + 2)) for start in range(20, 60, 4))
    lines = printed(capsys, storm(state="resolved", end_ns=at(58), episodes=episodes, relapses=29), show)
    first, *latest = (f"2026-01-01 00:00:{start} UTC, for 2 s" for start in (20, *range(32, 60, 4)))
    assert lines[lines.index("30 episodes:") + 1 :][:9] == [first, "(22 not listed)", *latest]


def test_a_single_episode_is_not_listed(capsys):
    assert "episode" not in " ".join(printed(capsys, storm(episodes=(Episode(start_ns=at(20)),))))
