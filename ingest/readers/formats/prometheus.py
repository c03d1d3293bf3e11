"""Prometheus text from node_exporter and rdma_exporter. Values stay text: a client library would make them floats."""

import re
from collections.abc import Iterable

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_LABEL = r'\s*([a-zA-Z_]\w*+)\s*=\s*"((?:[^"\\]|\\.)*+)"\s*,?'
_SAMPLE = re.compile(
    rf"(?P<name>[a-zA-Z_:][\w:]*+)(?:\{{(?P<labels>(?:{_LABEL})*+)\s*\}})?\s+(?P<value>[-+.\dNI]\S*)(?:\s+(?P<time>[\d.]+))?(?:\s+#.*)?"
)
_WORDS = {"received": "rx", "transmitted": "tx"}
_AVERAGES = (
    "NCCL Inspector's Prometheus files hold means or single operations, which give no tail. "
    "Use its JSON output: leave NCCL_INSPECTOR_PROM_DUMP unset."
)


def recognises(source: Source) -> bool:
    lines = [line.strip() for line in source.head.split("\n", 200)[:200]]
    samples = [match for line in lines if (match := _SAMPLE.fullmatch(line))]
    return bool(samples) and (
        any(match["labels"] for match in samples) or any(line.startswith("# TYPE ") for line in lines)
    )


def read(source: Source, reading: InputReading) -> None:
    read_lines(source.lines(), reading)


def parse_line(line: str) -> tuple[str, dict[str, str], str, str | None]:
    """Name, labels, value and time."""
    match = _SAMPLE.fullmatch(line)
    if match is None:
        raise ValueError("not a Prometheus sample")
    labels = {key: re.sub(r"\\(.)", r"\1", value) for key, value in re.findall(_LABEL, match["labels"] or "")}
    return match["name"], labels, match["value"], match["time"]


def read_lines(lines: Iterable[tuple[int, str]], reading: InputReading) -> None:
    # A port's counters are spread over the page, and some are summed, so they are gathered first.
    ports: dict[tuple[str | None, str | None, str, str | None], dict[str, str]] = {}
    netdevs: dict[tuple[str | None, str], str] = {}
    page_time = None
    for reading.position, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        with reading.rejecting(line):
            name, labels, value, stamp = parse_line(line.strip())
            host = (
                labels.get("hostname") or labels.get("node") or re.sub(r":\d+$", "", labels.get("instance", "")) or None
            )
            port = ":".join(labels[key] for key in ("device", "port") if key in labels) or labels.get("interface")
            if name == "node_time_seconds":
                page_time = scalars.timestamp(value)
            elif name == "node_uname_info" and "nodename" in labels:
                reading.given.setdefault("device", labels["nodename"])
            elif name.startswith("nccl_"):
                reading.note(_AVERAGES)
            if port and labels.get("netdev"):
                netdevs[host, port] = labels["netdev"]
            if port:
                ports.setdefault((host, stamp, port, labels.get("priority")), {})[_path(name, labels)] = value
            else:
                reading.unmapped(name)
    for (host, stamp, port, priority), values in ports.items():
        # On RoCE the topology knows the port by its network interface.
        tags = {"port": netdevs.get((host, port), port)} | ({"queue": priority} if priority else {})
        with reading.rejecting(tags):
            ts_ns = page_time if page_time and not stamp else reading.time(stamp)
            reading.counters(reading.detail("device", host), ts_ns, tags, values)


def _path(name: str, labels: dict[str, str]) -> str:
    """The counter's name at its origin, so that it shares the rules of ethtool and sysfs."""
    if name.startswith("node_ethtool_"):
        return "ethtool/" + "_".join(_WORDS.get(word, word) for word in name.removeprefix("node_ethtool_").split("_"))
    if name.startswith("node_infiniband_"):
        return name.replace("node_infiniband_", "node_infiniband/", 1)
    if name.startswith("rdma_"):
        direction = f"_{labels['direction']}" if "direction" in labels else ""
        return f"rdma/{name.removeprefix('rdma_').removesuffix('_total')}{direction}"
    return name
