"""Reads files as the commands do, and picks rows out of the result."""

import json
from dataclasses import dataclass
from unittest import mock

import polars as pl

from fabricscope.ingest.readers import Inputs, ReaderSettings, open_inputs
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.ingest.readers.source import Source
from fabricscope.model.derived_tables import STORED
from fabricscope.model.schema import concat

T0 = 1_767_225_600 * 10**9
SECOND = 10**9
SNAPSHOT = {"device": "sw", "time": "2026-01-01T00:00:00Z"}


@dataclass
class Result:
    tables: dict
    inputs: Inputs

    def __getitem__(self, name):
        return self.tables.get(name, STORED[name].empty())

    def rows(self, table, *columns, **where):
        frame = self[table].filter(True, *(pl.col(name).eq_missing(value) for name, value in where.items()))
        return frame.select(columns).rows() if columns else frame.to_dicts()

    def one(self, table, *columns, **where):
        (row,) = self.rows(table, *columns, **where)
        return row[0] if len(columns) == 1 else row

    @property
    def report(self):
        return self.inputs.reports[0]

    @property
    def notes(self):
        return "\n".join(self.inputs.notes)

    @property
    def ends(self):
        return self.rows("links", "a_device", "a_port", "b_device", "b_port")


def read(*paths, topology=None, assume=False, **settings):
    inputs = open_inputs(paths, topology, ReaderSettings(**settings), assume)
    return Result(concat([inputs.static, *inputs.batches()]), inputs)


def leaves(*paths, **settings):
    """Every counter that the readers found, mapped or not: (device, ts_ns, tags, name, value)."""
    found, counters = [], InputReading.counters

    def record(self, device, ts_ns, tags, values):
        found.extend((device, ts_ns, dict(tags), name, value) for name, value in values.items())
        counters(self, device, ts_ns, tags, values)

    with mock.patch.object(InputReading, "counters", record):
        read(*paths, assume=True, **settings)
    return found


def leaf(found, ending, *tag_values):
    (value,) = {
        value for _, _, tags, name, value in found if name.endswith(ending) and set(tag_values) <= set(tags.values())
    }
    return value


def opened(path):
    """A source and a reading, for a reader's own parsing step."""
    settings = ReaderSettings()
    return Source(path, settings.limits), InputReading(Session(settings, lambda batch: None), str(path), path)


def write(folder, name, content):
    """Text, bytes, a JSON document, or a list of them one to a line."""
    if isinstance(content, list):
        content = "".join(f"{json.dumps(line)}\n" for line in content)
    elif isinstance(content, dict):
        content = json.dumps(content, indent=1)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def event(values, ts=T0, source="leaf1:57400", **tags):
    """A gnmic event. A doubled underscore in a tag stands for a hyphen."""
    tags = {name.replace("__", "-"): value for name, value in tags.items()} or {"interface_name": "Ethernet1"}
    return {"name": "sub", "timestamp": ts, "tags": {"source": source, **tags}, "values": values}


def octets(value, ts=T0, port="Ethernet1", source="leaf1:57400"):
    return event({"/interfaces/interface/state/counters/out-octets": value}, ts, source, interface_name=port)


def ruled(header, *rows, align=str.rjust):
    """A table as SONiC prints it. Cells are separated by |."""
    cells = [line.split("|") for line in (header, *rows)]
    widths = [max(len(row[n]) for row in cells) + 2 * (n > 0) for n in range(len(cells[0]))]
    cells.insert(1, ["-" * width for width in widths])
    return "".join("  ".join(map(align, row, widths)).rstrip() + "\n" for row in cells)
