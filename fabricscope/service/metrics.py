"""/metrics, /healthz and /readyz. The number of series is bounded, whatever the size of the fabric."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, get_args

import polars as pl
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fabricscope.analytics.alerts import Delivery
from fabricscope.analytics.alerts.dispatcher import STALLED_S
from fabricscope.model.errors import UnavailableError
from fabricscope.model.http_access import is_loopback
from fabricscope.model.incident import Incident, Severity, by_harm
from fabricscope.model.status import ServiceStatus
from fabricscope.model.tables import REJECTS
from fabricscope.model.units import SECOND
from fabricscope.service.api import Api

MAX_ROOTS = 20
MAX_TAILS = 50
_MAX_NAMES = 100
_LABEL_CHARS = 120
_OUTCOMES = ("healthy", "finding", "not_enough_data", "error")

# By the tuple of label values, or one number without labels.
_Samples = Mapping[Any, float] | float | None


def _family(name: str, text: str, samples: _Samples, labels: Sequence[str] = ()) -> Metric:
    """A name that ends in _total is a counter. What is unknown has no sample."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fabricscope_{name}", text, labels=labels)
    given = {} if samples is None else samples if isinstance(samples, Mapping) else {(): samples}
    # Names that differ only beyond the cut would be one series twice, which fails the whole scrape.
    cut = {tuple(value[:_LABEL_CHARS] for value in key): number for key, number in reversed(list(given.items()))}
    for key in sorted(cut):
        family.add_metric(key, cut[key])
    return family


def _pipeline(status: ServiceStatus) -> Iterator[Metric]:
    lag: Counter[tuple[str, ...]] = Counter()
    unknown = {partition.topic for partition in status.partitions if partition.lag is None}
    for partition in status.partitions:
        if partition.topic not in unknown:
            lag[partition.topic,] += partition.lag or 0
    rows = {(table,): count for table, count in status.rows.items() if table != REJECTS.name}
    outcomes = {
        (name, outcome): float(outcome == latest)
        for name, latest in sorted(status.detectors.items())[:_MAX_NAMES]
        for outcome in _OUTCOMES
    }
    watermark = None if status.watermark_ns is None else status.watermark_ns / SECOND
    advisories = {(name,): 1 for name in sorted(status.advisories)[:_MAX_NAMES]}
    yield _family("consumer_lag_messages", "Messages not read yet.", lag, ["topic"])
    yield _family("partitions", "Partitions assigned to this worker.", len(status.partitions))
    yield _family("correlator", "1 in the process that diagnoses and alerts.", status.correlator)
    yield _family("lost_messages_total", "Messages that Kafka dropped before they were read.", status.lost_messages)
    yield _family("catching_up", "1 while a backlog is being read.", status.catching_up)
    yield _family("watermark_timestamp_seconds", "Event time up to which data has been diagnosed.", watermark)
    yield _family("rows_total", "Rows received.", rows, ["table"])
    yield _family("rejects_total", "Rows and messages that could not be used.", status.rows.get(REJECTS.name, 0))
    yield _family("late_rows_total", "Rows that came after their time had been diagnosed.", status.late_rows)
    yield _family("resets_total", "Samples in which a device's counter had been reset.", status.counter_resets)
    clocks = {(name,): ns / SECOND for name, ns in sorted(status.clocks_ahead_ns.items())[:MAX_ROOTS]}
    yield _family("clock_ahead_seconds", "How far a device's clock is ahead; negative if behind.", clocks, ["device"])
    yield _family("detector_outcome", "1 for each detector's latest outcome.", outcomes, ["detector", "outcome"])
    yield _family("n1_utilization_ratio", "Load between switches after the worst failure.", status.n1_utilization)
    yield _family("advisory", "1 for each planning warning in force.", advisories, ["name"])


def _incidents(incidents: Iterable[Incident] | None) -> Iterator[Metric]:
    if incidents is None:
        return
    still_open = by_harm([incident for incident in incidents if incident.state == "open"])
    counts = {(severity,): sum(one.severity == severity for one in still_open) for severity in get_args(Severity)}
    roots = Counter(
        (one.kind, one.severity, one.layer, str(one.root) if rank < MAX_ROOTS else "other")
        for rank, one in enumerate(still_open)
    )
    yield _family("incidents_open", "Open incidents, silenced ones included.", counts, ["severity"])
    text = f"Open incidents by root. Beyond the {MAX_ROOTS} most harmful, the root is `other`."
    yield _family("incident_roots", text, roots, ["kind", "severity", "layer", "root"])


