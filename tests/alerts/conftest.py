from contextlib import closing

import pytest

from fabricscope.analytics.alerts import dispatcher
from tests.alerts.harness import Hook, Service


@pytest.fixture
def hook():
    with closing(Hook()) as hook:
        yield hook


@pytest.fixture
def service(tmp_path, monkeypatch, hook):
    monkeypatch.setattr(dispatcher, "FIRST_RETRY_S", 0.02)
    monkeypatch.setattr(dispatcher, "LONGEST_RETRY_S", 0.2)
    service = Service(tmp_path / "store")
    yield service
    service.stop()
