"""Finds Java, and fetches Kafka's jars once with Maven."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.model.errors import UnavailableError

OLDEST_JAVA = 17
_INSTALL_JAVA = f"install Java {OLDEST_JAVA} or newer (apt install default-jre-headless, or brew install openjdk)"


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which(Path(home, "bin", "java"))) or shutil.which("java")
    if not java:
        raise UnavailableError(f"the local Kafka broker needs java, which is not on the PATH: {_INSTALL_JAVA}")
    said = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
    version = re.search(r'version "(?:1\.)?(\d+)', said.stderr + said.stdout)
    if not version:
        raise UnavailableError(f"{java} does not run: {_INSTALL_JAVA}")
    if int(version[1]) < OLDEST_JAVA:
        raise UnavailableError(f"{java} is Java {version[1]}, which is too old for Kafka: {_INSTALL_JAVA}")
    return str(java)


def kafka_jars(progress: Callable[[str], None]) -> Path:
    """The folder of jars. It appears whole or not at all, and only one process at a time fetches it."""
    pom = files("fabricscope.ingest.kafka.broker").joinpath("pom.xml").read_bytes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fabricscope"
    jars = cache / f"kafka-{hashlib.sha256(pom).hexdigest()[:12]}"
    if jars.is_dir():
        return jars
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            _resolve(pom, jars, progress)
    return jars


def _resolve(pom: bytes, jars: Path, progress: Callable[[str], None]) -> None:
    if not (maven := shutil.which("mvn")):
        raise UnavailableError(
            "the local Kafka broker needs mvn once, to fetch its jars, and it is not on the PATH: "
            "install Maven (apt install maven, or brew install maven)"
        )
    progress(f"Fetching Apache Kafka with Maven into {jars}; this happens once.")
    log = jars.with_name("maven.log")
    with tempfile.TemporaryDirectory(dir=jars.parent, prefix="fetching-") as name:
        work = Path(name)
        (work / "pom.xml").write_bytes(pom)
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={work / 'jars'}"]
        with tethered(
            [maven, "--batch-mode", "--update-snapshots", "--file", str(work / "pom.xml"), *goal], log
        ) as run:
            failed = run.wait()
        if failed:
            cause = next((line for line in log.read_text(errors="replace").splitlines() if "ERROR" in line), "")
            raise UnavailableError(
                f"Maven could not fetch Kafka: {cause[:300]}\n"
                f"Check the network, and any proxy or mirror in ~/.m2/settings.xml. Its whole output is in {log}"
            )
        (work / "jars").rename(jars)
