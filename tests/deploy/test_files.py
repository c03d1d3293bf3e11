"""The deployment files keep up with the command line and the settings. Their own tools check the rest."""

import os
import re
import shutil
import subprocess
import sys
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
    assert decode(QUEUES, Partition("t", 0), [Message(0, names["message"])])["queues"]["tx_bytes"].to_list() == [7]


def test_the_image_gets_every_package_and_is_tagged_with_the_version():
    kept = re.findall(r"(?m)^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text())
    assert {*PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], PROJECT["project"]["readme"]} <= set(
        kept
    )
    for path in ("compose.yaml", "kubernetes/kustomization.yaml"):
        assert PROJECT["project"]["version"] in (DEPLOY / path).read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux, and its mv has -T")
def test_containers_that_start_together_all_get_the_compiled_code_and_their_arguments(tmp_path):
    entrypoint, cache = shutil.copy(DEPLOY / "entrypoint.sh", tmp_path), tmp_path / "tmp/numba"
    for folder in (tmp_path / "compiled/package", cache.parent):
        folder.mkdir(parents=True)
    for number in range(200):
        (tmp_path / f"compiled/package/{number}.nbc").touch()
    (tmp_path / "fabricscope").write_text('#!/bin/sh\necho "$2" $(ls "$NUMBA_CACHE_DIR/package" | wc -l)')
    (tmp_path / "fabricscope").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "NUMBA_CACHE_DIR": cache}
    command = ["sh", entrypoint, "sql", "SELECT *  FROM x"]
    started = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [one.communicate()[0] for one in started] == ["SELECT *  FROM x 200\n"] * 4
    assert (list(cache.parent.iterdir()), list(cache.iterdir())) == ([cache], [cache / "package"])


def test_the_runbook_covers_every_alert():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    runbook = (REPOSITORY / "docs/deploy.md").read_text().split("## Runbook")[1]
    assert {rule["alert"] for rule in group["rules"]} == set(re.findall(r"`(Fabric[A-Za-z]+)`", runbook))
