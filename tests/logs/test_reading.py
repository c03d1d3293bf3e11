"""Lines of logs as events."""

import gzip
import json
import os
import random
import threading
from contextlib import closing

import pytest

import fabricscope
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.readers import ReaderSettings, registry, source
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.ingest.wire import Publisher
from fabricscope.model.errors import InputError
from fabricscope.model.schema import concat
from fabricscope.model.settings import validate
from tests.logs import written as w
from tests.logs.written import SECOND, T0, saved
from tests.readers.harness import read
from tests.readers.test_relay import drain, produce

XID = "NVRM: Xid (PCI:0000:3B:00): 79, pid=88, name=python3, GPU has fallen off the bus."
WATCHDOG = (
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=_ALLGATHER_BASE, NumelIn=4, "
    "NumelOut=32, Timeout(ms)=1800000) ran for 1800020 milliseconds before timing out."
)
ERROR = "h1:7:9 [3] net_ib.cc:1 NCCL WARN NET/IB"
WORDINGS = {
    XID: {"kind": "xid", "code": 79, "pci": "0000:3b:00", "pid": 88},
    "NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error": {"kind": "xid", "code": 48, "pci": "0000:03:00"},
    "NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.": {"kind": "xid", "code": 79, "pci": "0000:29:00"},
    "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 1": {"kind": "sxid", "code": 20034, "device": "n1"},
    "mlx5_core 0000:5e:00.1 ens3f1: Link down": {"kind": "link_down", "port": "ens3f1", "pci": "0000:5e:00"},
    "bnxt_en 0000:21:00.0 eno1: NIC Link is Up, 400000 Mbps": {"kind": "link_up", "port": "eno1"},
    "mlx5_core 0000:5e:00.0: poll_health:819:(pid 0): device's health compromised - reached": {"kind": "nic_error"},
    "mlx5_core 0000:5e:00.0: Port module event[error]: module 0, Cable error, Bus stuck": {"kind": "nic_warning"},
    "PFC Watchdog detected PFC storm on port Ethernet8, queue index 3, queue id 0x15": {"port": "Ethernet8", "code": 3},
    WATCHDOG: {"kind": "timeout", "op": "all_gather", "seq": 9, "elements": 4, "duration_ns": 1_800_020_000_000},
    "[E ProcessGroupNCCL.cpp:587] [Rank 6] Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST, "
    "Timeout(ms)=1800000) ran for 1800500 milliseconds": {"group_rank": 6, "op": "broadcast", "seq": None},
    "[PG 3 Rank 2] Timeout at NCCL work: 8": {"kind": "timeout", "communicator": "3", "group_rank": 2, "seq": 8},
    "[PG ID 2 PG GUID 17 Rank 0] Last enqueued NCCL work: 1, last completed NCCL work: -1.": {"completed": 0},
    "[TC][rank=3][name=tp] Operation timed out after 5000 ms": {"group_rank": 3, "duration_ns": 5 * SECOND},
    f"{ERROR} : Got completion from peer 10.0.0.2<41> with error 12, opcode 0, len 0, vendor err 129 (Recv)": {
        "code": 12,
        "peer": "10.0.0.2",
        "device": "h1",
    },
    f"{ERROR}: Got completion from peer n2.lab<41> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) "
    "reqSize=0 vendor_err=129 req_type=Recv hca mlx5_2": {"code": 12, "peer": "n2.lab", "port": "mlx5_2"},
    f"{ERROR} : mlx5_1:1 Got non-fatal async event: port error(10)": {"kind": "link_down", "port": "mlx5_1:1"},
    "h1:7:9 [0] NCCL INFO comm 0x5 rank 3 nranks 8 cudaDev 3 busId 10001b000 - Init COMPLETE": {"group_rank": 3},
    "[rank4]: torch.OutOfMemoryError: CUDA out of memory. Tried": {"message": "OutOfMemoryError: CUDA out of memory"},
    w.step(12, 0, 1234.5): {"kind": "step", "step": 12, "duration_ns": 1_234_500_000},
}


def events(tmp_path, *lines, name="a.log", **settings):
    return read(saved(tmp_path, name, *lines), **settings)["events"].to_dicts()


