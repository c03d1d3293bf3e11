import json
import time

import polars as pl
import pytest
from typer.testing import CliRunner

from fabricscope.analytics.alerts import AlertSettings
from fabricscope.analytics.alerts.silences import Scope, Silences
from fabricscope.cli.main import build_app
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Root
from fabricscope.model.settings import parse_yaml, validate
from fabricscope.model.units import HOUR, parse_time
from tests.alerts.harness import incident

LINKS = ["host0 p1 leaf1 p1", "host1 p1 leaf10 p1", "leaf1 p9 spine0 p1", "leaf10 p9 spine0 p2"]
DEVICES = {"device": ["host0", "leaf1", "leaf10"], "node": ["dgx0", None, None], "plane": [None, "0", "1"]}
INCIDENTS = {
    "leaf1": {"root": Root(device="leaf1")},
    "leaf1:p9": {"root": Root(device="leaf1", port="p9"), "kind": "link_down"},
    "leaf1:p1": {"root": Root(device="leaf1", port="p1")},
    "leaf10:p9": {"root": Root(device="leaf10", port="p9")},
    "spine0": {"root": Root(device="spine0")},
    "spine0:p1": {"root": Root(device="spine0", port="p1"), "kind": "link_down"},
    "spine0:p2": {"root": Root(device="spine0", port="p2")},
    "host0": {"root": Root(device="host0")},
    "host0:p1": {"root": Root(device="host0", port="p1")},
    "gpu": {"root": Root(device="host0", job="llm", ranks=(3,)), "layer": "compute"},
    "plane0": {"root": Root(plane="0")},
    "uncabled": {"root": Root(device="o'dd (1).x")},
    "untraced": {"root": Root()},
}


@pytest.fixture
def silences(service):
    ends = ["a_device", "a_port", "b_device", "b_port"]
    service.store.upsert("links", pl.DataFrame([link.split() for link in LINKS], schema=ends, orient="row"))
    service.store.upsert("devices", pl.DataFrame(DEVICES))
    return Silences(service.store)


@pytest.mark.parametrize(
    ("scope", "covered"),
    [
        ({"device": "leaf1"}, "leaf1 leaf1:p9 leaf1:p1 spine0:p1 host0 host0:p1"),
        ({"device": "leaf1", "port": "p9"}, "leaf1:p9 spine0:p1"),
        ({"device": "leaf1", "kind": "link_down"}, "leaf1:p9 spine0:p1"),
        ({"device": "leaf*", "port": "p9"}, "leaf1:p9 leaf10:p9 spine0:p1 spine0:p2"),
        ({"device": "dgx0"}, "leaf1:p1 host0 host0:p1 gpu"),
        ({"device": "o'dd (1).x"}, "uncabled"),
        ({"device": "leaf."}, ""),
        ({"plane": 0}, "leaf1 leaf1:p9 leaf1:p1 spine0:p1 host0 host0:p1 plane0"),
        ({"job": "l*"}, "gpu"),
        ({"incident": "untraced"}, "untraced"),
        ({"all": True}, " ".join(INCIDENTS)),
    ],
    ids=str,
)
def test_what_a_scope_covers(silences, scope, covered):
    silences.add(Scope(**scope), HOUR, "work")
    assert [
        name for name, fields in INCIDENTS.items() if silences.covering(incident(name, **fields))
    ] == covered.split()


def test_a_scheduled_silence_covers_only_its_window_and_other_processes_see_it(silences, service):
    reader, start = Silences(Store.open(service.store.path)), time.time_ns() + HOUR
    assert reader.all() == []
    silence = silences.add(Scope(all=True), HOUR, "work", start)
    times = [None, start - 1, start, start + HOUR - 1, start + HOUR]
    assert [reader.covering(incident(), at) for at in times] == [None, None, silence, silence, None]
    silences.expire(silence.id)
    assert reader.covering(incident(), start) is None


def planned(text):
    return validate(AlertSettings, parse_yaml(f"silences: [{text}]", "config.yaml"), "config.yaml").silences


def test_the_config_file_owns_its_silences(silences):
    window = planned("{device: leaf1, start: 2020-01-01 10:00:00+02:00, end: 2200-01-01, reason: rewiring}")
    by_hand = silences.add(Scope(job="llm"), HOUR, "test run")
    for _ in range(2):
        silences.plan(window)
    from_config, _ = silences.all()
    assert (from_config.scope, from_config.start_ns) == ("device=leaf1", parse_time("2020-01-01T08:00Z"))
    with pytest.raises(InputError, match="comes from the config file"):
        silences.expire(from_config.id)
    silences.plan([])
    assert [one for one in silences.all() if one.state() == "active"] == [by_hand]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{device: a, start: 2030-01-01, reason: r}", r"silences\[0\].end: Field required"),
        ("{device: a, start: 2030-01-02, end: 2030-01-01, reason: r}", "end must be after start"),
        ("{device: a, start: 2030-01-02, end: 9999-01-01, reason: r}", "between the years"),
        ("{start: 2030-01-01, end: 2030-01-02, reason: r}", "give at least one of"),
        ("{job: j, port: p1, start: 2030-01-01, end: 2030-01-02, reason: r}", "a port needs its device"),
    ],
)
def test_a_silence_must_have_a_scope_and_an_end(text, message):
    with pytest.raises(InputError, match=message):
        planned(text)


def test_the_command(silences, service):
    def run(*args):
        arguments = ["silence", *args, "--store", str(service.store.path)]
        return CliRunner().invoke(build_app("silence"), arguments, catch_exceptions=False)

    added = run("add", "--device", "leaf1", "--duration", "2h", "--reason", "[red]optics")
    assert "Warning" not in added.stderr
    later = run("add", "--device", "laef1", "--start", "2200-01-01", "--end", "2200-01-02", "--reason", "typo")
    assert "nothing in the stored topology matches" in later.stderr
    assert "[red]optics" in run("list").stdout
    first, second = json.loads(run("list", "--format", "json").stdout)
    assert (first["id"], first["end_ns"] - first["start_ns"]) == (added.stdout.strip(), 2 * HOUR)
    assert (first["state"], second["state"]) == ("active", "scheduled")
    run("expire", first["id"])
    assert first["id"] not in run("list").stdout
    assert first["id"] in run("list", "--expired").stdout
    for args, message in {
        ("expire", "nothing"): "there is no silence",
        ("add", "--all", "--reason", "r"): "must expire",
        ("add", "--all", "--reason", "r", "--end", "2020-01-01"): "must end in the future",
        ("add", "--kind", "storm", "--reason", "r", "--duration", "1h"): "pause_storm",
        ("add", "--incident", "x", "--reason", "r", "--duration", "1h"): "has no incident",
    }.items():
        with pytest.raises(InputError, match=message):
            run(*args)
