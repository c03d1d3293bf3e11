"""Recognises a file or a message by its content, and hands it to its reader."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from fabricscope.ingest.readers import json_text
from fabricscope.ingest.readers.formats import (
    containerlab,
    delimited,
    ethtool,
    flight_recorder,
    gnmic,
    ibnetdiscover,
    ibqueryerrors,
    ibstat,
    kineto,
    lldp,
    mlxlink,
    nccl_inspector,
    nccl_tests,
    netbox,
    perftest,
    prometheus,
    ptm,
    ras,
    rows,
    slurm_jobs,
    slurm_topology,
    sonic_cli,
    sonic_config,
    sonic_counters,
    sysfs_text,
    telegraf,
)
from fabricscope.ingest.readers.logs import envelopes, lines
from fabricscope.ingest.readers.reading import MALFORMED, InputReading, explain
from fabricscope.ingest.readers.source import LimitError, Source
from fabricscope.model.errors import InputError
from fabricscope.model.units import format_bytes


class TextFormat(NamedTuple):
    name: str
    recognises: Callable[[Source], bool]
    read: Callable[[Source, InputReading], None]


class JsonFormat(NamedTuple):
    name: str
    recognises: Callable[[dict[str, Any]], bool]
    read: Callable[[dict[str, Any], InputReading], None]
    streamed: bool = False
    """It may come in Kafka messages."""


JSON_ROWS = JsonFormat("JSON rows", rows.is_row, rows.read_row, streamed=True)
_JSON_LOG = JsonFormat(lines.NAME, envelopes.is_envelope, lines.read_record, streamed=True)
JSON_FORMATS = (
    JsonFormat("gnmic event", gnmic.is_event, gnmic.read_event, streamed=True),
    JsonFormat("gnmic json", gnmic.is_notification, gnmic.read_notification, streamed=True),
    JsonFormat("Telegraf JSON", telegraf.is_metric, telegraf.read_json, streamed=True),
    JsonFormat("NCCL Inspector", nccl_inspector.recognises, nccl_inspector.read, streamed=True),
    JsonFormat("Prometheus answer", prometheus.is_answer, prometheus.read_answer),
    JsonFormat("Slurm JSON", slurm_jobs.is_json, slurm_jobs.read_json),
    JsonFormat("Kineto trace", kineto.recognises, kineto.read),
    JsonFormat("Flight Recorder", flight_recorder.recognises, flight_recorder.read),
    JsonFormat("nccl-tests JSON", nccl_tests.is_json, nccl_tests.read_json),
    JsonFormat("mlxlink JSON", mlxlink.is_json, mlxlink.read_json),
    JsonFormat("SONiC COUNTERS_DB", sonic_counters.is_dump, sonic_counters.read_dump),
    JsonFormat("SONiC config_db", sonic_config.recognises, sonic_config.read),
    JsonFormat("SONiC gNMI reply", sonic_counters.is_reply, sonic_counters.read_reply),
    JsonFormat("SONiC show JSON", sonic_cli.is_queue_json, sonic_cli.read_queue_json),
    JsonFormat("NCCL RAS", ras.is_json, ras.read_json, streamed=True),
    JSON_ROWS,
    _JSON_LOG,
)
# One saved session can hold several of these.
TERMINAL_FORMATS = (
    TextFormat("SONiC show table", sonic_cli.recognises, sonic_cli.read),
    TextFormat("LLDP", lldp.recognises, lldp.read),
    TextFormat("ibstat", ibstat.recognises, ibstat.read),
    TextFormat("ibqueryerrors", ibqueryerrors.recognises, ibqueryerrors.read),
    TextFormat("mlxlink", mlxlink.recognises, mlxlink.read),
    TextFormat("perftest", perftest.recognises, perftest.read),
    TextFormat("sysfs files", sysfs_text.recognises, sysfs_text.read),
    TextFormat("ethtool -S", ethtool.recognises, ethtool.read),
    TextFormat("NCCL RAS", ras.recognises, ras.read),
)
_TELEGRAF = TextFormat("Telegraf line protocol", telegraf.is_line_protocol, telegraf.read_lines)
_NCCL_TESTS = TextFormat("nccl-tests", nccl_tests.recognises, nccl_tests.read)
TEXT_FORMATS = (
    TextFormat("Slurm jobs", slurm_jobs.is_table, slurm_jobs.read_table),
    TextFormat("scontrol show job", slurm_jobs.is_scontrol, slurm_jobs.read_scontrol),
    TextFormat("Slurm topology", slurm_topology.recognises, slurm_topology.read),
    TextFormat("NetBox cables", netbox.recognises, netbox.read),
    _NCCL_TESTS,
    TextFormat("ibnetdiscover", ibnetdiscover.recognises, ibnetdiscover.read),
    TextFormat("PTM dot", ptm.recognises, ptm.read),
    TextFormat("containerlab", containerlab.recognises, containerlab.read),
    TextFormat("Prometheus text", prometheus.recognises, prometheus.read),
    _TELEGRAF,
)
_PICKLE = TextFormat("Flight Recorder", flight_recorder.is_pickle, flight_recorder.read_pickle)
_RAS_JSON = TextFormat("NCCL RAS", ras.is_saved_json, ras.read_saved_json)
_CSV = TextFormat("CSV", lambda source: False, delimited.read)


def read_file(source: Source, reading: InputReading) -> None:
    """Leaves `reading.report.formats` empty if the file is in no known format."""
    if source.head_bytes.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or source.head_bytes[257:262] == b"ustar":
        reading.note("It is an archive or a workbook: unpack it, or save the sheet as CSV.")
        return
    has_events = not _PICKLE.recognises(source) and lines.has_events(source, reading)
    is_json = json_text.is_json(source) and not has_events
    found = _formats_of(source, reading, is_json, has_events)
    for each in found:
        reading.recognised(each.name)
        try:
            each.read(source, reading)
        except MALFORMED as error:
            raise InputError(f"line {reading.position}: cannot be read as {each.name}: {explain(error)}") from None
    # A log may have anything in it, and nothing of interest before its end.
    in_a_log = all(each in (*TERMINAL_FORMATS, _NCCL_TESTS) for each in found) and "\0" not in source.head[:100]
    if (has_events and _CSV not in found) or (
        in_a_log and (found or not is_json or not _holds_known_json(source, reading))
    ):
        lines.read(source, reading)
    if is_json and not reading.report.formats:
        _read_json(source, reading)


def _formats_of(source: Source, reading: InputReading, is_json: bool, has_events: bool) -> list[TextFormat]:
    if whole := [each for each in (_PICKLE, _RAS_JSON) if each.recognises(source)]:
        return whole[:1]
    if is_json and json_text.START.match(source.head.lstrip()):
        return []
    if delimited.recognises(source, reading.table):
        return [_CSV]
    others = [_NCCL_TESTS] if has_events else TEXT_FORMATS
    found = [each for each in TERMINAL_FORMATS if each.recognises(source)]
    return found or next(([each] for each in others if each.recognises(source)), [])


def _holds_known_json(source: Source, reading: InputReading) -> bool:
    """It may, if its first document is too long to tell."""
    for number, document in enumerate(json_text.first_documents(source)):
        record = document[0] if document and isinstance(document, list) else document
        if isinstance(record, dict) and _format_of(record, reading) not in (None, _JSON_LOG):
            return True
        if document is None and not number and not lines.looks_like_a_log(source):
            return True
    return False


def read_only_whole(source: Source, reading: InputReading) -> str | None:
    """What a text with this start is, if its lines mean nothing by themselves."""
    if lines.has_events(source, reading) or holds_messages(source, reading):
        return None
    first = next(json_text.first_documents(source), None) if json_text.is_json(source) else None
    names = [
        each.name for each in JSON_FORMATS if isinstance(first, dict) and not each.streamed and each.recognises(first)
    ]
    found = _formats_of(source, reading, json_text.is_json(source), has_events=False)
    return next(iter(names + [each.name for each in found if each not in (_CSV, _TELEGRAF, _NCCL_TESTS)]), None)


def holds_messages(source: Source, reading: InputReading) -> bool:
    """Whether it has a collector's records, as `read_message` takes them, and is not just a log."""
    documents = (one[0] if one and isinstance(one, list) else one for one in json_text.first_documents(source))
    kinds = (_format_of(one, reading) for one in documents if isinstance(one, dict))
    return any(kind not in (None, _JSON_LOG) for kind in kinds) or _TELEGRAF.recognises(source)


