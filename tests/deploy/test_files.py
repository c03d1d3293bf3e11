"""The deployment files keep up with the command line and the settings. Their own tools check the rest."""

import re
import tomllib

import pytest
import typer
import yaml

from fabricscope.cli.main import build_app
from fabricscope.config import load_config
from fabricscope.ingest.kafka.base import Message, Partition
from fabricscope.ingest.wire import decode
from fabricscope.model.tables import QUEUES
from tests.environment import REPOSITORY

DEPLOY = REPOSITORY / "deploy"
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


def commands():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    yield from (service["command"].split() for service in services if service["image"].startswith("fabricscope"))
    for path in ("kubernetes/fabricscope.yaml", "kubernetes-workers/workers.yaml"):
        stateful_set = next(yaml.safe_load_all((DEPLOY / path).read_text()))
        yield from (container["args"] for container in stateful_set["spec"]["template"]["spec"]["containers"])


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command[0])
def test_each_containers_command_parses(command):
    name, *arguments = command
    context = typer.main.get_command(build_app(name)).commands[name].make_context(name, arguments)
    assert context.params.get("store") or context.params["kafka"]


@pytest.mark.parametrize("path", ["config.yaml", "kubernetes/config.yaml"])
def test_each_config_loads_with_its_examples_switched_on(path, tmp_path):
    (tmp_path / "config.yaml").write_text(re.sub(r"(?m)^# (?=kafka:|  )", "", (DEPLOY / path).read_text()))
    assert load_config(tmp_path / "config.yaml").alerts.receivers["alertmanager"].type == "alertmanager"


def test_the_manuals_message_decodes():
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/kafka.md").read_text())
    exec(example, names := {})
    (batch,) = decode(QUEUES, {Partition("t", 0): [Message(0, names["message"])]}).values()
    assert batch["queues"]["tx_bytes"].to_list() == [7]


def test_the_image_is_tagged_with_the_version():
    for path in ("compose.yaml", "kubernetes/kustomization.yaml"):
        assert PROJECT["project"]["version"] in (DEPLOY / path).read_text()


def test_the_runbook_covers_every_alert():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    runbook = (REPOSITORY / "docs/deploy.md").read_text().split("## Runbook")[1]
    assert {rule["alert"] for rule in group["rules"]} == set(re.findall(r"`(Fabric[A-Za-z]+)`", runbook))
