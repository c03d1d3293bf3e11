"""The manual's links lead somewhere, and its commands and settings are those of today's product."""

import re
import shlex

import pytest
import typer

from fabricscope.cli.main import build_app
from fabricscope.config import load_config
from tests.environment import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(kind):
    for page in PAGES:
        for block in re.findall(rf"(?s)```{kind}\n(.*?)```", page.read_text(encoding="utf-8")):
            yield page.name, block


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_command_parses():
    lines = [line for _, block in blocks("sh") for line in block.splitlines() if line.startswith("fabricscope ")]
    assert lines
    for line in lines:
        _, name, *arguments = shlex.split(re.split(r" [<>&]", line)[0], comments=True)
        command = typer.main.get_command(build_app(name)).commands[name]
        if name in ("silence", "incidents"):
            command = command.commands[arguments.pop(0)]
        command.make_context(name, arguments)


def test_every_config_loads(tmp_path):
    configs = [block for page, block in blocks("yaml") if page != "scenarios.md"]
    assert configs
    for config in configs:
        (tmp_path / "config.yaml").write_text(config)
        assert load_config(tmp_path / "config.yaml").model_fields_set


@pytest.mark.parametrize(("page", "section"), [("capacity.md", "capacity"), ("inputs.md", "readers")])
def test_what_is_shown_as_the_defaults_is(page, section, tmp_path):
    (config,) = [block for name, block in blocks("yaml") if name == page]
    (tmp_path / "config.yaml").write_text(config)
    assert getattr(load_config(tmp_path / "config.yaml"), section) == getattr(load_config(None), section)
