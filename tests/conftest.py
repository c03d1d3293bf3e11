import shutil
import uuid
from contextlib import ExitStack

import pytest

from tests.environment import require


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of a real broker that the tests of one process share. Keep apart with `kafka_settings`."""
    from fabricscope.ingest.kafka.broker import LocalBroker

    require("java", "mvn")
    with LocalBroker(0, tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.address


@pytest.fixture
def kafka_settings():
    """Topics and a consumer group that no other test uses."""
    from fabricscope.ingest.kafka.connect import KafkaSettings

    return KafkaSettings(topic_prefix=f"test-{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """A real S3 server that the tests of one process share."""
    from tests.s3_server import point_at, seaweedfs

    if not shutil.which("weed") and not shutil.which("micromamba"):
        pytest.skip("needs weed (seaweedfs) on the PATH, which .ci/run installs only where there is micromamba")
    require("weed")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as monkeypatch:
            point_at(monkeypatch, "http://127.0.0.1:1")
            endpoint = stack.enter_context(seaweedfs(tmp_path_factory.mktemp("s3")))
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """An s3:// location that no other test uses. The environment leads to it, in child processes too."""
    from tests.s3_server import BUCKET, point_at

    point_at(monkeypatch, s3_endpoint)
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"
