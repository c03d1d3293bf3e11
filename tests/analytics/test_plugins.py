"""A signal and a detector from outside the source tree, exactly as the architecture page shows them."""

import json
import os
import re
import subprocess
import sys

import pytest

import fabricscope
from fabricscope.model.units import SECOND
from tests.analytics.made_up import EPOCH
from tests.environment import REPOSITORY

ENTRY_POINTS = """
[fabricscope.signals]
symbols = site_signals:SYMBOL_ERRORS
[fabricscope.detectors]
symbols = site_detectors:DETECTOR
"""


@pytest.mark.slow
def test_an_installed_package_adds_a_signal_and_a_detector(tmp_path):
    page = (REPOSITORY / "docs/extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    (info := tmp_path / "site-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: site\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    rows = (
        f"{EPOCH + second * SECOND},leaf0,{port},{500 * max(0, second - 9) * (port == 'p2')}\n"
        for second in range(20)
        for port in ("p1", "p2")
    )
    (tmp_path / "ports.csv").write_text("ts_ns,device,port,symbol_errors\n" + "".join(rows))

    def run(*words):
        command = [sys.executable, "-m", "fabricscope", *words, "--store", tmp_path / "store", "--format", "json"]
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPOSITORY}"}
        return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    (found,) = run("analyze", tmp_path / "ports.csv")["incidents"]
    assert (found["kind"], found["root"]["port"], found["start_ns"]) == ("bad_symbols", "p2", EPOCH + 9 * SECOND)
    assert run("sql", "SELECT max(bad_symbols_per_s) AS most FROM port_rates") == [{"most": 500}]
    # Without the package, the store still opens.
    assert fabricscope.connect(tmp_path / "store").sql("SELECT kind FROM incidents").fetchall() == [("bad_symbols",)]
