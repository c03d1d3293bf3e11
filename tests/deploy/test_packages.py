"""What is installed, given that `fabricscope/` only links to the four folders beside it."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.environment import REPOSITORY

FOLDERS = ("analytics", "dashboards", "ingest", "synth")
pytestmark = pytest.mark.slow


def built(kind, source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    (file,) = folder.iterdir()
    return file


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {file.filename: file.CRC for file in archive.infolist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return built("wheel", REPOSITORY, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_has_every_file_under_one_name(wheel):
    files = {name for name in contents(wheel) if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in files} == {"fabricscope"}
    source = (path for folder in FOLDERS for path in (REPOSITORY / folder).rglob("*.*"))
    source = (path for path in source if "__pycache__" not in path.parts)
    assert {f"fabricscope/{path.relative_to(REPOSITORY)}" for path in source if path.is_file()} - files == set()


def test_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(built("sdist", REPOSITORY, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    assert contents(built("wheel", source, tmp_path / "wheel")) == contents(wheel)


def test_the_images_context_builds_the_same_wheel(wheel, tmp_path):
    (context := tmp_path / "context").mkdir()
    for name in re.findall(r"(?m)^!(.+)", (REPOSITORY / "deploy/Dockerfile.dockerignore").read_text()):
        if (REPOSITORY / name).is_dir():
            shutil.copytree(REPOSITORY / name, context / name, True, shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(REPOSITORY / name, context)
    assert contents(built("wheel", context, tmp_path / "wheel")) == contents(wheel)


def test_a_users_own_modules_of_the_same_names_break_nothing(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    for name in FOLDERS:
        (tmp_path / f"{name}.py").write_text("MINE = True")
    script = (
        "import sys, ingest, fabricscope.synth.presets, fabricscope.dashboards.spelling\n"
        "print(ingest.MINE, fabricscope.analyze(sys.argv[1]).incidents[0].root, fabricscope.__file__)"
    )
    # Without `site`, so that no editable installation can stand in for the wheel.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    done = subprocess.run(
        [sys.executable, "-S", "-c", script, REPOSITORY / "examples/pause-storm"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "installed"), *libraries])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == f"True host6:p1 {tmp_path}/installed/fabricscope/__init__.py\n", done.stderr
