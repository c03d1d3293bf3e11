"""The recipes for gnmic and NCCL Inspector collect what the readers need."""

import re
import subprocess
import sys

import pytest
import yaml

from fabricscope.ingest.readers.formats.transceivers import column_of
from fabricscope.ingest.readers.metrics.paths import built_in_rules, plain, split_path
from tests.environment import REPOSITORY
from tests.readers.harness import event, read, write

GNMIC = REPOSITORY / "deploy" / "gnmic.yaml"
CONFIG = yaml.safe_load(GNMIC.read_text())


def names(path):
    return [plain(name) for name, _ in split_path(path)]


def subscribed(config, target):
    return [
        path for name in config["targets"][target]["subscriptions"] for path in config["subscriptions"][name]["paths"]
    ]


def test_gnmic_subscribes_to_every_mapped_path_and_to_no_other():
    mapped = [names(rule.path) for rule in built_in_rules() if rule.path.startswith("/")]
    paths = [names(path) for target in CONFIG["targets"] for path in subscribed(CONFIG, target) if path[0] == "/"]
    assert [rule for rule in mapped if not any(rule[: len(path)] == path for path in paths)] == []
    others = [path for path in paths if not any(rule[: len(path)] == path for rule in mapped)]
    assert {path[0] for path in others if not column_of("/".join(path))} == {"lldp"}
    used = {name for target in CONFIG["targets"].values() for name in target["subscriptions"]}
    assert used == set(CONFIG["subscriptions"])
    assert CONFIG["outputs"]["kafka"]["insert-key"] is True


def switch(folder, hostname, n_ports):
    ports = {f"Ethernet{4 * n}": {"alias": f"etp{n + 1}"} for n in range(n_ports)}
    tables = {"DEVICE_METADATA": {"localhost": {"hostname": hostname}}, "TACPLUS": {"global": {"passkey": "hunter2"}}}
    return write(folder, f"{hostname}/config_db.json", tables | {"PORT": ports})


def fill_in(*files):
    command = [sys.executable, REPOSITORY / "deploy" / "gnmic_sonic.py", *files]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_each_sonic_switch_gets_a_path_for_each_of_its_own_ports(tmp_path):
    two = CONFIG | {"targets": CONFIG["targets"] | {"Leaf6": CONFIG["targets"]["leaf5"]}}
    files = write(tmp_path, "gnmic.yaml", yaml.dump(two)), switch(tmp_path, "leaf5", 512), switch(tmp_path, "Leaf6", 1)
    printed = fill_in(*files).stdout
    config = yaml.safe_load(printed)
    assert subscribed(config, "Leaf6") == ["COUNTERS/Ethernet0", "PORT_TABLE/Ethernet0", "COUNTERS/Ethernet0/Queues"]
    assert len(set(subscribed(config, "leaf5"))) == 3 * 512
    assert subscribed(config, "leaf1") == subscribed(CONFIG, "leaf1")
    assert not re.search(r"Ethernet\*|\{port\}|etp|hunter2", printed)


def test_the_script_names_what_is_wrong_and_prints_no_config(tmp_path):
    for files, words in [
        ((GNMIC, switch(tmp_path, "tor1", 1)), "is named tor1"),
        ((GNMIC, switch(tmp_path, "leaf5", 0)), "leaf5 has no ports"),
        ((GNMIC, GNMIC), "expected a config_db.json"),
        ((switch(tmp_path, "tor1", 1), GNMIC), "expected gnmic's config"),
    ]:
        done = fill_in(*files)
        assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


@pytest.mark.parametrize(("status", "up"), [("up", True), ("down", False)])
def test_sonic_replies_to_those_paths_give_rows_under_the_port_names(tmp_path, status, up):
    replies = {
        "COUNTERS/{port}": {"SAI_PORT_STAT_IF_IN_FEC_CORRECTABLE_FRAMES": "7"},
        "PORT_TABLE/{port}": {"alias": "etp3", "admin_status": "up", "oper_status": status, "speed": "400000"},
        "COUNTERS/{port}/Queues": {"Ethernet8:3/SAI_QUEUE_STAT_BYTES": "10"},
    }
    events = [
        event({f"/{path.format(port='Ethernet8')}/{leaf}": value for leaf, value in replies[path].items()}, target="DB")
        for path in subscribed(CONFIG, "leaf5")
    ]
    result = read(write(tmp_path, "events", events))
    assert result.one("ports", "port", "fec_corrected", "up", "speed_gbps") == ("Ethernet8", 7, up, 400)
    assert result.one("queues", "port", "queue", "tx_bytes") == ("Ethernet8", 3, 10)


def test_the_inspector_recipe_writes_start_times_while_the_job_runs():
    recipe = dict(re.findall(r"^export NCCL_(\w+)=(\S+)", (REPOSITORY / "docs" / "connect.md").read_text(), re.M))
    assert recipe["PROFILER_PLUGIN"].endswith("libnccl-profiler-inspector.so")
    assert recipe["INSPECTOR_ENABLE"] == recipe["INSPECTOR_DUMP_VERBOSE"] == "1"
    assert int(recipe["INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"]) > 0
