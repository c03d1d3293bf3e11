"""Whom a job's logs point to, and which faults of hosts and links explain its timeout."""

import polars as pl
import pytest

import fabricscope
from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.ingest.readers import open_inputs
from fabricscope.model.tables import EVENTS
from tests.analytics.made_up import EPOCH, job
from tests.environment import hardware_case, samples
from tests.fabricscope.test_service import stream
from tests.logs import written as w
from tests.logs.written import SECOND, T0, saved

XID = "NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus."
LINKS = "a_device,a_port,b_device,b_port\n" + "\n".join(f"gpu{n},eth2,leaf{n // 4},Ethernet{n}" for n in range(5))


def incidents(tmp_path, *lines, **others):
    saved(tmp_path, "slurm-77.out", w.BEGIN, *lines)
    for name, more in others.items():
        saved(tmp_path, name if "." in name else f"{name}.log", more)
    analysis = fabricscope.analyze(tmp_path)
    assert "error" not in analysis.detectors.values()
    return analysis.incidents


def timeouts(*ranks, **call):
    return [w.timeout(rank, **call) for rank in ranks]


def but(*ranks):
    return [rank for rank in range(8) if rank not in ranks]


def exits(*failed):
    entry = "  time      : 2026-03-10_08:{}\n  host      : gpu9\n"
    entry += "  rank      : {} (local_rank: 0)\n  exitcode  : {} (pid: 1)"
    return [entry.format(*one) for one in failed]


def closed(rank):
    warning = w.nccl(rank, "misc/socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer gpu2<1>", 9)
    return f"{warning}\n[rank{rank}]: torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1"


def counts(*lines, op="AllReduce"):
    return "\n  ".join(["#0-0 (c0) MISMATCH", f"Communicator ranks have different {op} operation counts", *lines])


