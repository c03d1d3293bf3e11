import os
import re
import shutil

import pytest

import fabricscope
from tests.environment import REPOSITORY, cli


def kernels(cache):
    """A file for each function and set of argument types."""
    return sorted(file.name for file in cache.rglob("*.nbc"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cache = tmp_path_factory.mktemp("numba")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "NUMBA_CPU_NAME": "generic"}
    cli("compile", env=environment)
    return cache, environment


def test_it_leaves_no_kernel_out(compiled):
    written = {
        f"{path.stem}.{name}"
        for package in ("analytics", "fabricscope", "ingest", "synth")
        for path in (REPOSITORY / package).rglob("*.py")
        for name in re.findall(r"@compiled\ndef (\w+)", path.read_text(encoding="utf-8"))
    }
    assert written
    assert written - {name.partition("-")[0] for name in kernels(compiled[0])} == set()


def test_a_service_on_real_kafka_then_has_nothing_to_compile(compiled, kafka, kafka_settings, tmp_path):
    cache, environment = compiled
    before, config, store = kernels(cache), tmp_path / "config.yaml", tmp_path / "store"
    config.write_text(f"kafka: {{topic_prefix: {kafka_settings.topic_prefix}}}")
    shared = "--kafka", kafka, "--config", config
    cli("send", REPOSITORY / "examples/pause-storm", *shared)
    done = cli("run", *shared, "--store", store, "--until-idle", "1s", "--metrics", "off", env=environment)
    assert fabricscope.connect(store).sql("SELECT kind FROM incidents").fetchall() == [("pause_storm",)]
    assert kernels(cache) == before
    assert "Compiling" not in done.stderr


def test_a_service_that_has_to_compile_says_so_once(compiled, tmp_path):
    cache, environment = compiled
    shutil.copytree(cache, tmp_path / "numba", ignore=shutil.ignore_patterns("names.*", "rates.*"))
    shared = "--kafka", f"file:{tmp_path / 'log'}"
    cli("send", REPOSITORY / "examples/pause-storm", *shared)
    flags = "--store", tmp_path / "store", "--until-idle", "1s", "--metrics", "off"
    done = cli("run", *shared, *flags, env=environment | {"NUMBA_CACHE_DIR": str(tmp_path / "numba")})
    assert done.stderr.count("run `fabricscope compile` first") == 1