def _tails(tails: pl.DataFrame | None) -> Iterator[Metric]:
    worst = {}
    if tails is not None and not tails.is_empty():
        judged = tails.filter(pl.col("status") != "unknown").drop_nulls("ratio")
        latest = judged.filter(pl.col("start_ns").eq_missing(pl.col("start_ns").max().over("job", "op")))
        ratios = latest.group_by("job", "op").agg(pl.max("ratio")).sort("ratio", "job", "op", descending=True)
        worst = {(job, op): ratio for job, op, ratio in ratios.head(MAX_TAILS).iter_rows()}
    text = f"P99 over P50 in the latest window, of the worst communicator and size; the {MAX_TAILS} highest."
    yield _family("tail_ratio", text, worst, ["training_job", "op"])


def _deliveries(deliveries: Sequence[Delivery]) -> Iterator[Metric]:
    for name, field, text in (
        ("alert_backlog", "backlog", "Notices that the receiver is owed."),
        ("alert_receiver_up", "healthy", "0 from a failed delivery until the receiver has all that it is owed."),
        ("alerts_delivered_total", "delivered", "Notices that the receiver has accepted."),
        ("alert_failures_total", "failures", "Attempts at delivery that failed."),
    ):
        yield _family(name, text, {(one.receiver,): getattr(one, field) for one in deliveries}, ["receiver"])


@dataclass(eq=False)
class _Latest:
    families: list[Metric]
    updated_s: float
    heard_ns: int

    def collect(self) -> Iterator[Metric]:
        """Ages are worked out at each scrape, so that they go on rising when the service is stuck."""
        yield from self.families
        age = max(0.0, (time.time_ns() - self.heard_ns) / SECOND)
        yield _family("data_age_seconds", "Time since telemetry last arrived, or since the start if none has.", age)
        yield _family("status_age_seconds", "Time since the service's loop last reported.", self.age_s)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.updated_s


class MetricsServer:
    """Listens as soon as it is made. Port 0 picks a free one."""

    def __init__(self, host: str, port: int) -> None:
        latest = self._latest = _Latest([], time.monotonic(), time.time_ns())
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(latest)
        self.api: Api | None = None
        """Answers what is under /api, once there is a store."""
        outer = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                code: int
                if outer.api and self.path.startswith("/api/"):
                    code, body, headers = outer.api.answer(self.path, self.headers)
                else:
                    code, body = _answer(self.path.partition("?")[0], latest, registry)
                    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
                self.send_response(code)
                for name, value in {**headers, "Content-Length": str(len(body))}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: Any) -> None:
                pass

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            def handle_error(self, *_: Any) -> None:
                """A scraper that hangs up is no reason for a traceback."""

        try:
            self._server = Server((host, port), Handler)
        except OSError as error:
            raise UnavailableError(
                f"cannot serve /metrics on {host}:{port}: {error.strerror}; choose another address"
            ) from None
        self.port: int = self._server.server_address[1]
        self.on_loopback = is_loopback(str(self._server.server_address[0]))
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()

    def update(
        self,
        status: ServiceStatus,
        incidents: Iterable[Incident] | None = None,
        tails: pl.DataFrame | None = None,
        deliveries: Sequence[Delivery] = (),
    ) -> None:
        """`tails` holds recent rows of that table. Call it every few seconds: /healthz fails when the calls stop."""
        latest = self._latest
        latest.families = [*_pipeline(status), *_incidents(incidents), *_tails(tails), *_deliveries(deliveries)]
        latest.updated_s, latest.heard_ns = time.monotonic(), status.last_message_ns or latest.heard_ns

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _answer(path: str, latest: _Latest, registry: CollectorRegistry) -> tuple[int, bytes]:
    if path == "/metrics":
        return 200, generate_latest(registry)
    if path.startswith("/api/"):
        return 503, b"Starting.\n"
    if path not in ("/healthz", "/readyz"):
        return 404, b"Try /metrics, /healthz, /readyz or /api/v1/incidents.\n"
    if latest.age_s > STALLED_S:
        return 503, b"The service's loop has stalled.\n"
    return (503, b"Starting.\n") if path == "/readyz" and not latest.families else (200, b"OK\n")
