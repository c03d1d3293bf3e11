from fabricscope.analytics.alerts import log as alert_log
from fabricscope.analytics.alerts.log import IncidentLog
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_log import record_incidents
from tests.alerts.harness import incident


def test_noted_entries_are_those_of_the_store_and_spare_reading_it(tmp_path, monkeypatch):
    monkeypatch.setattr(alert_log, "_PAGE", 3)
    store = Store.create(tmp_path)
    noting, reading = IncidentLog(store), IncidentLog(store)
    noting.note(record_incidents(store, [incident("a")], 1))
    record_incidents(store, [incident("unnoted")], 2)
    noting.note(record_incidents(store, [incident("b"), incident("c"), incident("a", resolved=True)], 3))
    pages = [reading.page(after, 5) for after in range(5)]
    assert (noting.head(), [noting.page(after, 5) for after in range(5)]) == (5, pages)
    monkeypatch.setattr(store, "read", None)
    assert [entry.incident.id for entry in noting.page(2, 5)[0]] == ["b", "c", "a"]