@pytest.mark.parametrize("line", WORDINGS)
def test_wordings(tmp_path, line):
    (event,) = events(tmp_path, "other output", line, name="dmesg-n1.txt")
    assert {name: event[name] for name in WORDINGS[line]} == WORDINGS[line]


@pytest.mark.parametrize(
    ("prefix", "rank", "device"),
    [
        ("[rank9]:[E310 08:00:00.000 ProcessGroupNCCL.cpp:6] ", 9, None),
        (" 1: [default1]:[rank9]:", 9, None),
        ("[rank1]:[rank9]:", 9, None),
        ("[1,9]<stderr>:", 9, None),
        ("gpu07: [rank9]:", 9, "gpu07"),
        ("\x1b[36m(Worker pid=31, ip=10.0.0.7)\x1b[0m [rank9]:", 9, "10.0.0.7"),
        ("[pod/train-worker-1/pytorch] 2026-03-10T08:00:00.1Z [rank9]:", 9, "train-worker-1"),
        (" 41%|##   | 41/100 [01:02:03<02:00:00]\r[rank9]:", 9, None),
    ],
)
def test_prefixes_of_launchers(tmp_path, prefix, rank, device):
    (event,) = events(tmp_path, '{"lr": 0.1}', prefix + WATCHDOG)
    assert (event["rank"], event["group_rank"], event["device"]) == (rank, 1, device)