def read_message(value: bytes, reading: InputReading) -> None:
    """One Kafka message, or several lines in one. Whatever is wrong with it goes to `rejects`."""
    limit = reading.settings.limits.message_bytes
    try:
        if len(value) > limit:
            raise LimitError(f"the message is larger than {format_bytes(limit)}", "message_bytes")
        text = value.decode(errors="replace" if reading.report.is_log else "strict").removeprefix("\ufeff").strip()
        if not (text.startswith("{") or json_text.START.match(text)) or lines.starts_with_python(text):
            for line in filter(str.strip, text.split("\n")):
                _read_streamed_line(line, reading)
            return
        try:
            documents = [json_text.SOUND.decode(text)]
        except ValueError:
            documents = [document for _, document in json_text.Documents(reading, iter([text]), None)]
        for document in documents:
            _read_document(document, reading)
    except UnicodeDecodeError:
        reading.reject("not text; set the collector's format to event, json or influx", repr(value[:200]))
    except RecursionError:
        reading.reject(str(json_text.too_deep(reading)), value[:200].decode(errors="replace"))
    except InputError as error:
        reading.reject(str(error), value[:1000].decode(errors="replace"))


def _read_streamed_line(line: str, reading: InputReading) -> None:
    """A line is kept with its reject only where Telegraf writes, since it may be one of a log."""
    if telegraf.is_line(line) or not (
        lines.read_streamed(line, reading) or _TELEGRAF.name not in reading.report.formats
    ):
        reading.recognised(_TELEGRAF.name)
        telegraf.read_line(line, reading)
    elif not reading.report.is_log and not line.startswith("#"):
        reading.reject("neither JSON nor line protocol, nor a line of a log that a pattern matches")


def _read_json(source: Source, reading: InputReading) -> None:
    blocks, line = source.blocks(whole_documents=True), 1
    for block in blocks:
        if not rows.read_flat_lines(block, line, reading):
            for position, document in json_text.Documents(reading, chain([block], blocks), line):
                reading.position = position
                _read_document(document, reading)
            return
        reading.recognised(JSON_ROWS.name)
        line += block.count("\n")


def _read_document(document: Any, reading: InputReading) -> None:
    for record in gnmic.joined(document) if isinstance(document, list) else [document]:
        kind = _format_of(record, reading) if isinstance(record, dict) else None
        if kind is not None:
            reading.recognised(kind.name)
            try:
                kind.read(record, reading)
            except MALFORMED as error:
                reading.reject(explain(error), record if kind.streamed else None)
        elif record == {}:
            reading.skip("deletes and empty notifications")
        else:
            # Only its keys are kept: an unknown document may hold anything.
            reading.reject("JSON of no known format", list(record) if isinstance(record, dict) else None)


def _format_of(record: dict[str, Any], reading: InputReading) -> JsonFormat | None:
    for each in JSON_FORMATS:
        if (each.streamed or not reading.session.streaming) and each.recognises(record):
            return each
    return JSON_ROWS if reading.table and record else None
