import json
import re
import subprocess
import time
from contextlib import closing
from urllib.parse import quote

import polars as pl
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fabricscope.analytics.alerts import Delivery
from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.model.derived_tables import TAILS
from fabricscope.model.errors import UnavailableError
from fabricscope.model.incident import Root
from fabricscope.model.status import PartitionStatus, ServiceStatus
from fabricscope.model.units import MINUTE
from fabricscope.service import metrics
from fabricscope.service.metrics import MetricsServer
from tests.alerts.harness import CONFIGS, get, incident
from tests.environment import REPOSITORY, free_port, require
from tests.waiting import eventually

ODD = 'leaf"1\\\n'


def tails(*rows):
    return TAILS.complete(pl.DataFrame(rows, schema=["start_ns", "job", "op", "ratio", "status"], orient="row"))


@pytest.fixture
def server():
    with closing(MetricsServer("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def busy(server):
    ends = [("q", 15), ("q", 12), ("unknown", None)]
    status = ServiceStatus(
        worker_id="w",
        updated_ns=time.time_ns(),
        last_message_ns=time.time_ns() - 10 * MINUTE,
        watermark_ns=5 * 10**9,
        partitions=[PartitionStatus(topic=topic, partition=0, position=10, end=end) for topic, end in ends],
        rows={"queues": 900, "rejects": 4},
        detectors={"pause": "finding"},
        n1_utilization=1.4,
        clocks_ahead_ns={"leaf1": 300 * 10**9},
        advisories={"ecn_drift": "Tune again."},
    )
    recent = tails(
        (1, "llm", "all_reduce", 9.0, "warning"),
        (2, "llm", "all_reduce", 1.1, "healthy"),
        (2, "llm", "all_reduce", 3.0, "degraded"),
        (2, "llm", "all_reduce", 70.0, "unknown"),
    )
    incidents = [incident(root=Root(device=ODD)), incident("b", resolved=True)]
    server.update(status, incidents, recent, [Delivery("oncall", 2, 5, 1, False)])
    return server


def page(server, path="metrics"):
    return get(f"http://127.0.0.1:{server.port}/{path}")


def samples(server):
    return {
        (sample.name.removeprefix("fabricscope_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page(server))
        for sample in family.samples
    }


def test_the_figures(busy):
    found = samples(busy)
    expected = {
        ("consumer_lag_messages", "q"): 7,
        ("rows_total", "queues"): 900,
        ("rejects_total",): 4,
        ("incidents_open", "page"): 1,
        ("incidents_open", "warn"): 0,
        ("incident_roots", "pause_storm", "host", ODD, "page"): 1,
        ("tail_ratio", "all_reduce", "llm"): 3,
        ("detector_outcome", "pause", "finding"): 1,
        ("detector_outcome", "pause", "healthy"): 0,
        ("n1_utilization_ratio",): 1.4,
        ("advisory", "ecn_drift"): 1,
        ("alert_backlog", "oncall"): 2,
        ("alert_receiver_up", "oncall"): 0,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert ("consumer_lag_messages", "unknown") not in found
    assert 600 <= found["data_age_seconds",] < samples(busy)["data_age_seconds",]


def test_a_process_that_does_not_diagnose_counts_no_incidents(server):
    status = ServiceStatus(worker_id="w", updated_ns=time.time_ns())
    server.update(status)
    assert ("incidents_open", "page") not in samples(server)
    server.update(status, [])
    assert samples(server)["incidents_open", "page"] == 0


def test_series_are_bounded_and_the_unknown_is_absent(server):
    incidents = [incident(str(n), root=Root(device=f"{n}" + "x" * 5000), harm=n) for n in range(2000)]
    many = tails(*((1, f"job{n}", "all_reduce", 1.0 + n, "warning") for n in range(2000)))
    server.update(ServiceStatus(worker_id="w", updated_ns=0), incidents, many)
    found = samples(server)
    assert len(found) < 100
    assert len(page(server)) < 20_000
    assert found["incident_roots", "pause_storm", "host", "other", "page"] == 1980
    assert found["tail_ratio", "all_reduce", "job1999"] == 2000
    assert not {("n1_utilization_ratio",), ("watermark_timestamp_seconds",)} & found.keys()


def test_probes_follow_the_services_loop(server, monkeypatch):
    assert (page(server, "healthz"), page(server, "readyz")) == ("OK\n", None)
    server.update(ServiceStatus(worker_id="w", updated_ns=0))
    assert page(server, "readyz") == "OK\n"
    monkeypatch.setattr(metrics, "STALLED_S", 0)
    assert page(server, "healthz") is None


def test_a_port_that_is_taken(server):
    with pytest.raises(UnavailableError, match=f"cannot serve /metrics on 127.0.0.1:{server.port}"):
        MetricsServer("127.0.0.1", server.port)


def test_promtool_accepts_the_metrics_the_config_and_the_rules(busy):
    require("promtool")
    for command in ("check metrics", "check config prometheus.yml", "test rules rules.test.yml"):
        arguments = ["promtool", *command.split()]
        done = subprocess.run(arguments, input=page(busy), capture_output=True, text=True, cwd=CONFIGS, check=False)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_use_and_the_manual_lists_the_metrics_that_exist(busy):
    names = {key[0] for key in samples(busy) if not key[0].startswith("process_")}
    assert set(re.findall(r"fabricscope_(\w+)", (CONFIGS / "rules.yml").read_text())) <= names
    assert set(re.findall(r"`fabricscope_(\w+)", (REPOSITORY / "docs/alerts.md").read_text())) == names


def test_a_real_prometheus_scrapes_it_and_a_shipped_rule_sees_stale_data(busy, tmp_path):
    require("prometheus")
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
        "rule_files": [str(CONFIGS / "rules.yml")],
        "scrape_configs": [{"job_name": "fabricscope", "static_configs": [{"targets": [f"127.0.0.1:{busy.port}"]}]}],
    }
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        reply = get(f"http://{address}/api/v1/query?query={quote(expression)}")
        return reply and json.loads(reply)["data"]["result"]

    with tethered(["prometheus", *flags], tmp_path / "log"):
        eventually(lambda: query('ALERTS{alertname="FabricscopeNoData"}'))
        assert query("fabricscope_incident_roots")[0]["metric"]["root"] == ODD
