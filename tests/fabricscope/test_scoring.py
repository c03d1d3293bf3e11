import json
import pickle

import pytest
from typer.testing import CliRunner

from fabricscope.cli.main import build_app
from fabricscope.config import Config
from fabricscope.model.incident import Incident, JobImpact, Root
from fabricscope.model.units import DAY, MINUTE, SECOND
from fabricscope.studies.evaluation.runs import Run, diagnose, plan, simulate
from fabricscope.studies.evaluation.scoring import Alert, Truth, alerts_of, score
from fabricscope.synth.faults.stage import TrueFault
from fabricscope.synth.wear.part import WornPart

RIGHT, WRONG = Root(device="leaf0", port="p1"), Root(device="leaf1", port="p1")
DEAD, DEAD_PEER, ERRING = Root(device="leaf0", port="p9"), Root(device="spine0", port="p9"), Root(device="a", port="p1")
INCAST = TrueFault("incast", "leaf0", "p1", start_ns=10, end_ns=20)
WORN = [
    WornPart("dead_uplink", ports=(("leaf0", "p9"), ("spine0", "p9"))),
    WornPart("dead_host", "host9", (("host9", "p1"), ("leaf2", "p9"), ("host9", "p2"), ("leaf3", "p9"))),
    WornPart("stray_errors", ports=(("a", "p1"),)),
    WornPart("doubled_polls", "leaf5"),
    WornPart("restart", job="train", start_ns=3),
]


def figures(alerts, *names, faults=(INCAST,)):
    found = score("run", Truth(faults, WORN, {}, grace_ns=5, duration_ns=DAY, gpus=500), alerts).figures()
    return [found[name] for name in names]


def revision(at_ns, severity, root=RIGHT, kind="incast", **more):
    times = dict.fromkeys(("start_ns", "detected_ns", "last_seen_ns", "updated_ns"), at_ns)
    return Incident(
        id="a", kind=kind, severity=severity, layer="fabric", root=root, summary="", action="", **times, **more
    )


def warning(root, at_ns=1, **more):
    return Alert("link_down", root, at_ns, **{"paged": False} | more)


def test_repeats_wrong_kinds_and_misses():
    faults = [INCAST, TrueFault("hang", job="a", ranks=(1,), start_ns=90)]
    alerts = [Alert("incast", WRONG, 11), Alert("overload", RIGHT, 13), Alert("incast", RIGHT, 40)]
    names = ("precision", "recall", "root_right", "kind_and_root_right", "delay_p50_ns")
    assert figures(alerts, *names, faults=faults) == [1 / 3, 0.5, 0.5, 0, 3]


def test_an_alert_at_the_wrong_root_catches_nothing():
    assert figures([Alert("incast", WRONG, 11)], "precision", "recall", "false_pages") == [0, 0, 1]


def test_an_alert_is_what_its_receiver_first_heard():
    changes = [revision(11, "info"), revision(12, "warn", WRONG, "overload"), revision(13, "page")]
    assert alerts_of(changes) == [Alert("overload", WRONG, 12, paged=True)]
    assert alerts_of(changes[:1]) == []


def test_an_incident_that_reopens_is_one_alert():
    changes = [revision(11, "warn"), revision(12, "warn", state="resolved"), revision(15, "warn")]
    assert alerts_of(changes) == [Alert("incast", RIGHT, 11, paged=False)]


@pytest.mark.parametrize(("hours", "charged"), [(None, False), (0, False), (0.1, True)])
def test_a_charge_counts_though_it_is_taken_back(hours, charged):
    changes = [revision(1, "warn", jobs=[JobImpact(job="a", gpus=8, gpu_hours_lost=hours)]), revision(2, "warn")]
    assert alerts_of(changes)[0].charged == charged


@pytest.mark.parametrize(
    ("alerts", "excused", "needless"),
    [
        ([warning(DEAD)], 1, 0),
        ([warning(DEAD_PEER), warning(Root(device="host9"))], 2, 0),
        ([warning(DEAD), warning(DEAD_PEER, 2)], 1, 1),
        ([warning(DEAD), warning(DEAD)], 1, 1),
        ([warning(Root(device="leaf2", port="p9")), warning(Root(device="leaf3", port="p9"))], 1, 1),
        ([warning(DEAD, paged=True)], 0, 1),
        ([warning(DEAD, charged=True)], 0, 1),
        ([warning(Root(device="leaf0"))], 0, 1),
        ([warning(ERRING), warning(Root(device="leaf5")), warning(Root(job="train")), warning(Root())], 0, 4),
    ],
)
def test_a_broken_part_may_have_one_harmless_warning(alerts, excused, needless):
    found = figures([*alerts, Alert("incast", RIGHT, 12)], "worn_alerts", "precision", "recall")
    assert found == [excused, 1 / (1 + needless), 1]


def test_a_worn_link_of_a_dead_switch_is_not_its_alert():
    faults = [TrueFault("switch_down", "leaf0", start_ns=10)]
    assert figures([Alert("link_down", DEAD, 11)], "recall", "false_pages", faults=faults) == [0, 1]


def test_false_pages_count_in_runs_with_a_fault_too():
    alerts = [Alert("incast", RIGHT, 11), Alert("incast", RIGHT, 12), Alert("hang", WRONG, 1), warning(WRONG)]
    assert figures(alerts, "false_pages", "gpu_days", "false_pages_per_1000_gpu_days", "quiet_pages") == [2, 500, 4, 0]


def test_quiet_runs_have_as_many_polls_at_each_cadence():
    quick, slow = (plan(0, 2 * MINUTE, 0, "ideal", [], [], poll * SECOND) for poll in (1, 15))
    assert [run.duration_ns for run in slow] == [15 * run.duration_ns for run in quick] == [15 * MINUTE] * 2


def test_a_simulated_run_can_be_kept_and_diagnosed_later():
    simulated = simulate(Run("healthy", "leaf-spine", 1, "ideal", 90 * SECOND, 15 * SECOND, wear=True))
    assert (simulated.truth.gpus, simulated.truth.grace_ns) == (32, 225 * SECOND)
    assert sum(part.broken for part in simulated.truth.worn) == 4
    kept = pickle.loads(pickle.dumps(simulated))
    assert kept.truth == simulated.truth
    assert diagnose(kept, Config()) == diagnose(simulated, Config())


def test_evaluate_reports_both_cadences_with_wear_unless_told_otherwise():
    def evaluate(*flags):
        arguments = ["evaluate", "--runs", "0", "--quiet", "4s", "--format", "json", *flags]
        return json.loads(CliRunner().invoke(build_app("evaluate"), arguments, catch_exceptions=False).stdout)

    both, one = evaluate(), evaluate("--no-wear", "--poll", "15s")
    assert (both["wear"], both["runs"], one["wear"]) == (True, 1, False)
    assert both["methods"] == both["polls"][0]["methods"]
    days = [(poll["poll_ns"], poll["methods"][0]["gpu_days"]) for poll in both["polls"] + one["polls"]]
    assert days == [(poll * SECOND, pytest.approx(32 * 4 * poll / 86400)) for poll in (1, 15, 15)]
