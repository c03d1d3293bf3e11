"""`analyze URL`: against a made-up server for what can go wrong, and against the real ones."""

import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

import fabricscope
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.readers.prometheus.assembly import assembler_of
from fabricscope.ingest.readers.prometheus.selectors import selectors_for
from fabricscope.ingest.readers.reading import Session
from fabricscope.model.errors import FabricscopeError
from tests.environment import REPOSITORY, require
from tests.readers.harness import SECOND, T0, read, write
from tests.site.servers import exported, prometheus, victoria_metrics
from tests.site.test_metric_names import LINES, OWN_RULES, answer, assert_has_every_line, octets

PERIOD = {"from_time": str(T0), "to_time": str(T0 + 30 * SECOND)}
WHOLE = json.dumps(answer(octets([(-15, 1), (0, 2), (15, 3), (30, 4)])), separators=(",", ":"))


@contextmanager
def made_up(*replies, tls=None):
    """Gives its URL and the headers that it got. A reply is a status, a body, and how many bytes of it to hold back."""
    heard, replies = [], list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, '{"status":"success","data":["ifHCInOctets","go_threads"]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(*(replies.pop(0) if replies[1:] else replies[0]))

        def reply(self, status, body, missing=0):
            heard.append(self.headers)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def test_it_tries_again_and_takes_the_address_of_the_web_page():
    with made_up((503, "busy"), (200, WHOLE)) as (url, _):
        assert read(f"{url}/graph", **PERIOD)["ports"]["rx_bytes"].to_list() == [2, 3, 4]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, WHOLE[:-1] + ',"warnings":["no store matched"]}'), "partial: no store matched"),
        ((200, WHOLE.replace('"data"', '"isPartial":true,"data"')), "partial"),
        ((200, WHOLE[:-20], 20), "broke off"),
        ((200, WHOLE[:-20]), "cannot be read"),
        ((200, "<html>sign in</html>"), "no Prometheus API"),
        ((401, "token=hunter2"), "401 Unauthorized: give readers.prometheus.bearer_token"),
        ((302, ""), "redirects are not followed"),
    ],
)
def test_less_than_the_whole_answer_is_an_error(reply, cause):
    with made_up(reply) as (url, _), pytest.raises(FabricscopeError, match=cause) as caught:
        read(f"{url}?token=hunter2", prometheus={"retries": 0}, **PERIOD)
    assert "hunter2" not in str(caught.value)


def test_secrets_and_a_private_ca(tmp_path, monkeypatch):
    require("openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("TENANT", "east")
    tenant, secret = {"X-Scope-OrgID": {"env": "TENANT"}}, {"file": write(tmp_path, "secret", "s3\n")}
    with made_up((200, WHOLE), tls=tls) as (url, heard):
        with pytest.raises(FabricscopeError, match="ca_file"):
            read(url, **PERIOD)
        read(url, prometheus={"ca_file": certificate, "bearer_token": secret, "headers": tenant}, **PERIOD)
        read(url, prometheus={"ca_file": certificate, "username": "u", "password": secret}, **PERIOD)
    sent = [(each["Authorization"], each["X-Scope-OrgID"]) for each in heard]
    assert sent == [("Bearer s3", "east")] * 2 + [("Basic dTpzMw==", None)] * 2
    with pytest.raises(FabricscopeError, match="keep credentials out of the URL"):
        read("http://user:hunter2@127.0.0.1:1")


@pytest.mark.parametrize("label", ["Hostname", "ifDescr", "gpu_id", "port_name"])
def test_a_query_is_split_by_any_label_of_an_exporter_or_of_ones_own_rule(label):
    assembler = assembler_of(Session(ReaderSettings(paths=OWN_RULES), print))
    (whole,) = selectors_for(["acme_paused_us"], assembler, None)
    known, rest = whole.split(lambda asked: ["a", "b"] if asked == label else [])
    assert str(known) == f'{{{label}=~"a|b",__name__=~"acme_paused_us"}}'
    assert str(rest) == f'{{__name__=~"acme_paused_us",{label}!~"a|b"}}'
    assert rest.split(lambda asked: ["a", "b"] if asked == label else []) == []


def storm(interval_ns):
    """The example's storm, slowed down to this poll interval, and its links."""
    example = REPOSITORY / "examples/pause-storm"
    queues = read(example)["queues"].filter(pl.col("ts_ns").rank("dense") % 5 == 1)
    first_ns, second_ns = queues["ts_ns"].unique().sort()[:2]
    factor = interval_ns / (second_ns - first_ns)
    slowed = queues.with_columns(
        (pl.col("tx_bytes", "pfc_rx_pause_ns", "pfc_tx_pause_ns") * factor).cast(pl.Int64),
        ts_ns=T0 + (pl.col("ts_ns").rank("dense").cast(pl.Int64) - 1) * interval_ns,
    )
    return slowed, example / "links.csv"


@pytest.mark.slow
def test_the_same_history_gives_the_same_incident_from_each_server_within_its_limits(tmp_path):
    queues, links = storm(15 * SECOND)
    history = [(line, row["ts_ns"]) for row in queues.iter_rows(named=True) for line in exported(row)]
    twin = [(line.replace("}", ',replica="b"}'), ts_ns + 4 * SECOND) for line, ts_ns in history if "leaf0" in line]
    history = [(line.replace("}", ',replica="a"}'), ts_ns) for line, ts_ns in history]
    exporters = [(line, T0 - 600 * SECOND) for line in LINES]
    everything = sorted([*exporters, *history, *twin], key=lambda sample: sample[1])
    config = write(tmp_path, "config.yaml", {"readers": {"from_time": T0, "to_time": queues["ts_ns"].max()}})
    sacct = write(tmp_path, "sacct", f"JobID|Start|State|NodeList\n7|{T0 // SECOND}|RUNNING|host[6,17]\n")
    found = []
    for server in (
        prometheus(tmp_path / "p", "--query.max-samples=300", history=everything),
        victoria_metrics(
            tmp_path / "v", "-search.maxExportSeries=20", "-search.maxUniqueTimeseries=20", history=everything
        ),
    ):
        with server as url:
            analysis = fabricscope.analyze([url, links, sacct], config=config)
            assert_has_every_line(
                read(url, paths=OWN_RULES, from_time=str(T0 - 600 * SECOND), to_time=str(T0 - SECOND))
            )
        assert analysis.rows["queues"] == queues.height
        found.append(analysis.incidents)
    assert found[0] == found[1]
    assert [(one.kind, str(one.root), [job.job for job in one.jobs]) for one in found[0]] == [
        ("pause_storm", "host6:p1", ["7"])
    ]
