"""Slurm's and Kubernetes' jobs, and how a node is joined with its NICs."""

import time

import pytest

from fabricscope.ingest.collectors.slurm_poll import SlurmPoll
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.readers.schedulers.host_lists import expand
from fabricscope.ingest.readers.schedulers.slurm_fields import SACCT_FIELDS
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from tests.environment import cli, samples
from tests.readers.harness import SECOND, T0, read, write
from tests.site.test_metric_names import answer, page
from tests.slurm_cluster import slurm_cluster

HOUR = 3600 * SECOND
SACCT = """\
JobIDRaw|JobName|Start|End|State|NodeList|AllocTRES
7|a|b|2026-01-01T01:00:00|2026-01-01T02:00:00|NODE_FAIL|gpu[01-02]|cpu=2,gres/gpu:h100=4,gres/gpu=4,gres/gpumem=9
7.batch|batch|2026-01-01T01:00:00|2026-01-01T02:00:00|FAILED|gpu01|cpu=2
7|a|b|2026-01-01T03:00:00|Unknown|RUNNING|gpu[01,03]|cpu=2,gres/gpu=4
8|two
lines|2026-01-01T01:00:00|2026-01-01T01:30:00|CANCELLED by 1000|cpu1|cpu=2
9|waits|Unknown|Unknown|PENDING|None assigned|
10|broken|2026-01-01T01:00:00|Unknown|RUNNING|gpu[01-|cpu=2
"""