BEHIND = counts(
    "7 ranks have launched up to operation 90",
    "Rank 5 has launched up to operation 89 -- GPU 1 managed by process 4005 on node 192.0.2.2",
)
DEAD = "DEAD\n  1 job process is considered dead\n  Process 4005 on node 192.0.2.2 managing GPU 1"
FINGERPRINT = (
    "Rank {} is running collective: CollectiveFingerPrint(SequenceNumber=5, OpType=ALLREDUCE, TensorShape=[{}])"
)
# The lines, the ranks to blame, the layer, and words of the summary.
HANGS = {
    "never enqueued": ([*timeouts(*but(3)), w.signalled(3, 76, 76)], [3], "compute", "never reached all_reduce #77"),
    "never finished": ([*timeouts(*but(3), seq=78), w.timeout(3, enqueued=78)], [3], "compute", "never finished"),
    "another size": ([*timeouts(*but(3)), w.timeout(3, size=5)], [3], "application", "passed 5 elements"),
    "another call": ([*timeouts(*but(3)), w.timeout(3, op="BROADCAST")], [3], "application", "called broadcast"),
    "two that disagree": ([w.timeout(0), w.timeout(1, size=5)], [], "application", "1,024 elements"),
    "uneven all_to_all": ([w.timeout(n, op="ALLTOALL_BASE", size=n) for n in range(4)], [], "unknown", "every rank"),
    "a call of its own": ([w.timeout(0), *(w.signalled(n, 76, 76) for n in but(0))], [0], "application", "no other"),
    "a silent host": ([*w.joined(8), *timeouts(*but(0, 6, 7))], [6, 7], "host", "all ranks on gpu3"),
    "one rank's log": ([*w.joined(8), w.timeout(7)], [], "unknown", "does not show why"),
    "repeats left out": ([*timeouts(0, 1, 3), "[repeated 4x across cluster]"], [], "unknown", "does not show why"),
    "across groups": (
        [
            *(w.timeout(rank, group="5(tp)", within=rank - 4, seq=9) for rank in (4, 5, 7)),
            *timeouts(0, 1, 2, 3, second=702),
            *(w.signalled(rank, 76, 76) for rank in (4, 5, 6, 7)),
        ],
        [6],
        "compute",
        "never reached",
    ),
    "sizes differ only between groups": (
        [w.timeout(rank, group=f"{rank // 2 + 1}(dp)", within=rank % 2, size=rank // 2) for rank in range(6)],
        [],
        "unknown",
        "every rank of the group",
    ),
    "a crash, and the timeouts after it": (
        [f"{w.at(100)} [rank6]: KeyError: 'x'", *timeouts(*but(6)), *exits(("11:41", 0, -6))],
        [6],
        "application",
        "crashed with KeyError",
    ),
    "killed": (exits(("01:41", 0, -15), ("01:40", 1, -9)), [1], "host", "out-of-memory"),
    "killed by the launcher": ([*timeouts(*but(3)), *exits(("12:10", 3, -9))], [3], "compute", "fell silent"),
    "aborted by its watchdog": (exits(("11:40", 1, -6)), [], "unknown", "does not show why"),
    "retries toward a peer": ([*w.joined(8), w.retry(0, 2), w.retry(7, 2), w.retry(4, 0)], [4, 5], "fabric", "gpu2"),
    "retries of one host": ([*w.joined(8), w.retry(2, 0), w.retry(3, 3)], [2, 3], "fabric", "gpu1"),
    "retries all over": ([*w.joined(8), w.retry(0, 1), w.retry(4, 3)], [], "fabric", "no one host"),
    "calls alone": ([w.call(n, 3, size=9 if n == 2 else 8) for n in range(4)], [2], "application", "9 elements"),
    "fingerprints": (
        [f"[rank{n}]: RuntimeError: Detected mismatch between collectives. {FINGERPRINT.format(n, '4, 2')}, but "
         f"{FINGERPRINT.format(3, '4')}" for n in range(3)],
        [3],
        "application",
        "passed 4 elements",
    ),
    "RAS twice": ([*w.joined(8), w.ras(100, BEHIND), w.ras(400, BEHIND)], [5], "compute", "rank 5 on gpu2 never"),
    "RAS finds one dead": ([*w.joined(8), w.ras(100, DEAD)], [5], "host", "rank 5 on gpu2 stopped"),
    "RAS of a subgroup": ([w.ras(n, BEHIND, gpus=16) for n in (0, 60)], [], "compute", "a rank on 192.0.2.2 never"),
    "the last rank is silent": (["[rank3]: loading", *timeouts(0, 1, 2)], [3], "compute", "fell silent"),
    "of a known number": (["using world size: 4, data-parallel", *timeouts(0, 1, 2)], [3], "compute", "fell silent"),
    "connections closed": ([*w.joined(8), *map(closed, (0, 7))], [4, 5], "host", "closed its connections"),
    "a node failed": ([*w.joined(8), "srun: error: Node failure on gpu2"], [], "host", "gpu2 stopped answering"),
}  # fmt: skip


@pytest.mark.parametrize("name", HANGS)
def test_hangs(tmp_path, name):
    lines, ranks, layer, words = HANGS[name]
    (hang,) = incidents(tmp_path, lines)
    assert (hang.kind, hang.severity, hang.root.job) == ("hang", "page", "77")
    assert (list(hang.root.ranks), hang.layer) == (ranks, layer), hang.summary
    assert words in hang.summary


QUIET = {
    "calls in step": [*w.joined(4), *(w.call(rank, count) for count in range(20) for rank in range(4))],
    "RAS of a job that moves": [w.ras(0, BEHIND), w.ras(60, BEHIND.replace("90", "99").replace("89", "98"))],
    "connections closed at the end": [w.nccl(0, "misc/socket.cc:50 NCCL WARN Connection closed by remote peer h<1>")],
    "an exception that it survived": [f"{w.at(10)} [rank0]: ValueError: x", w.step(2, 60)],
    "one checkpoint": [w.step(n, 10 * n, 9000.0 if n == 15 else 1000.0) for n in range(30)],
    "a host starts": [
        w.kernel("n", 0, "mlx5_core 0000:5e:00.0: firmware version: 28.39.1002"),
        w.kernel("n", 2, "mlx5_core 0000:5e:00.1 eth3: Link down"),
        *w.flaps("n", first=2, times=1),
    ],
}


@pytest.mark.parametrize("name", QUIET)
def test_quiet(tmp_path, name):
    assert incidents(tmp_path, QUIET[name]) == []


def test_a_rank_is_known_by_its_own_file(tmp_path):
    files = {f"rank{rank}": w.timeout(rank) for rank in range(3)}
    assert incidents(tmp_path, rank3="loading", **files)[0].root.ranks == (3,)


def test_one_ras_report_only_raises_a_doubt(tmp_path):
    (doubt,) = incidents(tmp_path, w.ras(100, BEHIND))
    assert (doubt.severity, doubt.root.ranks) == ("info", (5,))
    assert "A second RAS report" in doubt.missing[0]


def test_a_hang_is_dated_and_charged_from_the_enqueue_and_each_start_is_judged_by_itself(tmp_path):
    again = [*w.joined(8, second=7000, pid=5000), *timeouts(*but(6), second=9000)]
    found = incidents(tmp_path, w.joined(8), timeouts(*but(3)), again, dmesg=w.flaps("other", first=11_000, times=1))
    hangs = sorted((one for one in found if one.kind == "hang"), key=lambda one: one.start_ns)
    assert [(str(one.root), (one.start_ns - T0) // SECOND, one.state) for one in hangs] == [
        ("77 rank 3 on gpu1 GPU 1", 100, "resolved"),
        ("77 rank 6 on gpu3 GPU 0", 8400, "open"),
    ]
    assert [one.gpu_hours_lost for one in hangs] == pytest.approx([8 / 6] * 2)


def switch_flaps(port):
    text = "Port {} oper state set from {}"
    return [
        w.syslog("leaf0", second + 6 * up, text.format(port, "down to up" if up else "up to down"))
        for second in (100, 120, 140)
        for up in (0, 1)
    ]


CUT_OFF = [*w.joined(8), w.retry(0, 2), w.retry(7, 2), *timeouts(*range(8))]
BUSY = [w.kernel("other", second, "mlx5_core 0000:5e:00.0 eth9: Link up") for second in range(0, 900, 50)]


@pytest.mark.parametrize(
    ("others", "root"),
    [
        ({"dmesg": w.flaps("gpu2.example.org")}, "gpu2.example.org:eth2"),
        ({"syslog": switch_flaps("Ethernet2")}, "leaf0:Ethernet2"),
        ({"syslog": switch_flaps("Ethernet2"), "dmesg": w.flaps("gpu2")}, "gpu2:eth2"),
        ({"syslog": switch_flaps("Ethernet2"), "dmesg": w.flaps("gpu2"), "links.csv": LINKS}, "leaf0:Ethernet2"),
    ],
)
def test_a_flap_the_retries_of_its_peers_and_the_timeout_are_one_incident(tmp_path, others, root):
    (flap,) = incidents(tmp_path, CUT_OFF, busy=BUSY, **others)
    assert (flap.kind, flap.severity, str(flap.root)) == ("link_flap", "page", root)
    assert [(job.job, job.gpus, job.gpu_hours_lost) for job in flap.jobs] == [("77", 8, pytest.approx(8 / 6))]


@pytest.mark.parametrize(("killed_s", "blamed"), [(30, (2,)), (35, (1,))], ids=["killed first", "killed afterwards"])
def test_an_exception_while_ranks_are_being_stopped_is_not_the_cause(tmp_path, killed_s, blamed):
    def ended(rank, second, code):
        lines = (
            f"time      : 2026-03-10_03:00:{second}",
            "host      : gpu1",
            f"rank      : {rank} (local_rank: {rank})",
        )
        return [f"[{rank}]:", *(f"  {line}" for line in (*lines, f"exitcode  : {code} (pid: 400{rank})"))]

    raised = ["[rank1]: Traceback (most recent call last):", "[rank1]: FileNotFoundError: [Errno 2] No such file"]
    told = "E0310 03:00:35.322000 3640 torch/distributed/elastic/multiprocessing/api.py:1002] failed"
    lines = [*raised, told, "Failures:", *ended(0, 35, -15), *ended(1, 35, 1), *ended(2, killed_s, -9)]
    (hang,) = incidents(tmp_path, lines)
    assert hang.root.ranks == blamed


def test_a_log_that_ends_as_its_link_comes_up_shows_the_recovery(tmp_path):
    assert told(incidents(tmp_path, dmesg=w.flaps("gpu1", times=1))) == [("link_down", "gpu1:eth2", "info", "resolved")]


def test_a_link_that_has_long_recovered_is_still_charged_with_the_timeout(tmp_path):
    (down,) = incidents(tmp_path, w.joined(8), timeouts(*range(8)), dmesg=w.flaps("gpu1", times=1), busy=BUSY)
    assert (down.kind, down.state, down.severity, down.symptoms) == ("link_down", "resolved", "page", ("hang of 77",))
    assert down.gpu_hours_lost == pytest.approx(8 / 6)


@pytest.mark.parametrize(
    ("job", "others"),
    [
        (CUT_OFF, {"dmesg": w.flaps("gpu1")}),
        (CUT_OFF, {"dmesg": w.flaps("gpu2", first=400)}),
        (CUT_OFF, {"syslog": switch_flaps("Ethernet1"), "links.csv": LINKS}),
        ([*w.joined(8), *timeouts(*range(8))], {"dmesg": w.flaps("gpu4")}),
        (HANGS["never enqueued"][0], {"dmesg": w.flaps("gpu1")}),
        (HANGS["another size"][0], {"dmesg": w.kernel("gpu1", 100, XID)}),
        ([*w.joined(8), *timeouts(*but(3))], {"dmesg": w.kernel("gpu4", 100, XID)}),
    ],
    ids=["other host", "too late", "other port", "other job", "rank was idle", "own fault", "other GPU"],
)
def test_without_reach_onset_and_mechanism_they_are_two(tmp_path, job, others):
    hang, other = incidents(tmp_path, job, **others)
    assert (hang.kind, other.severity, other.jobs, other.symptoms) == ("hang", "warn", (), ())


@pytest.mark.parametrize("second", [100, 500])
def test_a_gpu_that_fails_explains_the_silence_of_its_rank(tmp_path, second):
    (fault,) = incidents(tmp_path, w.joined(8), timeouts(*but(3)), dmesg=w.kernel("gpu1", second, XID))
    assert (fault.kind, fault.root.device, fault.root.job, fault.root.ranks) == ("gpu_fault", "gpu1", "77", (3,))
    assert fault.gpu_hours_lost == pytest.approx(8 / 6)


def told(found):
    return [(one.kind, str(one.root), one.severity, one.state) for one in found]


def test_a_watchdogs_storm_is_its_neighbours(tmp_path):
    storm = w.syslog("leaf0", 5, "PFC Watchdog detected PFC storm on port Ethernet1, queue index 3, queue id 0x1")
    found = incidents(tmp_path, syslog=storm, **{"links.csv": LINKS})
    assert told(found) == [("pause_storm", "gpu1:eth2", "page", "open")]


def test_links_that_go_down_together_are_one_incident(tmp_path):
    lines = [w.syslog("leaf0", 5, f"Port Ethernet{n} oper state set from up to down") for n in range(32)]
    assert told(incidents(tmp_path, syslog=lines)) == [("link_down", "leaf0", "warn", "open")]


def test_a_host_without_rdma(tmp_path):
    lines = [w.nccl(rank, "NCCL INFO Using network Socket") for rank in (0, 2, 4)]
    assert told(incidents(tmp_path, w.joined(4), lines)) == [("slow_link", "gpu2", "warn", "open")]


def test_logged_steps_that_slow_down(tmp_path):
    (slow,) = incidents(tmp_path, w.joined(8), (w.step(n, 3 * n, 3000.0 if n >= 20 else 1000.0) for n in range(30)))
    assert (slow.kind, slow.jobs[0].slowdown) == ("tail_latency", 3)
    assert slow.gpu_hours_lost == pytest.approx(8 * 10 * 2 / 3600)


@pytest.mark.parametrize(
    ("folder", "injected"),
    [
        (lambda: hardware_case("nvrx-gpu-error-1st/input"), (12, 14)),
        (lambda: hardware_case("nvrx-lock-gil-2nd/input"), (10, 15)),
        (lambda: samples("host/flight_recorder/lock_gil_1st"), (9, 14)),
    ],
)
def test_nvidias_labelled_dumps(folder, injected):
    (hang,) = fabricscope.analyze(folder()).incidents
    assert (hang.root.ranks, hang.gpu_hours_lost) == (injected, None)


@pytest.mark.slow
def test_the_service_tells_of_a_hang_although_nothing_follows_the_log(tmp_path):
    lines = [w.timeout(rank, second=700 + rank // 2) for rank in but(3)]
    batches = open_inputs([saved(tmp_path, "slurm-77.out", w.joined(8), lines)]).batches()
    (hang,) = stream(f"file:{tmp_path}/log", tmp_path / "store", *batches).incidents()
    assert (hang.kind, hang.root.ranks) == ("hang", (3,))


def test_a_log_whose_local_time_lags_by_hours_is_still_judged(tmp_path):
    files = (
        saved(tmp_path, "a.log", w.flaps("other", first=30_000, times=1)),
        saved(tmp_path, "b.log", HANGS["never enqueued"][0]),
    )
    batches = [batch for file in files for batch in open_inputs([file]).batches()]
    assert analyze_batches(batches, Config()).incidents[0].root.ranks == (3,)


def test_a_log_that_outlasts_a_jobs_timings_shows_no_hang():
    rows = job()
    in_flight = rows.with_columns(duration_ns=pl.when(pl.col("start_ns") < pl.max("start_ns")).then("duration_ns"))
    later = EVENTS.complete(pl.DataFrame({"ts_ns": [EPOCH + 900 * SECOND], "kind": "nic_warning", "device": "n"}))
    assert in_flight["duration_ns"].has_nulls()
    assert analyze_batches([{"collectives": in_flight}, {"events": later}], Config()).incidents == []
