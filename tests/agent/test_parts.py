"""The parts of the agent that need no PyTorch. A GPU is stood in for by events that only answer questions."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import polars as pl
import pytest

import fabricscope
from fabricscope.agent import outbox, sinks, timing
from fabricscope.agent.calls import Call, Step
from tests.environment import REPOSITORY
from tests.waiting import eventually

MS, SECOND = 10**6, 10**9


def call(start_ms=None, end_ms=None, is_async=True, backward=-1, issued_ns=1, **more):
    start_ns, end_ns = (None if ms is None else ms * MS for ms in (start_ms, end_ms))
    return Call("0", "all_reduce", 1, 4, 16, 0, issued_ns, is_async, backward, start_ns, end_ns, **more)


def test_without_any_package_it_imports_and_lets_the_script_run(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'trained'")
    (tmp_path / "train.py").write_text("import sys, beside; print(beside.WORD, __name__, sys.argv[1:]); sys.exit(7)")
    command = [sys.executable, "-S", "-m", "fabricscope.agent", tmp_path / "train.py", "-m", "x"]
    done = subprocess.run(command, env={"PYTHONPATH": REPOSITORY}, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (7, "trained __main__ ['-m', 'x']\n")
    assert done.stderr == "fabricscope: the agent did not start, and the job goes on: No module named 'torch'\n"


@pytest.mark.parametrize(
    ("calls", "compute_ms"),
    [
        ([], 100),
        ([call(10, 30, is_async=False), call(50, 60, is_async=False)], 70),
        # Buckets that wait for a later rank, while this one works on.
        ([call(20, 39, backward=1), call(40, 59, backward=1), call(60, 80, backward=1)], 80),
        ([call(20, 90, backward=1), call(60, 80, backward=1)], 70),
        ([call(20, 40, backward=1), call(60, 80, backward=2)], 60),
        ([call(20, None)], 100),
        ([call(20, 40, exact=False)], None),
        ([call(20, 40, stream="another")], None),
    ],
)
def test_compute_is_the_step_less_its_waits(calls, compute_ms):
    assert Step(1, calls).compute_ns(0, 100 * MS) == (compute_ms and compute_ms * MS)


class Event:
    def __init__(self, at_ms=None):
        self.at_ms = at_ms

    def query(self):
        return self.at_ms is not None

    def elapsed_time(self, other):
        return other.at_ms - self.at_ms


def test_times_are_the_gpus_however_far_ahead_the_calls_are_issued(monkeypatch):
    monkeypatch.setattr(timing, "allow_queries_during_capture", lambda: True)
    clock, at_ns = timing.Timing(), time.time_ns() - 10 * SECOND
    queued = {"stream": SimpleNamespace(device=0), "issued_ns": at_ns}
    work = SimpleNamespace(is_completed=lambda: True, _get_duration=lambda: 30.0)
    calls = [
        call(start_event=Event(500), end_event=Event(520), **queued),
        call(start_event=Event(600), work=work, **queued),
        call(start_event=Event(610), work=work, **queued),
        call(start_event=Event(700), end_event=Event(), **queued),
        call(start_event=Event(), end_event=Event(), **queued),
    ]
    for one in calls:
        clock.update(one)
    spans = [
        [ns and (ns - at_ns) // MS for ns in (one.start_ns and one.start_ns + one.queued_ns, one.end_ns)]
        for one in calls
    ]
    assert spans == [[0, 20], [100, 130], [130, 160], [200, None], [None, None]]


def test_a_blocked_sink_costs_the_oldest_rows_and_they_are_counted(monkeypatch):
    monkeypatch.setattr(outbox, "MOST_ROWS", 3)
    written, entered, free = [], threading.Event(), threading.Event()
    box = outbox.Outbox(SimpleNamespace(write=lambda lines: (entered.set(), free.wait(), written.append(lines))))
    box.add(["0"])
    entered.wait()
    box.add(list("12345"))
    free.set()
    assert (box.close(60), box.dropped, written) == (0, 2, [b"0\n", b"3\n4\n5\n"])


def test_a_sink_that_comes_back_gets_its_rows_and_its_files_stay_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "_RETRY_S", 0.01)
    monkeypatch.setattr(sinks, "FILE_BYTES", 2)
    (tmp_path / "out").touch()
    box = outbox.Outbox(sink := sinks.FileSink(tmp_path / "out", "../a job", 7, 3))
    box.add(["1"])
    eventually(lambda: "cannot write" in caplog.text)
    (tmp_path / "out").unlink()
    assert (box.close(60), (tmp_path / "out/_._a_job/rank3-7.jsonl").read_text()) == (0, "1\n")
    sink.write(b"2\n")
    sink.write(b"3\n")
    assert {file.name: file.read_text() for file in tmp_path.rglob("rank*")} == {
        "rank3-7.jsonl.1": "2\n",
        "rank3-7.jsonl": "3\n",
    }


@pytest.mark.parametrize(("waited_s", "blamed"), [(1, []), (20, [(2,)])])
def test_a_job_that_is_killed_in_a_short_wait_has_not_hung(tmp_path, waited_s, blamed):
    def row(job, op, seq, rank, at_s, duration_ns=MS):
        start_ns = int((1_767_225_600 + at_s) * SECOND)
        return job, op, seq, rank, start_ns, duration_ns, None if op == "waiting" else seq

    rows = [row("a", "all_reduce", seq, rank, seq / 2) for seq in range(20) for rank in range(4)]
    rows += [row("a", "all_reduce", 20, rank, 10, None) for rank in (0, 1, 3)]
    rows += [row("a", "waiting", seq, 0, 10 + seq, 0) for seq in range(1, waited_s + 1)]
    rows += [row("another", "all_reduce", seq, 0, seq) for seq in range(60)]
    columns = ["job", "op", "seq", "rank", "start_ns", "duration_ns", "step"]
    pl.DataFrame(rows, columns, orient="row").write_csv(tmp_path / "collectives.csv")
    assert [one.root.ranks for one in fabricscope.analyze(tmp_path).incidents] == blamed
