import math

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder
from polars.testing import assert_frame_equal

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta import data_files
from fabricscope.ingest.store.delta.table import WriterState, field
from fabricscope.model.derived_tables import STORED
from fabricscope.model.keys import NAME
from tests.sql import stores

QUEUES = STORED["queues"]
LAST = 1_767_225_600_000_000_003  # no float is this number
ROWS = pl.DataFrame(
    {
        "ts_ns": [LAST - 2, LAST - 1, LAST],
        "device": ["a", "a name longer than twelve bytes ü", "a"],
        "port": "p1",
        "queue": 3,
        "tx_bytes": [2**63 - 1, None, 0],
        "dropped_packets": 0,
        "gbps": [1.5, None, -0.25],
        "utilization": [0.5, math.nan, 0.1],
        "ecn_fraction": [0.5, math.inf, 0.1],
        "reset": [True, None, False],
    }
)


@pytest.fixture
def folder(tmp_path):
    return Store.create(tmp_path).tables["queues"]


def by_delta_itself(uri, where="true"):
    return pl.DataFrame(
        pa.table(QueryBuilder().register("t", DeltaTable(uri)).execute(f"SELECT * FROM t WHERE {where}"))
    )


def test_statistics_are_exact_or_absent(folder):
    folder.append(ROWS)
    (file,) = folder.files().to_dicts()
    known = {name: (file[f"min.{name}"], file[f"max.{name}"], file[f"null_count.{name}"]) for name in QUEUES.schema}
    assert (known["ts_ns"], folder.bounds("ts_ns")) == ((LAST - 2, LAST, 0), (LAST - 2, LAST))
    assert (known["tx_bytes"], known["gbps"]) == ((None, None, 1), (None, None, 1))
    assert known["depth_bytes"] == (None, None, 3)
    assert file["size_bytes"] == folder.filesystem().get_file_info(file["path"]).size
    assert folder.read(field("ts_ns") >= LAST).height == by_delta_itself(folder.uri, f"ts_ns >= {LAST}").height == 1
    assert by_delta_itself(folder.uri, "device = 'a' AND depth_bytes IS NULL").height == 2


def test_tables_other_than_samples_have_the_range_of_every_finite_number(tmp_path):
    folder = Store.create(tmp_path).tables["tails"]
    folder.append(pl.DataFrame({"n": [0, 2**63 - 1], "p50_ns": [-0.25, 1.5], "ratio": [1.0, float("inf")]}))
    (file,) = folder.files().to_dicts()
    known = [(file[f"min.{name}"], file[f"max.{name}"]) for name in ("n", "p50_ns", "ratio")]
    assert known == [(0, 2**63 - 1), (-0.25, 1.5), (None, None)]


def test_files_with_different_columns_read_alike_everywhere(folder, monkeypatch):
    monkeypatch.setattr(data_files, "ROW_GROUP_ROWS", 2)
    names = ROWS["device"].unique().to_list()
    parts = [
        ROWS,
        ROWS.select(*QUEUES.keys, depth_bytes=7).cast({"device": pl.Enum(names), "port": pl.Categorical}),
        pl.concat([ROWS[:1], ROWS[2:]], rechunk=False).cast({"device": pl.Enum([*names, "x", "y"])}),
    ]
    for part in parts:
        folder.append(part)
    expected = pl.concat(map(QUEUES.complete, parts))
    for rows in (folder.read(), by_delta_itself(folder.uri), pl.read_delta(folder.uri)):
        assert_frame_equal(rows, expected, check_row_order=False)
    DeltaTable(folder.uri).optimize.compact()
    assert_frame_equal(folder.read(), expected, check_row_order=False)


def test_coded_names_are_stored_as_text_in_every_row_group(folder, monkeypatch):
    monkeypatch.setattr(data_files, "ROW_GROUP_ROWS", 200)
    rows = pl.DataFrame({"ts_ns": range(450), "device": [f"d{n % 300}" for n in range(450)], "port": "p1", "queue": 3})
    folder.append(rows.cast({pl.String: NAME}))
    for stored in (folder.read(), by_delta_itself(folder.uri)):
        assert_frame_equal(stored, QUEUES.complete(rows), check_row_order=False)


def test_every_table_reads_the_same_through_delta(tmp_path):
    store = stores.build(tmp_path)
    written = [folder for folder in store.tables.values() if folder.version()]
    assert len(written) >= 8
    for folder in written:
        assert_frame_equal(by_delta_itself(folder.uri), folder.read(), check_row_order=False)


def test_marks_follow_another_writers_commits(folder, tmp_path):
    other = Store.open(tmp_path).tables["queues"]
    other.append(ROWS, WriterState({}, {"a": 1}))
    assert (folder.committed("a"), folder.committed("b")) == (1, None)
    for progress in ({"a": 2, "b": 5}, {"a": 3}):
        other.append(ROWS, WriterState({}, progress))
    assert (folder.committed("a"), folder.committed("b")) == (3, 5)