@pytest.mark.parametrize(
    "line",
    [
        f"2026-03-10T09:00:00+0100 n1 kernel: {XID}",
        f"Mar 10 08:00:00 n1 kernel: [ 88.123456] {XID}",
        f"2026 Mar 10 08:00:00.000000 n1 ERR kernel: {XID}",
        f"<4>1 2026-03-10T08:00:00Z n1 kernel - - - {XID}",
        f"{T0 // SECOND}.000000 n1 kernel: {XID}",
        f"n1: [Tue Mar 10 08:00:00 2026] {XID}",
        f"ops@n1:~$ date\nTue Mar 10 08:00:00 UTC 2026\nops@n1:~$ dmesg -t\n{XID}",
        json.dumps({"__REALTIME_TIMESTAMP": str(T0 // 1000), "_HOSTNAME": "n1", "MESSAGE": XID}),
        json.dumps({"@timestamp": "2026-03-10T08:00:00Z", "host": {"name": "n1"}, "message": XID}),
    ],
)
def test_times_and_hosts_of_kernel_logs(tmp_path, line):
    os.utime(path := saved(tmp_path, "a.log", line), ns=(0, T0 + 200 * 86400 * SECOND))
    assert read(path).rows("events", "ts_ns", "device", "job") == [(T0, "n1", None)]


def test_a_year_comes_from_another_log_and_may_turn(tmp_path):
    saved(tmp_path, "a.log", f"Dec 31 23:59:59 n1 kernel: {XID}", f"Jan  1 00:00:01 n1 kernel: {XID}")
    saved(tmp_path, "b.log", f"2024-01-01T00:00:00Z n2 kernel: {XID}")
    assert [ns // SECOND - 1_704_067_200 for (ns,) in read(tmp_path).rows("events", "ts_ns")] == [-1, 0, 1]


def test_local_times_and_uptimes(tmp_path):
    assert events(tmp_path, f"2026-03-10 09:00:00 {XID}", timezone="Europe/Berlin")[0]["ts_ns"] == T0
    found = events(tmp_path, f"[  100.500000] {XID}", f"[  130.500000] {XID}", time="2026-03-10T08:00:00Z")
    assert [one["ts_ns"] - T0 for one in found] == [-30 * SECOND, 0]


def test_a_timeout_without_a_time_is_dated_by_the_lines_around_it(tmp_path):
    assert events(tmp_path, w.BEGIN, WATCHDOG)[0]["ts_ns"] == T0 + 1_800_020_000_000
    assert events(tmp_path, w.BEGIN, WATCHDOG, f"{w.at(9000)} launcher: failed")[0]["ts_ns"] == T0 + 9000 * SECOND


def test_torchtitan_steps_are_kept_once_and_timed_by_their_lines(tmp_path):
    line = "[titan] {},500 - root - INFO - \x1b[31mstep: {:2}  \x1b[32mloss:  6.1  tps: 5,856  mfu: 34.29%"
    found = events(tmp_path, (line.format(w.at(3 * step), step) for step in (10, 10, 20, 20)))
    assert [(one["step"], one["duration_ns"]) for one in found] == [(10, None), (20, 3 * SECOND)]


def test_only_the_last_calls_of_each_rank_are_kept_whatever_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 5000)
    found = events(tmp_path, w.joined(2), (w.call(rank, count) for count in range(100) for rank in range(2)))
    calls = [(one["pid"], one["seq"], one["communicator"]) for one in found if one["kind"] == "call"]
    assert calls == [(4000 + rank, count, "0xc0") for count in range(84, 100) for rank in range(2)]


def test_the_job_comes_from_slurms_file_name_or_the_folder(tmp_path):
    for name in ("a/slurm-77.out", "a/nccl.log", "b/run/attempt_1/3/stderr.log", "c/train-123456.err"):
        saved(tmp_path, name, w.timeout(0))
    assert set(read(tmp_path).rows("events", "job", "attempt")) == {("77", None), ("run", 1), ("123456", None)}


def test_no_secret_is_stored_and_a_log_read_twice_adds_nothing(tmp_path):
    twice = w.kernel("n1", 1, "NVRM: Xid (PCI:0000:3b:00): 45, Ch 8")
    lines = [w.BEGIN, '{"key": "hunter2"', "[rank1]: ValueError: hunter2", f"hunter2 {WATCHDOG} hunter2", twice, twice]
    for _ in range(2):
        fabricscope.analyze(saved(tmp_path, "a.log", lines), store=tmp_path / "store")
    store = fabricscope.connect(tmp_path / "store")
    assert store.sql("SELECT kind FROM events ORDER BY ALL").fetchall() == [
        ("crash",),
        ("timeout",),
        ("xid",),
        ("xid",),
    ]
    assert "hunter2" not in str([store.sql(f"FROM {name}").fetchall() for name in ("events", "rejects", "incidents")])


def test_a_line_of_interest_is_found_at_the_end_of_any_text_and_through_a_pipe(tmp_path):
    text = ('{"loss": 1}\n' + "warming up\n" * 40_000 + w.timeout(3)).encode()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(text),), daemon=True).start()
    assert set(read(pipe, limits={"document_bytes": 100}).rows("events", "rank")) == {(3,)}


def test_a_healthy_log_is_no_error_but_other_text_is(tmp_path):
    for name, line in (("a.txt", w.BEGIN), ("a.log", "step 1 done")):
        assert "has no line about a fault" in read(saved(tmp_path, name, line)).notes
    with pytest.raises(InputError, match="not in a format"):
        read(saved(tmp_path, "b.txt", "dear reader"))


def test_users_add_patterns_and_prefixes(tmp_path):
    pattern = {
        "kind": "link_down",
        "contains": "%LINEPROTO",
        "match": r"Interface (?P<port>\S+), changed state to down",
    }
    line = "<sw=leaf3> %LINEPROTO-5-UPDOWN: Interface Et1/1, changed state to down"
    (event,) = events(tmp_path, line, log_patterns=[pattern], log_prefixes=[r"<sw=(?P<device>\w+)>"])
    assert (event["kind"], event["device"], event["port"], event["source"]) == ("link_down", "leaf3", "Et1/1", "site")
    for match, problem in (("(", "not a regular expression"), ("(?P<prot>.)", "the group 'prot' is not one of")):
        with pytest.raises(InputError, match=problem):
            validate(ReaderSettings, {"log_patterns": [pattern | {"match": match}]}, "config")


def test_a_kafka_topic_of_log_lines_gives_events(tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(Publisher, "publish", lambda self, batch: batches.append(batch))
    with closing(connect(f"file:{tmp_path / 'log'}")) as transport:
        produce(transport, "telemetry", 1, [(0, line.encode()) for line in (w.BEGIN, *w.flaps("n1", times=1))])
        drain(transport, tmp_path)
    assert {name: rows.height for name, rows in concat(batches).items() if rows.height} == {"events": 2}


def test_messages_of_a_topic_that_carries_a_log():
    batches = []
    reading = InputReading(Session(ReaderSettings(), batches.append, streaming=True), "logs-0")
    wrapped = {"log": WATCHDOG, "time": "2026-03-10T08:00:05Z", "job": "4711", "kubernetes": {"host": "n2"}}
    for text in ("export KEY=hunter2", w.kernel("n1", 0, XID), "key: hunter2", '{"hunter2', json.dumps(wrapped)):
        registry.read_message(text.encode(), reading)
    reading.flush()
    found = concat(batches)
    assert found["events"].select("device", "job", "ts_ns").rows() == [
        ("n1", None, T0),
        ("n2", "4711", T0 + 5 * SECOND),
    ]
    assert "hunter2" not in str(found["rejects"].rows())


def test_a_trainers_dict_is_a_line_of_its_log_and_no_broken_json():
    batches = []
    reading = InputReading(Session(ReaderSettings(), batches.append, streaming=True), "logs-0")
    registry.read_message(f"{{'loss': 1.2, 'epoch': 0.1}}\n{WATCHDOG}".encode(), reading)
    reading.flush()
    assert {name: rows.height for name, rows in concat(batches).items() if rows.height} == {"events": 1}


@pytest.mark.parametrize("key", ["namespace_name", "pod_namespace", "namespace"])
def test_jobs_of_one_name_in_two_namespaces_stay_apart(tmp_path, key):
    labels = {"training.kubeflow.org/job-name": "llm"}
    lines = [{"log": WATCHDOG, "kubernetes": {key: namespace, "labels": labels}} for namespace in ("red", "blue")]
    (tmp_path / "pods.log").write_text("\n".join(map(json.dumps, lines)))
    assert set(read(tmp_path / "pods.log")["events"]["job"]) == {"red/llm", "blue/llm"}


RAS_JSON = """{"nccl_version": "2.28.9", "timestamp": "2026-03-10 08:00:00", "communicators_count": 1,
"communicators": [
{"hash": "0x0c0", "size": 2, "ranks": [{"rank": 0, "host": "10.0.0.1", "pid": 8,
"collective_counts": {"AllReduce": 2}}],
"missing_ranks": [{"rank": 1, "host": "10.0.0.2", "pid": 9, "nvml_dev": 1
"status": {"unresponsive": true, "considered_dead": false}}]}]}"""


def test_ras_as_json_with_the_comma_that_nccl_leaves_out(tmp_path):
    found = read(saved(tmp_path, "ras.json", RAS_JSON))
    assert found.one("events", "group_rank", "op", "seq", "ts_ns", kind="progress") == (0, "all_reduce", 2, T0)
    assert found.one("events", "group_rank", "device", "gpu", kind="unresponsive") == (1, "10.0.0.2", 1)


def garbled(text, rng):
    data = bytearray(text.encode())
    for _ in range(rng.randint(1, 40)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.randint(0, 6)] = rng.choice([rng.randbytes(3), b"9" * 25, b"\n", b"-", data[other:][:60]])
    return bytes(data[: rng.randint(len(data) // 2, len(data))])


@pytest.mark.parametrize("seed", range(6))
def test_no_garbled_or_truncated_log_crashes_a_reader_or_a_detector(tmp_path, seed, caplog):
    rng = random.Random(seed)
    counts = "#0-0 (c0) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
    counts += "  3 ranks have launched up to operation 9\n  Rank 1 has launched up to operation 8 -- GPU 1"
    job = [w.BEGIN, *w.joined(4), w.call(0, 1), w.call(1, 1), w.timeout(1), w.signalled(0, 76, 76), w.retry(2, 0)]
    texts = ["\n".join([*WORDINGS, *w.flaps("gpu0")]), "\n".join(job), w.ras(0, counts) + w.ras(99, counts), RAS_JSON]
    for number, text in enumerate(texts * 5):
        (tmp_path / f"{number}.log").write_bytes(garbled(text, rng))
    analysis = fabricscope.analyze(tmp_path)
    assert analysis.rows["events"] > 20
    assert "error" not in analysis.detectors.values(), caplog.text
