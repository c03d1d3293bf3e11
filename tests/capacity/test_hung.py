"""A job without a placement is known by the collective that it hangs in, until something shows that it has gone."""

import polars as pl
import pytest

from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.running import newest_job
from fabricscope.ingest.store.delta.reading import ReadableFolder
from fabricscope.ingest.store.incident_log import record_incidents
from fabricscope.model.derived_tables import STORED
from fabricscope.model.incident import Incident, Root
from fabricscope.model.units import DAY, HOUR, MINUTE, SECOND
from tests.capacity.test_stalls import RING
from tests.capacity.test_telemetry import EPOCH, record


@pytest.fixture
def store(tmp_path):
    return record(tmp_path, RING, [0] * 300, ranks=[], op=None)


def write(store, ago_ns, table="collectives", **columns):
    usual = {"job": "train", "op": "all_reduce", "communicator": "0", "seq": 7, "rank": [0, 1], "duration_ns": None}
    rows = pl.DataFrame(usual | {"host": ["host0", "host4"], "start_ns": EPOCH - ago_ns} | columns)
    store.tables[table].append(STORED[table].complete(rows))


def judged(store, ago_ns, job):
    write(store, ago_ns, "tails", job=job, end_ns=EPOCH - ago_ns + MINUTE)


def hangs(store):
    most = Study.from_store(store).rank().bounds.most
    assert most in (0, pytest.approx(1 / 3))
    return most > 0


@pytest.mark.parametrize("ago_ns", [MINUTE, 3 * DAY], ids=["a minute ago", "days ago"])
@pytest.mark.parametrize(
    ("later", "hung"),
    [
        (None, True),
        ({"duration_ns": 4 * DAY}, True),
        ({"duration_ns": 30 * SECOND}, False),
        ({"seq": 8, "duration_ns": SECOND, "after_ns": SECOND}, False),
        ({"op": "dump", "communicator": None, "duration_ns": 0, "after_ns": SECOND}, True),
        ({"op": "compute", "communicator": None, "duration_ns": SECOND, "after_ns": SECOND}, True),
        ({"op": "waiting", "communicator": None, "duration_ns": 0, "after_ns": SECOND}, False),
        ({"op": "compute", "communicator": None, "attempt": 2, "duration_ns": SECOND, "after_ns": SECOND}, False),
        ({"job": "next", "duration_ns": SECOND, "after_ns": SECOND}, False),
        ({"job": "before", "duration_ns": SECOND, "after_ns": -SECOND}, True),
        ({"job": "beside", "host": ["host1", "host5"], "duration_ns": SECOND, "after_ns": SECOND}, True),
        ({"table": "placement", "job": "next", "end_ns": EPOCH - 1, "after_ns": SECOND}, False),
    ],
    ids=[
        *("nothing more", "left it later", "left it in time", "moved on", "dumped", "computed meanwhile"),
        *("stopped waiting", "restarted", "hosts reused", "hosts used before", "other hosts used", "hosts placed"),
    ],
)
def test_a_rank_is_in_its_collective_until_a_later_row_says_otherwise(store, ago_ns, later, hung):
    write(store, ago_ns)
    if later := dict(later or {}):
        write(store, ago_ns - later.pop("after_ns", 0), **later)
    assert hangs(store) == hung


def test_a_hang_whose_length_is_known_needs_no_other_row(store):
    write(store, 3 * DAY, duration_ns=4 * DAY)
    judged(store, 0, "other")
    assert hangs(store)


def test_an_old_hang_is_found_where_the_job_last_finished_a_collective(store):
    write(store, 3 * DAY)
    judged(store, 0, "other")
    judged(store, 3 * DAY + MINUTE, "train")
    assert hangs(store)


def test_an_old_hang_in_the_first_collective_is_found_by_its_incident(store):
    write(store, 3 * DAY)
    judged(store, 0, "other")
    told = {"id": "a", "kind": "hang", "severity": "page", "layer": "compute", "summary": "", "action": ""}
    times = dict.fromkeys(("start_ns", "detected_ns", "last_seen_ns"), EPOCH - 3 * DAY)
    record_incidents(store, [Incident(**told, **times, root=Root(job="train"))], EPOCH)
    assert hangs(store)


def test_the_history_of_placed_jobs_is_not_read(store, monkeypatch):
    write(store, 9 * DAY, "placement", end_ns=EPOCH - HOUR)
    for days in range(1, 9):
        write(store, days * DAY)
        judged(store, days * DAY, "train")
    judged(store, 0, "train")
    read, dataset_of = [], ReadableFolder.dataset_of

    def counted(folder, files, schema=None):
        read.append(files.height * (folder.table.name == "collectives"))
        return dataset_of(folder, files, schema)

    monkeypatch.setattr(ReadableFolder, "dataset_of", counted)
    assert (hangs(store), sum(read)) == (False, 0)


@pytest.mark.parametrize(("duration_ns", "newest"), [(None, (EPOCH - 2 * HOUR, "train")), (SECOND, None)])
def test_a_job_that_began_and_hung_long_before_the_end_is_still_the_newest(store, duration_ns, newest):
    write(store, 2 * HOUR, duration_ns=duration_ns)
    assert newest_job(store, (EPOCH - DAY, EPOCH)) == newest
