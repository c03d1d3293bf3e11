"""Real Prometheus-compatible servers on loopback, and history to fill them with."""

import subprocess
import urllib.request
from contextlib import contextmanager

import yaml

from fabricscope.ingest.kafka.broker.tether import tethered
from tests.alerts.harness import get
from tests.environment import free_port, require
from tests.waiting import eventually

QUEUE, PRIORITY = "qos_interfaces_interface_output_queues_queue_state_", "qos_interfaces_interface_switch_priority_"
# A column's metric from gnmic on a switch, its metric from node_exporter on a host, and their unit.
METRICS = {
    "tx_bytes": (f"{QUEUE}transmit_octets", "node_ethtool_transmitted_prio3_bytes", 1),
    "depth_bytes": (f"{QUEUE}instant_queue_len", None, 1),
    "pfc_rx_pause_ns": (
        f"{PRIORITY}state_counters_in_pause_duration",
        "node_ethtool_received_prio3_pause_duration",
        1000,
    ),
    "pfc_tx_pause_ns": (
        f"{PRIORITY}state_counters_out_pause_duration",
        "node_ethtool_transmitted_prio3_pause_duration",
        1000,
    ),
}


def exported(row):
    """A row of `queues` as the lines of an exporter's page, without their time."""
    for column, (on_switch, on_host, unit) in METRICS.items():
        if row[column] is None:
            continue
        value, key = row[column] // unit, "queue_name" if QUEUE in on_switch else "switch_priority_priority"
        if not row["device"].startswith("host"):
            labels = f'source="{row["device"]}:9339",interface_interface_id="{row["port"]}",{key}="3"'
            yield f"{on_switch}{{{labels}}} {value}"
        elif on_host:
            yield f'{on_host}{{node="{row["device"]}",device="{row["port"]}"}} {value}'


@contextmanager
def prometheus(folder, *flags, history=(), config=None, port=None):
    """Gives its URL. `history` is pairs of a page's line and its time in ns."""
    require("prometheus", "promtool")
    folder.mkdir(exist_ok=True)
    if history:
        (folder / "history").write_text("".join(f"{line} {ts_ns / 1e9}\n" for line, ts_ns in history) + "# EOF\n")
        backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data"]
        subprocess.run(backfill, check=True, capture_output=True)
    (folder / "config.yml").write_text(yaml.safe_dump(config or {}))
    address = f"127.0.0.1:{port or free_port()}"
    places = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    with tethered(["prometheus", *places, f"--web.listen-address={address}", *flags], folder / "log"):
        eventually(lambda: "Server is ready" in (folder / "log").read_text())
        yield f"http://{address}"


@contextmanager
def victoria_metrics(folder, *flags, history):
    require("victoria-metrics")
    folder.mkdir()
    url = f"http://127.0.0.1:{free_port()}"
    settings = [
        f"-storageDataPath={folder}/data",
        f"-httpListenAddr={url.removeprefix('http://')}",
        "-retentionPeriod=100y",
    ]
    with tethered(["victoria-metrics", *settings, "-memory.allowedBytes=200MB", *flags], folder / "log"):
        eventually(lambda: get(f"{url}/health"))
        text = "".join(f"{line} {ts_ns // 10**6}\n" for line, ts_ns in history)
        urllib.request.urlopen(f"{url}/api/v1/import/prometheus", text.encode(), timeout=60).close()
        eventually(lambda: f"vm_rows_added_to_storage_total {len(history)}\n" in get(f"{url}/metrics"))
        get(f"{url}/internal/force_flush")
        yield url
