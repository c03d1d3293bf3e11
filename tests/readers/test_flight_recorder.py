"""Flight Recorder dumps of healthy and of hung jobs, from the files to the incident."""

import os

import pytest

from tests.readers.diagnosis import diagnose, raised
from tests.readers.examples import recorder, recorder_entry
from tests.readers.harness import SECOND, T0, read, write

TIMEOUT = {"timeout_ms": 600_000}


def done(seq, **more):
    noticed = T0 + seq * SECOND + SECOND // 4
    times = {"time_discovered_started_ns": noticed, "time_discovered_completed_ns": noticed}
    return recorder_entry(seq, "completed", **{"retired": True, "duration_ms": 200.0, **times, **TIMEOUT} | more)


def started(seq, dumped_s):
    noticed = T0 + int(dumped_s * SECOND)
    return recorder_entry(seq, "started", retired=False, time_discovered_started_ns=noticed, **TIMEOUT)


def gloo(last, retired=True):
    entries = [
        recorder_entry(seq, profiling_name="gloo:all_reduce", retired=retired or seq < last, timeout_ms=60_000)
        for seq in range(1, last + 1)
    ]
    return recorder(*entries) | {"pg_config": {"": {"ranks": "[0, 1, 2, 3]"}}}


def p2p(seq, name, state="scheduled"):
    """`seq` also sets the time."""
    more = {"collective_seq_id": 0, "p2p_seq_id": seq, "is_p2p": True, "retired": state == "completed"}
    return recorder_entry(seq, state, profiling_name=f"nccl:{name}", **more)


def batch(seq, rank, state="completed"):
    return [p2p(seq, f"send {rank}->{rank ^ 1}"), p2p(seq, f"recv {rank}<-{rank ^ 1}"), p2p(seq, "coalesced", state)]


def dumped(folder, dump_of):
    for rank in range(4):
        write(folder, f"rank_{rank}.json", dump_of(rank))
    return folder


def hangs(folder, **settings):
    """The ranks that are blamed, the second at which the hang began, and its cost in minutes of the whole job."""
    return [
        (list(one.root.ranks), (one.start_ns - T0) // SECOND, one.gpu_hours_lost and round(one.gpu_hours_lost * 60 / 4))
        for one in raised(diagnose(folder, **settings))
    ]


LEVEL = {"pg_status": {"0": {"last_enqueued_collective": "2", "last_completed_collective": "2"}}}
HEALTHY = {
    "gloo, dumped before it retired the last": lambda rank: gloo(2, retired=rank == 2),
    "gloo": lambda rank: gloo(5),
    "gloo, dumped one rank after another": lambda rank: gloo(5 + rank),
    "batches": lambda rank: recorder(*batch(1, rank), *batch(2, rank)),
    "batches, only the active entries": lambda rank: recorder(*batch(1, rank)[:2], *batch(2, rank)[:2]),
    "batches of one, only the active entries": lambda rank: recorder(batch(1, rank)[0], batch(2, rank)[0]) | LEVEL,
    "coalesced collectives": lambda rank: recorder(recorder_entry(1), done(1, profiling_name="nccl:coalesced")),
    "in mid-step": lambda rank: recorder(done(1), *[started(2, dumped_s=2.1)] * (rank != 1)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_no_hang(tmp_path, name):
    assert hangs(dumped(tmp_path, HEALTHY[name])) == []


def subgroups(rank):
    """Rank 0 waits for rank 1 in their own group. Ranks 2 and 3 are idle."""
    own = recorder_entry(2, group="pair", process_group=("pair", "tp"))
    dump = recorder(recorder_entry(1, "completed"), *[own] * (rank == 0))
    return dump | {"pg_config": dump["pg_config"] | ({"pair": {"ranks": "[0, 1]"}} if rank < 2 else {})}


HUNG = {
    "timed": (lambda rank: recorder(done(1), *[started(2, dumped_s=602)] * (rank != 1)), 10),
    "timed out": (lambda rank: recorder(done(1), *[recorder_entry(2, retired=True, **TIMEOUT)] * (rank != 1)), 10),
    "gloo": (lambda rank: gloo(1) if rank == 1 else gloo(2, retired=False), 0),
    "gloo, timed out": (lambda rank: gloo(1 if rank == 1 else 2), 1),
    "gloo, dumped as it raised": (lambda rank: gloo(1 if rank == 1 else 2, retired=rank > 1), 0),
    "a batch": (lambda rank: recorder(*batch(1, rank), *batch(2, rank, "scheduled") * (rank == 0)), 0),
    "a subgroup": (subgroups, 0),
    "for hours": (lambda rank: recorder(done(1), *[started(2, dumped_s=7202)] * (rank != 1)), 59),
}


@pytest.mark.parametrize("name", HUNG)
def test_a_hang_begins_at_the_enqueue_and_lasts_until_the_dump(tmp_path, name):
    dump_of, minutes = HUNG[name]
    assert hangs(dumped(tmp_path, dump_of)) == [([1], 2, minutes or None)]


def test_an_untimed_dump_is_dated_by_its_file_or_by_the_user(tmp_path):
    dumped(tmp_path, lambda rank: recorder(*[recorder_entry(2, retired=False, **TIMEOUT)] * (rank != 1)))
    assert "the hang's length and cost are unknown" in read(tmp_path).notes
    assert hangs(tmp_path, time="2026-01-01T00:05:02Z") == [([1], 2, 5)]
    for path in tmp_path.iterdir():
        os.utime(path, ns=(T0 + 603 * SECOND,) * 2)
    assert hangs(tmp_path) == [([1], 2, 10)]


def test_the_dump_is_no_collective_with_a_tail(tmp_path):
    assert diagnose(dumped(tmp_path, HUNG["timed"][0])).tails["op"].to_list() == ["all_reduce"]
