import csv

import pytest

from fabricscope.model.errors import InputError
from fabricscope.model.units import DAY
from tests.capacity.commands import report, run
from tests.capacity.fabrics import clos, links_of
from tests.capacity.test_telemetry import EPOCH, record, ring
from tests.environment import cli
from tests.sql.stores import append

PRESET = ("whatif", "--topology", "leaf-spine", "--load")


@pytest.fixture
def links(tmp_path):
    links_of(clos()).write_csv(tmp_path / "links.csv")
    return tmp_path / "links.csv"


def test_load_after_a_failure_from_files(links, tmp_path):
    (tmp_path / "demand.csv").write_text("src,dst,gbps\nhost0,host4,300\nhost1,host8,50\nhost2,host2,999\n")
    args = ("whatif", "--topology", links, "--demand", tmp_path / "demand.csv", "--fail", "spine0", "--fail", "leaf2")
    answer = report(*args)
    assert (answer["max_utilization"], answer["fabric_utilization"], answer["unreachable_gbps"]) == (0.75, 0.25, 50)
    assert answer["links"][0].items() >= {"device": "host0", "port": "p1", "utilization": 0.75}.items()
    assert len(list(csv.DictReader(run(*args, "--format", "csv").stdout.splitlines()))) == len(answer["links"])
    assert "traffic with no path: 50.0 Gb/s" in run(*args).stdout


def test_the_ranking_gives_the_highest_safe_load_on_top_of_what_is_down(links):
    args = ("whatif", "--topology", links, "--load", 0.6)
    assert report(*args)["safe_load"] == 0.75
    answer = report(*args, "--down", "spine0")
    assert (answer["safe_load"], answer["n1_utilization"], answer["worst_failure"]) == (0.5, 1.2, "spine1")
    assert len(report(*args, "--all")["failures"]) == sum(row["alike"] for row in report(*args)["failures"]) == 40
    assert report(*args, "--sort", "slowdown")["failures"][0]["slowdown"] is None


@pytest.mark.parametrize(
    ("args", "status"),
    [
        ((0.6, "--fail", "spine0", "--max-utilization", 0.8), 0),
        ((0.6, "--fail", "spine0", "--max-utilization", 0.79), 1),
        ((0.1, "--fail", "leaf0", "--max-utilization", 1), 1),
        ((0.1, "--down", "leaf0", "--fail", "spine0", "--max-utilization", 1), 0),
        ((0.5, "--max-utilization", 1), 0),
        ((0.51, "--max-utilization", 1), 1),
        ((0.51, "--max-utilization", 1, "--routing", "weighted"), 0),
        ((0.01, "--down", "spine0", "--down", "spine1", "--down", "spine2", "--max-utilization", 1), 1),
        ((2, "--fail", "spine0"), 0),
    ],
)
def test_the_gate(args, status):
    assert ("gate failed" in run(*PRESET, *args, status=status).stderr) == bool(status)


def test_a_store_gives_the_demand_or_just_the_state_of_the_fabric(tmp_path):
    record(tmp_path, ring(range(16), 400), down=["spine0"])
    measured = report("whatif", "--store", tmp_path, "--last", "10s", "--max-utilization", 0.9)
    assert (measured["n1_utilization"], measured["max_utilization"]) == pytest.approx((0.5, 1))
    run("whatif", "--store", tmp_path, "--links", "all", "--max-utilization", 0.9, status=1)
    assert report("whatif", "--store", tmp_path, "--load", 0.6)["n1_utilization"] == 1.2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((*PRESET, 70), "write 70% as 0.7"),
        ((*PRESET, "nan"), "write 70% as 0.7"),
        ((*PRESET, 0.7, "--max-utilization", 90), "write 90% as 0.9"),
        ((*PRESET, 0.7, "--fail", "spine9"), "no device 'spine9'"),
        ((*PRESET, 0.7, "--fail-plane", "1"), "no plane '1'"),
        ((*PRESET, 0.7, "--routing", "hashed", "--flows", 0), "flows"),
        ((*PRESET, 0.7, "--last", "5m"), "go with --store"),
        (("whatif", "--topology", "leaf-spine"), "where demand comes from"),
        (("whatif", "--topology", "links.cvs", "--load", 0.7), "no such file or preset"),
    ],
)
def test_bad_arguments_are_explained(args, words):
    with pytest.raises(InputError, match=words):
        run(*args)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("host0,host99,1", "no host 'host99'"),
        ("host0,leaf1,1", "leaf1 is a switch"),
        ("host0,host1,", "gbps"),
        ("host0,host1,-5", "gbps"),
    ],
)
def test_bad_demand_is_never_taken_for_none(links, tmp_path, row, words):
    (tmp_path / "demand.csv").write_text(f"src,dst,gbps\nhost2,host3,1\n{row}\n")
    with pytest.raises(InputError, match=words):
        run("whatif", "--topology", links, "--demand", tmp_path / "demand.csv")


def test_links_without_a_speed_end_with_a_message_and_status_2(tmp_path):
    links_of(clos()).drop("speed_gbps").write_csv(tmp_path / "links.csv")
    assert "fill in speed_gbps" in cli("whatif", "--topology", tmp_path / "links.csv", "--load", 0.7, status=2).stderr


def test_a_failure_on_a_fabric_with_no_traffic_loads_nothing(tmp_path):
    record(tmp_path, ring(range(16), 0))
    assert "busiest link: 0.0%, from 0.0%" in run("whatif", "--store", tmp_path, "--fail", "spine0").stdout


def test_last_counts_back_from_the_counters_though_a_log_is_newer(tmp_path):
    store = record(tmp_path, ring(range(16), 100))
    expected = report("whatif", "--store", tmp_path, "--last", "10s")
    append(store, "collectives", [{"job": "later", "rank": 0, "op": "all_reduce", "seq": 0, "start_ns": EPOCH + DAY}])
    assert report("whatif", "--store", tmp_path, "--last", "10s") == expected


def test_a_switch_whose_links_are_all_down_is_named_in_their_place(tmp_path):
    record(tmp_path, ring(range(16), 100), down=["spine0", "leaf0:p6"])
    notes = report("whatif", "--store", tmp_path)["notes"]
    assert notes[1:3] == ["Already down, with all their links: spine0.", "Already down: leaf0:p6."]
