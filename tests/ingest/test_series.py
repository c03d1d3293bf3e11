import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricscope.ingest.counters import job_floors
from fabricscope.ingest.counters.names import dictionaries_of
from fabricscope.ingest.counters.series import SeriesIndex
from fabricscope.ingest.counters.stream import TableStream, Tally
from fabricscope.ingest.store import Store
from fabricscope.model.keys import NAME, KeyIndex
from fabricscope.model.tables import COLLECTIVES, PROBES, QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import HOUR
from tests.analytics.made_up import EPOCH, links, queues

ROW = st.tuples(
    st.integers(0, 9), st.sampled_from(["a", "b", "ab", "a name longer than twelve"]), st.text("ab", max_size=2)
)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(ROW, min_size=1, max_size=30), max_size=5))
def test_a_series_keeps_its_id_and_knows_its_newest_row(batches):
    index, newest = SeriesIndex(PROBES), {}
    for batch in batches:
        frame, newer = index.admit(PROBES.complete(pl.DataFrame(batch, ["ts_ns", "src", "dst"], orient="row")))
        rows = frame.select("ts_ns", "src", "dst").rows()
        assert sorted(rows) == sorted(set(batch))
        assert index.keys[frame["series"]].rows() == [row[1:] for row in rows]
        assert list(newer) == [row[0] > newest.get(row[1:], -1) for row in rows]
        newest |= {row[1:]: max(row[0], newest.get(row[1:], -1)) for row in sorted(rows)}
    assert len(index) == len(newest)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.sampled_from(["", "a", "a name longer than twelve"]), min_size=1), st.integers(0, 300))
def test_a_dictionary_holds_each_name_once_and_keeps_gaps(names, others):
    names = [*names, *map(str, range(others))]
    parts = [names[: len(names) // 3], names[len(names) // 3 :]]
    for dtype in (pl.String, NAME):
        encoded = dictionaries_of(pl.Series(names, dtype=dtype), [0, len(parts[0]), len(names)], np.uint16)
        assert [(one.to_pylist(), len(one.dictionary)) for one in encoded] == [
            (one, len(set(one) - {None})) for one in parts
        ]


def test_a_coded_index_knows_a_series_by_its_text_too():
    index, rows = SeriesIndex(QUEUES, coded=True), queues(samples=1)
    ids = index.admit(rows.cast({pl.String: NAME}))[0]["series"].to_list()
    again = index.admit(rows.reverse().with_columns(pl.col("ts_ns") + 1))[0]
    assert (again["series"].to_list(), again["device"].dtype) == (ids[::-1], NAME)
    assert again["device"].to_list() == rows["device"].reverse().to_list()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 3000), max_size=900), max_size=4))
def test_keys_are_numbered_in_order_of_appearance_however_the_table_grows(batches):
    index, expected = KeyIndex(), {}
    for keys in (pl.DataFrame({"key": batch}, {"key": pl.Int64}) for batch in batches):
        assert index.find(keys).tolist() == [expected.get(key, -1) for key in keys["key"]]
        assert index.admit(keys)[0].tolist() == [expected.setdefault(key, len(expected)) for key in keys["key"]]


def test_the_end_of_a_collective_is_no_late_row_but_a_repeated_sample_is():
    tally, topology = Tally(), Topology.build(links())
    jobs, counters = (TableStream(table, topology, None, tally) for table in (COLLECTIVES, QUEUES))
    for rows in (steps("a", [1]), steps("a", [1]).with_columns(duration_ns=pl.lit(5, pl.Int64))):
        jobs.take(rows)
        counters.take(queues(samples=1))
    assert tally.late_rows == queues(samples=1).height


def steps(job, sequence, hour=0):
    rows = [{"job": job, "op": "send", "seq": seq, "rank": rank} for seq in sequence for rank in range(4)]
    return COLLECTIVES.complete(pl.DataFrame(rows).with_columns(start_ns=EPOCH + hour * HOUR + pl.col("seq")))


def written(stream, rows):
    """Whether they could be appended, without a look at what is stored."""
    stream.take(rows)
    unwritten = stream.detach()
    unwritten.write()
    return not unwritten.merged


def test_after_a_restart_a_new_job_is_appended_and_an_old_one_is_not_stored_twice(tmp_path):
    store = Store.create(tmp_path)
    written(TableStream(COLLECTIVES, Topology.build(links()), store), steps("old", range(100, 103)))
    restarted = TableStream(COLLECTIVES, Topology.build(links()), store)
    assert written(restarted, steps("new", range(3)))
    assert not written(restarted, steps("old", range(102, 104)))
    assert written(restarted, steps("old", [104]))
    assert store.read("collectives").height == 4 * (5 + 3)


def test_jobs_that_have_ended_leave_memory_and_are_still_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(job_floors, "_FEWEST_FORGOTTEN", 8)
    store = Store.create(tmp_path)
    stream = TableStream(COLLECTIVES, Topology.build(links()), store)
    for number in range(12):
        assert written(stream, steps(f"job{number}", range(2), hour=2 * number))
        assert len(stream.index) <= 12
    written(stream, steps("job0", range(3)))
    assert store.read("collectives").height == 4 * (12 * 2 + 1)


def test_jobs_leave_no_marks_in_the_log(tmp_path):
    store = Store.create(tmp_path)
    for number in range(3):
        assert written(TableStream(COLLECTIVES, Topology.build(links()), store), steps(f"job{number}", range(2)))
    assert store.tables["collectives"].listing().state == {}


@pytest.mark.parametrize("timed", [(True, False), (False, True), (False, False)])
def test_a_collective_without_a_time_is_stored_once(tmp_path, timed):
    store, rows = Store.create(tmp_path), steps("job", range(3))
    for one in timed:
        given = rows if one else COLLECTIVES.complete(rows.drop("start_ns"))
        written(TableStream(COLLECTIVES, Topology.build(links()), store), given)
    assert (store.read("collectives").height, store.read("collectives")["start_ns"].count()) == (12, 12 * any(timed))


def test_another_run_of_a_job_under_the_same_name_overwrites_nothing(tmp_path):
    store, runs = Store.create(tmp_path), [steps("job", range(3), hour) for hour in (5, 0, 9)]
    for rows in (*runs, runs[1].with_columns(duration_ns=pl.lit(7, pl.Int64))):
        written(TableStream(COLLECTIVES, Topology.build(links()), store), rows)
    assert store.read("collectives").sort("start_ns")["duration_ns"].to_list() == [7] * 12 + [None] * 24
