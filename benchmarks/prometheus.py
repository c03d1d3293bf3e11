"""An hour of a cluster's counters, diagnosed from a real Prometheus, against only fetching them.

python -m benchmarks.prometheus. The counters are made up: a rail fabric at steady load, with one NIC that storms.
"""

import argparse
import json
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import polars as pl
import pyarrow as pa

from benchmarks.processes import FABRICSCOPE, launched, machine
from fabricscope.ingest.kafka.broker.tether import tethered

INTERVAL_S, SAMPLES, STORM = 15, 240, slice(160, 180)
RAILS, NODES_A_LEAF = 8, 32
_QUEUE = "qos_interfaces_interface_output_queues_queue_state_"
_PRIORITY = "qos_interfaces_interface_switch_priority_state_counters_"
_PORT = "interfaces_interface_state_counters_"

Series = tuple[dict[str, str], np.ndarray]


def cabling(gpus: int) -> list[tuple[str, str, str, str]]:
    """Each leaf serves one rail of 32 nodes, and has a link to each of 32 spines."""
    nics = [(node, rail) for node in range(gpus // RAILS) for rail in range(RAILS)]
    down = [(f"gpu{n}", f"ens{r}", f"leaf{n // NODES_A_LEAF * RAILS + r}", f"swp{n % NODES_A_LEAF}") for n, r in nics]
    leaves = range(gpus // NODES_A_LEAF)
    return down + [(f"leaf{n}", f"swp{32 + s}", f"spine{s}", f"swp{n}") for n in leaves for s in range(NODES_A_LEAF)]


def series_of(device: str, port: str, rng: np.random.Generator) -> Iterator[Series]:
    sent, none, paused_us = rng.normal(0.4, 0.02, SAMPLES) * 50e9 * INTERVAL_S, np.zeros(SAMPLES), np.zeros(SAMPLES)
    holds, held = (device, port) == ("gpu0", "ens0"), (device, port) == ("leaf0", "swp0")
    paused_us[STORM], sent[STORM] = INTERVAL_S * 1e6, 0 if held else sent[STORM]
    sent, rx_pause, tx_pause = (one.cumsum().round() for one in (sent, paused_us * held, paused_us * holds))
    if device.startswith("gpu"):
        nic = {"received_prio3_pause_duration": rx_pause, "transmitted_prio3_pause_duration": tx_pause}
        nic |= dict.fromkeys(("transmitted_prio3_bytes", "transmitted_bytes_phy", "received_bytes_phy"), sent)
        for name, values in (nic | {"received_crc_errors_phy": none}).items():
            yield {"__name__": f"node_ethtool_{name}", "instance": f"{device}:9100", "device": port}, values
        gauges = {"GPU_TEMP": (55, 70), "SM_CLOCK": (1980, 1981), "GPU_UTIL": (90, 101), "XID_ERRORS": (0, 1)}
        for name, limits in gauges.items():
            labels = {"instance": f"{device}:9400", "Hostname": device, "gpu": port[-1]}
            yield {"__name__": f"DCGM_FI_DEV_{name}", **labels}, rng.integers(*limits, SAMPLES)
        return
    depth = rng.integers(0, 20_000, SAMPLES) + 4e6 * held * (paused_us > 0)
    queue = {"transmit_octets": sent, "instant_queue_len": depth, "dropped_pkts": none, "ecn_marked_pkts": none}
    priority = {"in_pause_duration": rx_pause, "out_pause_duration": tx_pause}
    for stem, keys, leaves in (
        (_QUEUE, {"interface_interface_id": port, "queue_name": "3"}, queue),
        (_PRIORITY, {"interface_interface_id": port, "switch_priority_priority": "3"}, priority),
        (_PORT, {"interface_name": port}, {"in_octets": sent, "out_octets": sent, "in_errors": none}),
    ):
        for leaf, values in leaves.items():
            yield {"__name__": stem + leaf, "instance": "gnmic:9804", "source": f"{device}:9339", **keys}, values


def field(number: int, content: bytes) -> bytes:
    """A protobuf field of under 16 KB."""
    size = len(content)
    return bytes([number << 3 | 2, *((size & 127 | 128, size >> 7) if size > 127 else (size,))]) + content


def encoded(labels: dict[str, str], times_ms: np.ndarray, values: np.ndarray) -> bytes:
    """One series of a remote write. Each time takes six bytes as a varint."""
    samples = np.empty((SAMPLES, 18), np.uint8)
    samples[:, :3], samples[:, 11] = (0x12, 16, 0x09), 0x10
    samples[:, 3:11] = values.astype("<f8").view(np.uint8).reshape(-1, 8)
    samples[:, 12:] = (times_ms[:, None] >> np.arange(0, 42, 7)) & 127 | [128, 128, 128, 128, 128, 0]
    pairs = (field(1, field(1, name.encode()) + field(2, text.encode())) for name, text in sorted(labels.items()))
    return field(1, b"".join(pairs) + samples.tobytes())


def fill(url: str, links: list[tuple[str, str, str, str]], start_s: int) -> tuple[int, list[str]]:
    """Returns the count of series, and the metrics' names. Each device is scraped at a phase of its own."""
    ports: dict[str, list[str]] = {}
    for device, port in (end for link in links for end in (link[:2], link[2:])):
        ports.setdefault(device, []).append(port)
    rng, names = np.random.default_rng(1), list[str]()
    for device, own in ports.items():
        times_ms = (start_s + INTERVAL_S * np.arange(SAMPLES)) * 1000 + rng.integers(1, INTERVAL_S * 1000)
        series = [each for port in own for each in series_of(device, port, rng)]
        names += [labels["__name__"] for labels, _ in series]
        body = b"".join(encoded(labels, times_ms, values) for labels, values in series)
        urllib.request.urlopen(f"{url}/api/v1/write", pa.compress(body, "snappy", asbytes=True), timeout=120).close()
    return len(names), sorted(set(names))


def fetch(url: str, names: list[str], start_s: int) -> tuple[float, int]:
    """Seconds and bytes to ask for every raw sample as `analyze` does, three queries at a time, and read none."""

    def one(name: str, end_s: int) -> int:
        form = urlencode({"query": f"{name}[600s]", "time": end_s}).encode()
        with urllib.request.urlopen(f"{url}/api/v1/query", form, timeout=300) as reply:
            return len(reply.read())

    began, ends = time.monotonic(), range(start_s + 600, start_s + INTERVAL_S * SAMPLES + 1, 600)
    with ThreadPoolExecutor(3) as pool:
        size = sum(pool.map(one, names * len(ends), np.repeat(ends, len(names)).tolist()))
    return time.monotonic() - began, size


def cpu_s(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=2048, help="a multiple of 256; default: %(default)s")
    links, start_s = cabling(parser.parse_args().gpus), int(time.time()) - INTERVAL_S * SAMPLES
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as scratch:
        folder, url = Path(scratch), f"http://{address}"
        pl.DataFrame(links, ["a_device", "a_port", "b_device", "b_port"], orient="row").with_columns(
            speed_gbps=400
        ).write_csv(folder / "links.csv")
        (folder / "config.yml").write_text("{}\n")
        flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
        flags += [f"--web.listen-address={address}", "--web.enable-remote-write-receiver"]
        with tethered(["prometheus", *flags], folder / "log") as server:
            while "Server is ready" not in (folder / "log").read_text():
                if server.poll() is not None:
                    sys.exit((folder / "log").read_text())
                time.sleep(0.1)
            count, names = fill(url, links, start_s)
            before_s = cpu_s(server.pid), time.process_time()
            fetch_s, size = fetch(url, names, start_s)
            fetch_cpu_s, served_s = cpu_s(server.pid) + time.process_time() - sum(before_s), cpu_s(server.pid)
            period = "--from", start_s, "--to", start_s + INTERVAL_S * SAMPLES
            command = [*FABRICSCOPE, "analyze", url, folder / "links.csv", *period, "--format", "json"]
            with launched("analyze", [command], folder) as running:
                running.wait(900)
            served_s, said = cpu_s(server.pid) - served_s, running.logs[0].read_text()
    report, usage = json.JSONDecoder().raw_decode(said, said.index("{\n"))[0], running.usage
    found = [(each["kind"], each["root"]["device"], each["root"]["port"]) for each in report["incidents"]]
    took_s = usage.ended - usage.started
    print(f"{machine()}\n{count:,} series, {count * SAMPLES:,} samples, {size / 1e6:,.0f} MB; rows: {report['rows']}")
    print(f"only fetching: {fetch_s:.1f} s, and {fetch_cpu_s:.1f} CPU-s with the server's")
    print(f"analyze: {took_s:.1f} s, and {usage.cpu_s:.1f} CPU-s beside the server's {served_s:.1f}")
    print(f"ratio: {took_s / fetch_s:.2f}; peak {usage.peak_bytes / 1e9:.2f} GB; found {found}")
    if found != [("pause_storm", "gpu0", "ens0")]:
        sys.exit("the diagnosis is wrong")


if __name__ == "__main__":
    main()