def test_sacct(tmp_path):
    result = read(write(tmp_path, "sacct.txt", SACCT), timezone="Europe/Berlin")
    assert result.rows("jobs", "job", "attempt", "name", "state", "start_ns", "end_ns", "gpus") == [
        ("7", 0, "a|b", "NODE_FAIL", T0, T0 + HOUR, 4),
        ("7", 1, "a|b", "RUNNING", T0 + 2 * HOUR, None, 4),
        ("8", 0, "two\nlines", "CANCELLED", T0, T0 + HOUR // 2, 0),
    ]
    assert result.rows("placement", "rank", "host", end_ns=None) == list(
        enumerate(["gpu01", "gpu01", "gpu03", "gpu03"])
    )
    assert set(result["placement"]["job"]) == {"7"}
    assert result.one("rejects", "position", "reason") == ("8", "'gpu[01-' is not a list of hosts")


def test_only_jobs_that_ran_in_the_period_are_kept_under_their_true_attempts(tmp_path):
    ports = write(tmp_path, "ports.csv", f"ts_ns,device,port,rx_bytes\n{T0 + 5 * HOUR},gpu01,p1,1\n")
    result = read(write(tmp_path, "sacct.txt", SACCT), ports, from_time=str(T0 + 4 * HOUR))
    assert result.rows("jobs", "job", "attempt") == [("7", 1)]


def test_an_end_in_the_repeated_hour_is_not_before_its_start(tmp_path):
    text = "JobID|Start|End|NodeList\n1|2026-10-25T02:50:00|2026-10-25T02:10:00|n1\n"
    result = read(write(tmp_path, "sacct.txt", text), timezone="Europe/Berlin")
    start_ns, end_ns = result.one("jobs", "start_ns", "end_ns")
    assert (end_ns - start_ns, "clocks repeat" in result.notes) == (HOUR // 3, True)


def scontrol(state, restarts, run_time, start_s, nodes):
    times = f"RunTime={run_time} StartTime={T0 // SECOND + start_s} EndTime={T0 // SECOND + start_s + 3600}"
    return f"JobId=7 JobName=a UserId=u JobState={state} Restarts={restarts} {times} NodeList={nodes} NumNodes=2\n"


def test_a_requeued_job_that_is_being_stopped_has_not_started_again(tmp_path):
    text = scontrol("RUNNING", 0, "00:00:06", 0, "gpu[01-02]") + scontrol("COMPLETING", 1, "00:00:00", 60, "gpu01")
    assert read(write(tmp_path, "jobs.txt", text)).rows("jobs", "attempt", "start_ns") == [(0, T0)]


def test_a_job_that_is_stuck_completing_has_ended_on_all_its_nodes(tmp_path):
    store, settings = Store.create(tmp_path / "store"), {"source": "scontrol"}
    for state, nodes in (("RUNNING", "gpu[01-02]"), ("COMPLETING", "gpu02")):
        said = write(tmp_path, "said", scontrol(state, 0, "00:00:06", 0, nodes))
        poll = SlurmPoll(ReaderSettings(slurm=settings | {"prefix": ["sh", "-c", 'cat "$0"', str(said)]}), store)
        for batch in poll.new_rows():
            store.upsert("placement", batch["placement"])
    placed = store.read("placement").sort("rank")
    assert (placed["host"].to_list(), placed["end_ns"].null_count()) == (["gpu01", "gpu02"], 0)


def test_the_json_of_later_versions(tmp_path):
    job = {
        "job_id": 5,
        "nodes": "n[1-2]",
        "job_state": ["RUNNING"],
        "restart_cnt": 2,
        "tres_per_node": "gres/gpu:h100:8",
    }
    times = {"start_time": {"set": True, "number": T0 // SECOND}, "end_time": {"set": True, "number": T0 // SECOND + 9}}
    result = read(write(tmp_path, "squeue.json", {"jobs": [job | times]}))
    assert result.one("jobs", "attempt", "start_ns", "end_ns", "gpus") == (2, T0, None, 16)


def test_host_lists():
    assert expand("r[1-2]n[09-10],login") == ("r1n09", "r1n10", "r2n09", "r2n10", "login")
    for bad in ("n[0-999999999]", "n[1-999][1-999]", "@all", "n[1-4]!n2", "n[4-1]"):
        with pytest.raises(ValueError, match="hosts"):
            expand(bad)


def test_slurms_topology_gives_tiers_and_no_links(tmp_path):
    tree = read(samples("switch/slurm-topology/tree.conf"))
    assert (tree.one("devices", "parent", device="srv1101"), len(tree.rows("devices", role="host"))) == (
        "switch.1.1",
        96,
    )
    assert (tree.one("devices", "role", device="switch.2.1"), tree.ends) == ("spine", [])
    assert len(read(samples("switch/slurm-topology/block.conf"))["devices"]) == 96
    switches = "[{switch: top, children: 's[1-2]'}, {switch: s1, nodes: n1}, {switch: s2, nodes: 'n[1-2]'}]"
    text = f"- topology: t\n  tree:\n    switches: {switches}\n"
    assert set(read(write(tmp_path, "topology.yaml", text)).rows("devices", "device", "role", "parent")) == {
        ("s1", "leaf", "top"),
        ("s2", "leaf", "top"),
        ("n1", "host", "s1,s2"),
        ("n2", "host", "s2"),
    }


def test_kube_state_metrics(tmp_path):
    def pod(name, node, until_s, gpus, owner="llama"):
        def series(metric, value, **labels):
            own = {"__name__": f"kube_pod_{metric}", "namespace": "ml", "pod": name, "uid": name, **labels}
            return own, [(at, value) for at in range(0, until_s + 1, 30)]

        yield series("info", 1, node=node, created_by_kind="PyTorchJob", created_by_name=owner)
        yield series("start_time", T0 // SECOND - 60)
        yield series(
            "container_resource_requests", gpus or 4, resource="nvidia_com_gpu" if gpus else "cpu", container="c"
        )

    pods = [pod("llama-worker-0", "gpu2", 600, 2), pod("llama-master-0", "gpu1", 600, 2)]
    pods += [pod("old-0", "gpu3", 120, 1, "old"), pod("web-0", "cpu1", 600, 0, "web")]
    result = read(write(tmp_path, "pods.json", answer(*(series for each in pods for series in each))))
    assert set(result.rows("jobs", "job", "state", "start_ns", "end_ns", "gpus")) == {
        ("ml/llama", "RUNNING", T0 - 60 * SECOND, None, 4),
        ("ml/old", "ENDED", T0 - 60 * SECOND, T0 + 120 * SECOND, 1),
    }
    assert result.rows("placement", "rank", "host", job="ml/llama") == list(enumerate(["gpu1", "gpu1", "gpu2", "gpu2"]))


@pytest.mark.parametrize(
    ("cabled", "labels"),
    [
        ("gpu01-ens1,p1", 'device="mlx5_0",port="1",netdev="ens1"'),
        ("gpu01-nic0,ens1", 'device="mlx5_0",port="1",netdev="ens1"'),
        ("gpu01 mlx5_0,1", 'device="mlx5_0",port="1",netdev="ens1"'),
        ("gpu01,mlx5_0", 'device="mlx5_0",port="1"'),
        ("gpu01,enp26s0f0np0", 'device="rocep26s0f0",port="1"'),
    ],
)
def test_a_nic_is_found_whatever_the_cabling_calls_it(tmp_path, cabled, labels):
    links = write(
        tmp_path, "links.csv", f"a_device,a_port,b_device,b_port\nleaf1,Et1,{cabled}\nleaf2,Et1,gpu01-nic7,ens8\n"
    )
    counters = page(tmp_path, f'rdma_np_cnp_sent_total{{instance="GPU01.example.net:9879",{labels}}} 1')
    assert ",".join(read(counters, links).one("ports", "device", "port")) == cabled


@pytest.mark.slow
def test_a_real_slurm_with_a_job_that_is_requeued(tmp_path, monkeypatch):
    def poll_all():
        # Each poll is by a service that has just started.
        for source, store in stores.items():
            for batch in SlurmPoll(ReaderSettings(slurm={"source": source}), store).new_rows():
                for name, rows in batch.items():
                    store.upsert(name, rows)

    def saved(command):
        return read(write(tmp_path, "saved", slurm.run(*command.split(), TZ="Asia/Tokyo")), timezone="Asia/Tokyo")

    stores = {source: Store.create(tmp_path / source) for source in ("sacct", "scontrol")}
    with slurm_cluster() as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.environment["SLURM_CONF"])
        before_ns, job = time.time_ns() - SECOND, slurm.start_job("-N2", "--gres=gpu:8", "-J", "a | b")
        poll_all()
        time.sleep(3)  # Starts that are closer count as one.
        slurm.requeue(job)
        poll_all()
        columns = ("job", "attempt", "name", "state", "start_ns", "end_ns", "gpus")
        first, second = both = saved(f"sacct -a -X -D -P -o {SACCT_FIELDS}").rows("jobs", *columns)
        assert [row[:4] for row in both] == [(job, 0, "a | b", "REQUEUED"), (job, 1, "a | b", "RUNNING")]
        assert before_ns <= first[4] < first[5] <= second[4] <= time.time_ns()
        assert second[5:] == (None, 16)
        assert saved("sacct -D --json").rows("jobs", *columns) == both
        assert saved("sacct -D -o JobID,Start,End,State,NodeList").rows("jobs", "start_ns") == [first[4:5], second[4:5]]
        for command in ("scontrol show job", "scontrol -o show job", "squeue --json"):
            result = saved(command)
            assert result.rows("jobs", *columns) == [second], command
            assert result["placement"]["host"].to_list() == ["gpu01"] * 8 + ["gpu02"] * 8
        assert saved("squeue -o %all").one("jobs", "name", "start_ns", "gpus") == ("a | b", second[4], 16)
        assert abs(saved("squeue -l").one("jobs", "start_ns") - second[4]) <= 2 * SECOND
        with pytest.raises(InputError, match="run sacct -a"):
            saved("sacct")
        slurm.run("scancel", job)
        slurm.wait_for(job, "CANCELLED")
        poll_all()
        cli("run", "--slurm", "sacct", "--store", tmp_path / "served", "--until-idle", "1s", "--metrics", "off")
    for store in (*stores.values(), Store.open(tmp_path / "served")):
        jobs, placement = store.read("jobs").sort("attempt"), store.read("placement")
        assert jobs["attempt", "state", "start_ns"].rows() == [(0, "REQUEUED", first[4]), (1, "CANCELLED", second[4])]
        assert (placement.height, placement["end_ns"].null_count()) == (32, 0)
