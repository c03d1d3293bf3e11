from tests.alerts.conftest import hook, service  # noqa: F401
