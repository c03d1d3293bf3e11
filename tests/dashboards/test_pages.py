"""Every view on every shape of store, without a browser."""

import json

import polars as pl
import pytest
from streamlit.testing.v1 import AppTest

from fabricscope.analytics.sql.window import Window
from fabricscope.cli.commands.report import command as report
from fabricscope.dashboards import charts
from fabricscope.dashboards.parts import result_chart
from fabricscope.dashboards.report import incident_report
from fabricscope.dashboards.spelling import spell
from fabricscope.dashboards.visit import Site
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.incident import JobImpact, Root, Victim
from fabricscope.model.status import ServiceStatus
from fabricscope.model.units import MS, US
from tests.sql import stores
from tests.sql.stores import ODD, append, at, collective_rows, record, storm

VIEWS = [
    *((page, {}) for page in ("overview", "incident", "fabric", "jobs", "review", "sql", "pipeline")),
    ("fabric", {"by": "plane"}),
    ("fabric", {"device": ODD}),
    ("fabric", {"device": ODD, "port": "p1"}),
    *(("jobs", {"view": view}) for view in ("ranks", "compare", "all")),
    ("capacity", {"view": "audit"}),
]


def odd_names(path):
    store = stores.build(path, job=ODD)
    append(store, "links", [{"a_device": ODD, "a_port": "p1", "b_device": "leaf0", "b_port": ODD, "speed_gbps": 100.0}])
    append(store, "devices", [{"device": ODD, "role": "host", "plane": ODD}])
    append(store, "queues", [stores.queue_row(second, ODD, "p1") for second in range(9)])
    victims = (Victim(device="leaf0", port=ODD, paused_by=ODD),)
    named = {"summary": ODD, "action": ODD, "missing": (ODD,), "jobs": (JobImpact(job=ODD, gpus=1),), "harm": 1}
    record(store, storm(id=ODD, root=Root(device=ODD, port="p1"), victims=victims, **named))
    store.save_status(ServiceStatus(worker_id=ODD, updated_ns=at(60), advisories={"n1_headroom": ODD}))
    return store


def frames_without_topology(path):
    """20 ms of 100 us samples."""
    store, row = Store.create(path), {"device": ODD, "port": "p1", "queue": 3, "interval_ns": 100 * US}
    append(store, "queues", [row | {"ts_ns": at(0) + n * 100 * US, "pfc_rx_per_s": 10.0 * n} for n in range(201)])
    record(store, storm(root=Root(), start_ns=at(0) + MS, detected_ns=at(0) + 2 * MS, last_seen_ns=at(0) + 3 * MS))
    return store


def jobs_without_times(path):
    store = Store.create(path)
    append(
        store,
        "collectives",
        [row | {"start_ns": None, "step": None} for step in range(9) for row in collective_rows("a", step)],
    )
    record(
        store,
        storm(kind="straggler", root=Root(job="a", ranks=(2,)), victims=(), start_ns=0, detected_ns=0, last_seen_ns=0),
    )
    return store


def one_sample(path):
    store = Store.create(path)
    append(store, "ports", [{"ts_ns": at(0), "device": ODD, "port": "p1", "up": True}])
    append(store, "collectives", [row | {"duration_ns": None} for row in collective_rows("a", 0)][:1])
    return store


def script(site, page):
    from fabricscope.dashboards.app import show

    show(site, page)


def shown(store, page, selection):
    app = AppTest.from_function(script, args=(Site(store), page), default_timeout=120)
    app.query_params.update(selection)
    app.run()
    assert not app.exception, (page, selection, app.exception[0].stack_trace)
    figures = [json.dumps(json.loads(one.proto.spec)) for one in app.get("plotly_chart")]
    return "\n".join([*(one.proto.body for one in app.get("html")), *figures])


@pytest.mark.parametrize("build", [odd_names, frames_without_topology, jobs_without_times, one_sample])
def test_every_view_renders_and_names_stay_text(tmp_path, build):
    store = build(tmp_path)
    for page, selection in VIEWS:
        text = shown(store, page, selection)
        assert "cannot be shown" not in text
        assert "<img" not in text
    for incident in store.incidents():
        body = incident_report(store, incident).partition("</head>")[2]
        assert "<img" not in body
        assert "\\u003cimg" not in body


@pytest.mark.parametrize(
    ("page", "selection", "words"),
    [
        ("overview", {"last": "soon"}, "is not a duration"),
        ("overview", {"from": "2020-01-01", "to": "2020-01-02"}, "No samples in this range"),
        ("incident", {"id": "gone"}, "no incident gone"),
        ("fabric", {"device": "nobody", "signal": "none"}, "Nothing here reports"),
        ("fabric", {"device": "host1", "port": "p1", "queue": "x"}, "leaf0:p2"),
        ("jobs", {"view": "compare", "split": "noon"}, "is not a time"),
        ("jobs", {"view": "compare", "compare": "earlier"}, "did not run in both"),
        ("capacity", {"fail": "spine9"}, "no device"),
    ],
)
def test_a_link_that_leads_nowhere_says_why(known, page, selection, words):
    assert words in shown(known, page, selection)


def test_every_page_warns_of_a_dead_service(tmp_path):
    store = one_sample(tmp_path)
    store.save_status(ServiceStatus(worker_id="one", updated_ns=at(0)))
    for page in ("overview", "fabric", "jobs", "capacity", "sql"):
        text = shown(store, page, {})
        assert "has not answered" in text
        assert 'fs-healthy"' not in text


def test_a_gap_breaks_the_line():
    rows = pl.DataFrame({"line": "a", "ts_ns": [at(n) for n in (0, 1, 2, 3, 30, 31)], "value": 1.0})
    drawn = charts.over_time([charts.Panel("Drops", "count", rows)], Window(at(0), at(31)), [], 100)
    assert drawn["data"][0]["y"] == [1, 1, 1, 1, None, 1, 1]


@pytest.mark.parametrize("length_ns", [20 * MS, 3600 * 10**9])
def test_a_dragged_place_is_the_time_drawn_there(length_ns):
    time = charts.TimeAxis(Window(at(7), at(7) + length_ns))
    assert time.time_at(time.place(at(7) + 1300 * US)) == at(7) + 1300 * US


def test_a_result_is_charted_by_what_its_columns_are():
    rows = pl.DataFrame({"device": [ODD, "b"], "n": [1, 2], "load": [0.5, None], "ts_ns": [at(1), at(9)]})
    across, up, _ = result_chart.candidates(rows)
    assert (across[0], up) == ("ts_ns", ["load", "n"])
    (bars,) = result_chart.draw(rows, "device", "load", None)["data"]
    assert (bars["type"], bars["x"][0][:8]) == ("bar", "=1+1&lt;")
    assert len(result_chart.draw(rows, "ts_ns", "n", "device")["data"]) == 2


def test_human_units():
    cases = [
        (0.0, "fraction"),
        (1e-6, "fraction"),
        (0.99999, "fraction"),
        (12345.0, "per s"),
        (10.0, "count"),
        (None, "B"),
    ]
    assert [spell(*case) for case in cases] == ["0%", "<0.01%", "100%", "12,345/s", "10", "unknown"]


def test_the_report_command(known, tmp_path):
    report(known.path, out=tmp_path / "storm.html")
    assert "Isolate host3." in (tmp_path / "storm.html").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="no incident has the id"):
        report(known.path, "gone", tmp_path / "storm.html")
