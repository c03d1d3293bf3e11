import uuid

import pytest

from tests.environment import require


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of a real broker that the tests of one process share. Keep apart with `kafka_settings`."""
    from ingest.broker import LocalBroker

    require("java", "mvn")
    with LocalBroker(0, tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.address


@pytest.fixture
def kafka_settings():
    """Topics and a consumer group that no other test uses."""
    from ingest.transport.connect import KafkaSettings

    return KafkaSettings(topic_prefix=f"test-{uuid.uuid4().hex[:8]}")
