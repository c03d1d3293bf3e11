import json

import pytest

import fabricscope
from fabricscope.config import Config
from fabricscope.studies.evaluation.runs import OURS, Run, carry_out, plan
from tests.environment import samples


@pytest.mark.parametrize("run", plan(23, 0, 0, "ideal", [], []), ids=str)
def test_a_sample_of_every_fault(run):
    result = carry_out(run, Config())[OURS]
    assert result.mistakes == []
    assert result.both_right == result.faults > 0


@pytest.mark.parametrize("scenario", ["quiet_marking", "quiet_checkpoint", "quiet_incast", "quiet_job_churn"])
def test_quiet_scenarios_alert_nobody(scenario):
    assert carry_out(Run(scenario, "leaf-spine", 1, "messy"), Config())[OURS].alerts == 0


def test_with_sonic_cadences_the_root_is_found_where_the_common_rules_page_victims():
    scores = carry_out(Run("pause_storm", "leaf-spine", 1, "sonic"), Config())
    assert (scores[OURS].alerts, scores[OURS].both_right) == (1, 1)
    assert min(scores["watchdog rule"].alerts, scores["pause rate"].alerts) > 1


@pytest.mark.parametrize(
    "name",
    [
        "incast02_dcqcn",
        "incast16_pfc",
        "ring_ecmp_collision",
        "ring_healthy",
        "slow_fabric_link_pfc",
        "slow_host_link_dcqcn",
    ],
)
def test_packet_level_captures(name):
    folder = samples(f"captures/{name}")
    truth = json.loads((folder / "case.json").read_text())["truth"]
    expected = [] if truth["kind"] == "healthy" else [(truth["kind"], truth["culprit_device"], truth["culprit_port"])]
    assert [(one.kind, one.root.device, one.root.port) for one in fabricscope.analyze(folder).incidents] == expected


@pytest.mark.parametrize(
    "run",
    [
        Run("pause_storm", "flat-planar", 20035, "sonic"),
        Run("lossless_drop", "three-tier", 20009, "sonic"),
        Run("quiet_marking", "multi-plane", 30018, "ideal"),
    ],
    ids=["a stale depth hides no victim", "frames alone blame no switch", "probes behind healthy queues"],
)
def test_no_needless_alert(run):
    assert carry_out(run, Config())[OURS].mistakes == []
