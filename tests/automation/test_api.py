import json
import urllib.error
import urllib.request
from contextlib import closing

import jsonschema
import pytest

import fabricscope
from fabricscope.config import Config
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.model.errors import InputError
from fabricscope.model.incident import JobImpact, Root
from fabricscope.model.units import DAY
from fabricscope.service.api import Api
from fabricscope.service.metrics import MetricsServer
from tests.alerts.harness import T0, incident

LIST = "/api/v1/incidents"


@pytest.fixture
def server(service):
    long_ago = {"start_ns": T0 - 3 * DAY, "end_ns": T0 - 2 * DAY}
    found = [
        incident("mild", severity="warn", root=Root(device="leaf1", port="p2")),
        incident("worst", harm=9, jobs=[JobImpact(job="4711", gpus=8)]),
        incident("over", resolved=True),
        incident("old", resolved=True, **long_ago),
    ]
    record_incidents(service.store, found, T0)
    with closing(MetricsServer("127.0.0.1", 0)) as server:
        server.api = Api(service.store, Config(alerts={"dashboard_url": "https://example.com"}), server.on_loopback)
        yield server


def ask(server, target, method="GET", **headers):
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}{target}", headers=headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply) if reply.headers["Content-Type"] == "application/json" else None


def ids(page):
    return [one["id"] for one in page["incidents"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", ["worst", "mild", "over"]),
        ("state=resolved", ["over"]),
        ("job=4711", ["worst"]),
        ("device=leaf1", ["mild"]),
        ("since=7d&state=resolved", ["old", "over"]),
        ("since=2020-09-13T14:26:00+02:00&state=resolved", ["over"]),
        (f"since={T0 + DAY}", ["worst", "mild"]),
    ],
)
def test_open_and_recent_incidents_come_most_harmful_first(server, query, expected):
    assert ids(ask(server, f"{LIST}?{query}")[1]) == expected


def test_pages_miss_and_repeat_nothing_while_the_order_changes(server, service):
    page = ask(server, f"{LIST}?limit=1&severity=warn")[1]
    seen = ids(page)
    record_incidents(service.store, [incident("mild", harm=99), incident("new", harm=50)], T0 + 9 * DAY)
    while page["next"]:
        page = ask(server, page["next"])[1]
        seen += ids(page)
    assert (seen, page["total"]) == (["worst", "mild", "over"], 3)
    assert ids(ask(server, LIST)[1]) == ["mild", "new", "worst"]


def test_answers_show_acknowledgements_and_are_as_the_description_says(server, service):
    assert ask(server, f"{LIST}/worst")[1]["acknowledged_by"] is None
    fabricscope.incidents(service.store).ack("worst", "on it", by="night shift")
    shown = ask(server, f"{LIST}/worst")[1]
    assert (shown["acknowledged_by"], shown["notes"][0]["text"]) == ("night shift", "on it")
    assert shown["url"] == "https://example.com/incident?id=worst"
    described = ask(server, "/api/v1/openapi.json")[1]
    for path, target in [
        (LIST, LIST),
        (LIST, f"{LIST}?limit=0"),
        *((LIST + "/{id}", f"{LIST}/{id}") for id in ("old", "x")),
    ]:
        status, body = ask(server, target)
        schema = described["paths"][path]["get"]["responses"][str(status)]["content"]["application/json"]["schema"]
        jsonschema.validate(body, schema | {"components": described["components"]})


@pytest.mark.parametrize(
    "query", ["state=shut", "limit=5000", "since=soon", "since=1-2", "cursor=x", "stat=open", "job=", "job=1&job=2"]
)
def test_a_wrong_parameter_is_refused_and_not_ignored(server, query):
    status, body = ask(server, f"{LIST}?{query}")
    assert status == 400
    assert body["error"]


def test_nothing_can_be_changed(server):
    assert [ask(server, f"{LIST}/worst", method)[0] for method in ("POST", "DELETE")] == [501, 501]


def test_beyond_loopback_only_a_token_lets_in_while_the_metrics_stay_open(server, service, tmp_path):
    assert ask(server, LIST, Host="example.com")[0] == 403
    server.api = Api(service.store, Config(), on_loopback=False)
    assert [ask(server, path)[0] for path in (LIST, f"{LIST}/worst", "/metrics", "/healthz")] == [403, 403, 200, 200]

    config = Config(api={"token": {"file": tmp_path / "token"}})
    with pytest.raises(InputError, match="cannot read a secret"):
        Api(service.store, config, on_loopback=False)
    (tmp_path / "token").write_text("first\n")
    server.api = Api(service.store, config, on_loopback=False)
    tried = ["", "Bearer ", "Bearer é", "Basic first", "Bearer first"]
    assert [ask(server, LIST, Authorization=one)[0] for one in tried] == [401, 401, 401, 401, 200]
    assert ask(server, "/metrics")[0] == 200
    (tmp_path / "token").write_text("second")
    assert [ask(server, LIST, Authorization=f"Bearer {one}")[0] for one in ("first", "second")] == [401, 200]
