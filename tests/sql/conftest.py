import pytest

from fabricscope.ingest.store import Store
from tests.sql import stores


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """Shared, so tests must not write to it."""
    return stores.build(tmp_path_factory.mktemp("known"))


@pytest.fixture
def empty(tmp_path):
    return Store.create(tmp_path / "store")
