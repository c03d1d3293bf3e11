"""Our counters as gnmic would have written them, to try the whole path that a real collector's data takes."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from fabricscope.model.schema import Batch
from fabricscope.model.tables import PORTS, QUEUES

_INTERFACE = "/interfaces/interface"
_QUEUE = "/qos/interfaces/interface/output/queues/queue/state"
_PRIORITY = "/qos/interfaces/interface/switch-priority/state"


class Subscription(NamedTuple):
    name: str
    table: str
    tags: dict[str, str]
    paths: dict[str, str]


# OpenConfig, with Cumulus Linux's paths for PFC and depth, which OpenConfig lacks.
SUBSCRIPTIONS = (
    Subscription(
        "interfaces",
        PORTS.name,
        {"interface_name": "port"},
        {
            "up": f"{_INTERFACE}/state/oper-status",
            "speed_gbps": f"{_INTERFACE}/ethernet/state/port-speed",
            "rx_bytes": f"{_INTERFACE}/state/counters/in-octets",
            "tx_bytes": f"{_INTERFACE}/state/counters/out-octets",
            "rx_errors": f"{_INTERFACE}/state/counters/in-errors",
            "rx_discards": f"{_INTERFACE}/state/counters/in-discards",
            "tx_discards": f"{_INTERFACE}/state/counters/out-discards",
            "link_transitions": f"{_INTERFACE}/state/counters/link-transitions",
            "fec_corrected": f"{_INTERFACE}/ethernet/state/counters/fec-corrected-blocks",
            "fec_uncorrected": f"{_INTERFACE}/ethernet/state/counters/fec-uncorrectable-blocks",
        },
    ),
    Subscription(
        "queues",
        QUEUES.name,
        {"interface_interface-id": "port", "queue_name": "queue"},
        {
            "tx_bytes": f"{_QUEUE}/transmit-octets",
            "tx_packets": f"{_QUEUE}/transmit-pkts",
            "ecn_marked_packets": f"{_QUEUE}/ecn-marked-pkts",
            "dropped_packets": f"{_QUEUE}/dropped-pkts",
            "depth_bytes": f"{_QUEUE}/instant-queue-len",
            "peak_bytes": f"{_QUEUE}/max-queue-len",
        },
    ),
    Subscription(
        "pfc",
        QUEUES.name,
        {"interface_interface-id": "port", "switch-priority_priority": "queue"},
        {
            "pfc_rx_frames": f"{_PRIORITY}/counters/in-pause-pkts",
            "pfc_tx_frames": f"{_PRIORITY}/counters/out-pause-pkts",
            "pfc_rx_pause_ns": f"{_PRIORITY}/in-pause-duration",
            "pfc_tx_pause_ns": f"{_PRIORITY}/out-pause-duration",
        },
    ),
)
_EVENTS_A_MESSAGE = 500


def encode_events(batch: Batch) -> tuple[list[tuple[str, bytes]], Batch]:
    """Messages in time order, each with its device, and the rest of the batch: what gNMI has no path for.

    A message is a JSON array of one device's events at one time. Pause durations become whole microseconds.
    """
    events: dict[tuple[int, str], list[dict[str, Any]]] = {}
    rest = dict(batch)
    for subscription in SUBSCRIPTIONS:
        if subscription.table in batch:
            rest[subscription.table] = rest[subscription.table].with_columns(
                pl.lit(None, batch[subscription.table].schema[name]).alias(name) for name in subscription.paths
            )
            for row in batch[subscription.table].iter_rows(named=True):
                events.setdefault((row["ts_ns"], row["device"]), []).extend(_events(subscription, row))
    for table in (PORTS, QUEUES):
        if table.name in rest:
            rest[table.name] = rest[table.name].filter(pl.any_horizontal(pl.exclude(table.keys).is_not_null()))
    messages = [
        (device, json.dumps(own[start : start + _EVENTS_A_MESSAGE], separators=(",", ":")).encode())
        for (_, device), own in sorted(events.items())
        for start in range(0, len(own), _EVENTS_A_MESSAGE)
    ]
    return messages, {name: frame for name, frame in rest.items() if frame.height}


def _events(subscription: Subscription, row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    tags = {tag: str(row[column]) for tag, column in subscription.tags.items()}
    tags |= {"source": f"{row['device']}:9339", "subscription-name": subscription.name}
    values = {path: spelled(name, row[name]) for name, path in subscription.paths.items() if row[name] is not None}
    if values:
        yield {"name": subscription.name, "timestamp": row["ts_ns"], "tags": tags, "values": values}


def spelled(column: str, value: Any) -> str:
    """JSON_IETF writes 64-bit integers as strings."""
    if column == "up":
        return "UP" if value else "DOWN"
    if column == "speed_gbps":
        return f"SPEED_{value:.0f}GB" if value.is_integer() else f"SPEED_{value * 1000:.0f}MB"
    return str(value // 1000 if column.endswith("_pause_ns") else value)
