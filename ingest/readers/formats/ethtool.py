"""`ethtool -S`."""

import re

from fabricscope.ingest.readers.formats.terminal import Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

# Ring counters read `[0]: rx_ucast_packets: 1`, so the value follows the last colon.
_COUNTER = re.compile(r"\s*(\S.{0,120}): +(-?[\d,.e+]+|N/A)")
_COMMAND = re.compile(r"ethtool +(?:-S|--statistics) +([\w.-]+)")


def recognises(source: Source) -> bool:
    lines = [line.rstrip() for line in source.head.split("\n", 200)[:200] if line.strip()]
    counters = [line for line in lines if _COUNTER.fullmatch(line)]
    traffic = any(re.search(r"\b(rx|tx)\d*_", line) for line in counters)
    return traffic and ("NIC statistics:" in source.head or 2 * len(counters) > len(lines))


def read(source: Source, reading: InputReading) -> None:
    transcript, values = Transcript(reading), dict[str, str]()
    for line in transcript.lines(source):
        match = _COUNTER.fullmatch(line)
        if values and not line and not any(re.search(r"[/_ ](rx|tx)|_(phy|events)$", name) for name in values):
            # Another command's output, in the same session.
            values = {}
        if values and (
            not line or line.endswith("statistics:") or (match and f"ethtool/{match[1]}" == next(iter(values)))
        ):
            command = _COMMAND.search(transcript.command)
            tags = {"port": reading.detail("interface", command and command[1])}
            with reading.rejecting(tags):
                reading.counters(transcript.device(), transcript.time(), tags, _without_software_counts(values))
                if _misses_its_lossless_priority(values):
                    reading.note(
                        f"{transcript.device()}:{tags['port']} sends nothing on a priority that has PFC, so its pause "
                        "counters prove nothing. If it carries RoCE, check NCCL_IB_TC and the NIC's trust mode."
                    )
            values = {}
        if match:
            values[f"ethtool/{match[1]}"] = match[2]
        elif line and not line.endswith("statistics:"):
            reading.skip("lines that are not counters")


def _misses_its_lossless_priority(values: dict[str, str]) -> bool:
    """mlx5 has pause counters only for the priorities that have PFC."""
    sent = {n: values.get(f"ethtool/tx_prio{n}_bytes") for n in range(8)}
    lossless = [sent[n] for n in sent if f"ethtool/rx_prio{n}_pause" in values]
    return set(lossless) == {"0"} and bool(set(sent.values()) - {"0", None})


def _without_software_counts(values: dict[str, str]) -> dict[str, str]:
    """On mlx5, `rx_bytes` leaves out RDMA, so it is no stand-in where `rx_bytes_phy` was filtered away."""
    if any(re.search(r"_prio\d|_phy$|_vport_", name) for name in values):
        return {name: value for name, value in values.items() if name not in ("ethtool/rx_bytes", "ethtool/tx_bytes")}
    return values
