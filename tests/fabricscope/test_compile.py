"""Only the simulator and the capacity studies need the compiler."""

import os
import re

import pytest

from tests.environment import REPOSITORY, cli

EXAMPLE = REPOSITORY / "examples/pause-storm"


def imported(*arguments):
    done = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "pause_storm at host6:p1" in done.stdout
    return set(re.findall(r"(?m)^import time:.*\| +(\w+)", done.stderr))


def test_analyze_imports_no_compiler_and_nothing_else_that_is_slow_to_load():
    assert imported("analyze", EXAMPLE) & {"polars", "numba", "scipy", "pandas"} == {"polars"}


@pytest.mark.slow
def test_the_service_imports_no_compiler(tmp_path):
    cli("send", EXAMPLE, "--kafka", log := f"file:{tmp_path / 'log'}")
    # Long enough for the first N+1 check to begin.
    flags = "--store", tmp_path / "store", "--until-idle", "7s", "--metrics", "off"
    assert imported("run", "--kafka", log, *flags) & {"polars", "numba"} == {"polars"}


@pytest.mark.slow
def test_compile_leaves_no_kernel_out(tmp_path):
    cli("compile", env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    written = {
        f"{path.stem}.{name}"
        for package in ("analytics", "synth")
        for path in (REPOSITORY / package).rglob("*.py")
        for name in re.findall(r"@compiled\ndef (\w+)", path.read_text(encoding="utf-8"))
    }
    assert written
    assert written - {file.name.partition("-")[0] for file in tmp_path.rglob("*.nbc")} == set()
