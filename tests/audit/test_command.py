import polars as pl
import pytest

from fabricscope.analytics.audit import audit_store
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.synth.scenario import preset_tables
from tests.capacity.commands import report, run
from tests.capacity.test_telemetry import record, ring
from tests.environment import samples


@pytest.fixture
def capture(tmp_path):
    for name, rows in preset_tables("leaf-spine").items():
        rows.write_csv(tmp_path / f"{name}.csv")
    return tmp_path


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (("--fail-on", "degraded"), 0),
        (("--fail-on", "unknown"), 1),
        (("--fail-on", "unknown", "--skip", "cabling"), 0),
        (("--fail-on", "unknown", "--intended", "leaf-spine"), 0),
        (("--fail-on", "warning", "--rule", "cabling", "--rule", "uplinks"), 1),
        (("--fail-on", "warning", "--down", "spine0"), 0),
        (("--fail-on", "degraded", "--down", "spine0"), 1),
        (("--fail-on", "warning", "--down", "spine0", "--down", "spine1", "--down", "spine2"), 1),
        (("--down", "spine0", "--down", "spine1", "--down", "spine2", "--format", "csv"), 0),
    ],
)
def test_the_gate(capture, args, status):
    assert ("gate failed" in run("audit", capture, *args, status=status).stderr) == bool(status)


def test_a_blocking_design_is_silent_once_its_ratio_is_given():
    assert report("audit", "--topology", "fractal")["findings"][0]["found"].startswith("2.00:1")
    assert report("audit", "--topology", "fractal", "--oversubscription", 2)["findings"] == []


def test_a_plan_may_spell_names_its_own_way(capture, tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "links.csv"
    preset_tables("leaf-spine")["links"].with_columns(pl.col("a_device", "b_device") + ".example.net").write_csv(plan)
    assert report("audit", capture, "--intended", plan, "--rule", "cabling")["rules"][0]["outcome"] == "passed"


def test_a_store_adds_what_its_ports_report(tmp_path):
    slow = pl.when(device="spine1", port="p2").then(100.0)
    record(tmp_path, ring(range(16), 100), down=["leaf0:p5"], speed_gbps=slow)
    findings = report("audit", "--store", tmp_path, "--rule", "uplinks")["findings"]
    assert [(one["place"], one["found"]) for one in findings] == [
        ("leaf0:p5", "down, to spine0"),
        ("leaf1:p6", "100 Gb/s to spine1"),
    ]


def test_an_empty_store_passes_nothing(tmp_path):
    assert {result.outcome for result in audit_store(Store.create(tmp_path)).rules} == {"not_enough_data"}
    with pytest.raises(InputError, match="neither links nor switch settings"):
        run("audit", "--store", tmp_path)


def test_a_bad_row_stops_the_audit(capture):
    with (capture / "switch_settings.csv").open("a") as file:
        file.write("leaf0,p1,3,training,true,lots" + "," * 10 + "\n")
    with pytest.raises(InputError, match=r"switch_settings\.csv"):
        run("audit", capture)


def test_an_unknown_rule_lists_the_known():
    with pytest.raises(InputError, match="the rules are oversubscription, uplinks"):
        run("audit", "--topology", "leaf-spine", "--skip", "uplink")


def test_real_sonic_configurations_can_be_audited():
    for path in sorted(samples("switch/sonic-config-db").iterdir()):
        rules = {result["rule"]: result for result in report("audit", path, "--device", "switch1")["rules"]}
        assert rules["settings_drift"]["outcome"] != "passed"
