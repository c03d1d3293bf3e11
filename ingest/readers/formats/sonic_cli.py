"""SONiC's `show` tables for PFC, queues, watermarks, the watchdog and interfaces."""

import re
from collections.abc import Iterator
from typing import Any

from fabricscope.ingest.readers.formats.terminal import RuledTable, Transcript, ruled_tables, titles_in
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.model.tables import SWITCH_SETTINGS

_HEADERS = re.compile(
    r"port (rx|tx) pfc|port txq |port (uc|mc|all|pg)\d|port priority |queue status |iface state |port action "
)
# The database field behind each column, so that one set of path rules serves both.
_FIELDS = {
    "counter/pkts": "SAI_QUEUE_STAT_PACKETS",
    "totalpacket": "SAI_QUEUE_STAT_PACKETS",
    "counter/bytes": "SAI_QUEUE_STAT_BYTES",
    "totalbytes": "SAI_QUEUE_STAT_BYTES",
    "drop/pkts": "SAI_QUEUE_STAT_DROPPED_PACKETS",
    "droppacket": "SAI_QUEUE_STAT_DROPPED_PACKETS",
    "ecnmarked/pkts": "SAI_QUEUE_STAT_WRED_ECN_MARKED_PACKETS",
    "ecnmarkedpacket": "SAI_QUEUE_STAT_WRED_ECN_MARKED_PACKETS",
    "state": "oper_status",
    "rx_err": "SAI_PORT_STAT_IF_IN_ERRORS",
    "rx_drp": "SAI_PORT_STAT_IF_IN_DISCARDS",
    "tx_drp": "SAI_PORT_STAT_IF_OUT_DISCARDS",
    "fec_corr": "SAI_PORT_STAT_IF_IN_FEC_CORRECTABLE_FRAMES",
    "fec_uncorr": "SAI_PORT_STAT_IF_IN_FEC_NOT_CORRECTABLE_FRAMES",
    "status": "PFC_WD_STATUS",
    "rx pause transitions": "EST_PORT_STAT_PFC_{}_ON2OFF_RX_PKTS",
    "total rx pause time us": "EST_PORT_STAT_PFC_{}_RX_PAUSE_DURATION_US",
}
_PAIRS = {
    "storm detected/restored": ("PFC_WD_QUEUE_STATS_DEADLOCK_DETECTED", "PFC_WD_QUEUE_STATS_DEADLOCK_RESTORED"),
    "tx ok/drop": ("PFC_WD_QUEUE_STATS_TX_PACKETS", "PFC_WD_QUEUE_STATS_TX_DROPPED_PACKETS"),
}
# Tables with a column for each queue differ only in their titles.
_BY_TITLE = {
    "headroom": "USER_WATERMARKS/SAI_INGRESS_PRIORITY_GROUP_STAT_XOFF_ROOM_WATERMARK_BYTES",
    "ingress shared": "USER_WATERMARKS/SAI_INGRESS_PRIORITY_GROUP_STAT_SHARED_WATERMARK_BYTES",
    "egress shared": "USER_WATERMARKS/SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES",
    "dropped packets": "SAI_INGRESS_PRIORITY_GROUP_STAT_DROPPED_PACKETS",
}
_QUEUE = re.compile(r"(?i)(uc|mc|all|pg)\d+")

Sample = tuple[dict[str, str], dict[str, Any]]


def recognises(source: Source) -> bool:
    return any(_HEADERS.match(titles) for titles in titles_in(source))


def read(source: Source, reading: InputReading) -> None:
    transcript = Transcript(reading)
    for table in ruled_tables(transcript, source):
        if not _HEADERS.match(" ".join(table.titles)):
            reading.skip("rows of other tables", len(table.rows))
            continue
        for reading.position, cells in table.rows:
            with reading.rejecting(cells):
                if "action" in cells:
                    guards = cells["action"].lower() != "alert"
                    reading.row(SWITCH_SETTINGS, device=transcript.device(), port=cells["port"], watchdog=guards)
                    continue
                for tags, values in _samples(table, cells, reading):
                    named = {f"sonic/{name}": value for name, value in values.items()}
                    reading.counters(transcript.device(), transcript.time(), tags, named)


def is_queue_json(record: dict[str, Any]) -> bool:
    """`show queue counters --json`."""
    first = next(iter(record.values()), None)
    return isinstance(first, dict) and any(_QUEUE.fullmatch(key) and isinstance(first[key], dict) for key in first)


def read_queue_json(record: dict[str, Any], reading: InputReading) -> None:
    for port, queues in record.items():
        for queue in filter(_QUEUE.fullmatch, queues):
            values = {f"sonic/{_FIELDS.get(name, name)}": value for name, value in queues[queue].items()}
            reading.counters(reading.detail("device"), reading.time(), {"port": port, "queue": queue}, values)


def _samples(table: RuledTable, cells: dict[str, str], reading: InputReading) -> Iterator[Sample]:
    first, *others = table.titles
    tags = {"port": cells[first]}
    if first in ("port rx", "port tx"):
        yield tags, {f"SAI_PORT_STAT_PFC_{title[3:]}_{first[5:].upper()}_PKTS": cells[title] for title in others}
    elif _QUEUE.fullmatch(others[0]):
        field = _titled_field(table, reading)
        yield from ((tags | {"queue": title}, {field: cells[title]}) for title in others)
    else:
        if first == "queue":
            tags["port"], _, tags["queue"] = cells[first].rpartition(":")
        elif "txq" in cells:
            tags["queue"] = cells["txq"]
        values: dict[str, str] = {}
        for title in others:
            if title in _PAIRS:
                values |= dict(
                    zip(_PAIRS[title], ["N/A"] * 2 if "N/A" in cells[title] else cells[title].split("/"), strict=False)
                )
            elif title in _FIELDS:
                values[_FIELDS[title].format(cells.get("priority", "")[3:])] = cells[title]
            elif title not in ("txq", "priority"):
                values[title] = cells[title]
        yield tags, values


def _titled_field(table: RuledTable, reading: InputReading) -> str:
    field = next((field for words, field in _BY_TITLE.items() if words in table.above.lower()), None)
    if field is None and table.titles[1].startswith("pg"):
        raise ValueError("only its title line tells headroom from shared buffer or drops; save that line too")
    field = field or _BY_TITLE["egress shared"]
    if "WATERMARK" in field:
        reading.note("These watermarks are peaks since somebody last cleared them, not since the previous sample.")
    return field
