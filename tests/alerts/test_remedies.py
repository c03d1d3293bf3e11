"""What programs are told to do, and the labels and words that people get."""

import json

import polars as pl
import pytest

from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.incident import Incident, JobImpact, Remedy, Victim
from fabricscope.model.units import SECOND
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation
from tests.alerts.harness import incident
from tests.waiting import eventually

DRAIN = Remedy(action="drain_node", nodes=["gpu07"], safe=False, jobs=["4711"], direct=True)


def simulated(scenario):
    simulation = Simulation(load_scenario(scenario), seed=1)
    rows = simulation.advance(30 * SECOND)
    return simulation.truth[0], simulation.static, rows


def remedy(static, rows):
    return analyze_batches([static, rows], Config()).incidents[0].remedy


@pytest.mark.slow
def test_a_storm_names_its_server_and_is_safe_to_drain_only_if_no_job_is_known_or_hinted_at():
    fault, static, rows = simulated("pause_storm")
    job = static["placement"].filter(host=fault.device)["job"][0]
    found = remedy(static, rows)
    assert (found.action, found.nodes, found.safe, found.jobs) == ("drain_node", (fault.device,), False, (job,))
    assert [(end.device, end.port) for end in found.ports] == [
        (fault.device, fault.port),
        (fault.peer_device, fault.peer_port),
    ]
    assert found.direct

    in_a_server = pl.when(device=fault.device).then(pl.lit("gpu07")).alias("node")
    unplaced = {"links": static["links"], "devices": static["devices"].with_columns(in_a_server)}
    found = remedy(unplaced, {name: rows[name] for name in ("queues", "ports")})
    assert (found.action, found.nodes, found.safe) == ("drain_node", ("gpu07",), None)


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "action"), [("corruption", "drain_link"), ("incast", "inspect")])
def test_only_a_part_that_is_at_fault_is_ordered_out(scenario, action):
    assert remedy(*simulated(scenario)[1:]).action == action


@pytest.mark.slow
def test_a_corrupting_link_is_drained_without_a_topology_too_though_its_safety_is_unknown():
    fault, _, rows = simulated("corruption")
    found = remedy({}, {"ports": rows["ports"]})
    assert (found.action, found.safe) == ("drain_link", None)
    assert [end.device for end in found.ports] in ([fault.device], [fault.peer_device])


def test_an_incident_stored_without_a_remedy_asks_for_nothing():
    stored = incident().model_dump_json(exclude={"remedy", "url"})
    assert Incident.model_validate_json(stored).remedy == Remedy(action="inspect", safe=None, direct=False)


def test_a_webhook_gets_the_remedy_and_a_link(service, hook):
    service.start({"hook": {"type": "webhook", "url": hook.url}}, dashboard_url="https://example.com/scope/")
    service.record(incident(remedy=DRAIN))
    service.stop()
    told = hook.bodies[0]["incident"]
    assert (told["url"], told["remedy"]["nodes"]) == ("https://example.com/scope/incident?id=a", ["gpu07"])


def test_alertmanager_gets_labels_of_the_place_unless_the_site_has_set_them(service, hook):
    service.start({"am": {"type": "alertmanager", "url": hook.url, "heartbeat": False}}, labels={"port": "east"})
    service.record(incident(remedy=DRAIN, jobs=[JobImpact(job="4712", gpus=8)]))
    service.stop()
    alert = hook.bodies[0][0]
    place = {"node": "gpu07", "device": "host6", "port": "east", "job": "4712", "jobs": "4711,4712"}
    assert place.items() <= alert["labels"].items()
    assert alert["generatorURL"] == alert["annotations"]["url"] == "http://127.0.0.1:8501/incident?id=a"
    assert Remedy(**json.loads(alert["annotations"]["remedy"])) == DRAIN


def test_slack_names_victims_and_is_told_once_when_a_job_stalls(service, hook):
    service.start({"chat": {"type": "slack", "url": hook.url}})
    victims = [Victim(device=f"leaf{nth}", port="p1") for nth in range(10)]
    service.record(incident(victims=victims, remedy=DRAIN))
    eventually(lambda: hook.bodies)
    for hours in (1, 2):
        service.record(incident(jobs=[JobImpact(job="4711", gpus=8, gpu_hours_lost=hours)]))
        eventually(lambda: len(hook.bodies) > 1)
    service.stop()
    first, second = (body["text"].splitlines() for body in hook.bodies)
    assert f"Victims: {', '.join(f'leaf{nth}:p1' for nth in range(8))} and 2 more" in first
    assert "Remedy: drain gpu07; it holds ranks of 4711" in first
    assert first[-1] == "http://127.0.0.1:8501/incident?id=a"
    assert second[1] == "Stalled, and completing no step: 4711"
