"""`why`, on logs, on a store, on both, and on a Prometheus server."""

import csv
import json
import time

import pytest
from typer.testing import CliRunner

import fabricscope
from fabricscope.cli.main import build_app
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.incident_notes import add_note
from fabricscope.model.incident import Evidence, JobImpact, Root
from fabricscope.model.units import format_gpu_time
from tests.environment import REPOSITORY
from tests.logs.written import BEGIN, SECOND, T0, at, flaps, joined, kernel, saved, signalled, step, timeout
from tests.site.servers import prometheus
from tests.sql import stores

EXAMPLE = REPOSITORY / "examples/hung-job"
XID = "NVRM: Xid (PCI:0000:1b:00): 79, pid=4003, name=python3, GPU has fallen off the bus."
HOURS = 3600


def hang(folder, name="slurm-7.out", second=100):
    """Rank 3, on gpu1, never enters what the others enter at that second."""
    waiting = (timeout(rank, second=second + 600) for rank in range(3))
    return saved(folder, name, BEGIN, joined(4), waiting, signalled(3, 76, 76, second + 601))


def steady(folder, name="slurm-8.out", steps=20):
    return saved(folder, name, joined(4), (step(number, 10 + number) for number in range(steps)))


def sacct(folder, *jobs):
    rows = (
        f"{job}|{name}|{at(0, '%FT%T')}|{at(900, '%FT%T')}|{state}|{nodes}|gres/gpu=4"
        for job, name, state, nodes in jobs
    )
    return saved(folder, "sacct.txt", "JobIDRaw|JobName|Start|End|State|NodeList|AllocTRES", rows)


def places(answer):
    return [(one.device, one.port, one.gpu, one.ranks) for one in answer.suspects]


def command(*arguments):
    done = CliRunner().invoke(build_app("why"), ["why", *map(str, arguments)], catch_exceptions=False)
    return done.stdout


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_log_alone_names_the_rank_its_host_and_what_to_collect():
    answer = fabricscope.why(EXAMPLE / "slurm-4711.out")
    assert (answer.job, answer.verdict, places(answer)) == ("4711", "compute", [("gpu08", None, 1, (5,))])
    assert answer.gpu_hours_lost == pytest.approx(8 * 600 / HOURS, rel=0.01)
    assert [one.ts_ns for one in answer.timeline] == sorted(one.ts_ns for one in answer.timeline)
    assert "kernel log" in answer.missing[0]
    assert not any("Network" in line for line in answer.checked)


def test_the_manual_shows_what_the_command_prints():
    manual = (REPOSITORY / "docs/why.md").read_text(encoding="utf-8")
    shown = manual.partition("```text\n")[2].partition("```")[0]
    assert shown.split() == command(EXAMPLE).split()


def test_json_and_csv():
    answer = json.loads(command(EXAMPLE, "--format", "json"))
    assert (answer["verdict"], [one["kind"] for one in answer["incidents"]]) == ("host", ["gpu_fault"])
    assert answer["suspects"][0].items() >= {"device": "gpu08", "port": None, "gpu": 1, "ranks": [5]}.items()
    (row,) = csv.DictReader(command(EXAMPLE, "--format", "csv").splitlines())
    assert (row["job"], row["verdict"], row["ranks"]) == ("4711", "host", "[5]")


@pytest.mark.parametrize("stored", ["job", "kernel"])
@pytest.mark.parametrize(("host", "verdict"), [("gpu1", "host"), ("gpu9", "compute")])
def test_files_and_a_store_are_diagnosed_together_and_the_store_is_unchanged(tmp_path, stored, host, verdict):
    """The job started hours before, so its ranks' hosts lie outside the time that is looked at again."""
    logs = {"job": hang(tmp_path, second=5 * HOURS), "kernel": saved(tmp_path, "k.txt", kernel(host, 5 * HOURS, XID))}
    fabricscope.analyze(logs.pop(stored), store=tmp_path / "store")
    before = contents(tmp_path / "store")
    answer = fabricscope.why(list(logs.values()), store=tmp_path / "store")
    assert (answer.job, answer.verdict, len(answer.incidents)) == ("7", verdict, 1)
    assert [(one.device, one.ranks) for one in answer.suspects] == [("gpu1", (3,))]
    assert answer.gpu_hours_lost == pytest.approx(4 * 600 / HOURS)
    assert contents(tmp_path / "store") == before


def test_of_several_jobs_the_troubled_one_is_chosen_and_another_can_be_asked_for(tmp_path):
    hang(tmp_path), steady(tmp_path)
    answer = fabricscope.why(tmp_path)
    assert (answer.job, answer.other_jobs) == ("7", ["8"])
    other = fabricscope.why(tmp_path, job="8")
    assert (other.verdict, other.suspects, other.gpu_hours_lost) == ("none", [], 0)
    with pytest.raises(fabricscope.InputError, match=r"no job '9'\. It has 7, 8"):
        fabricscope.why(tmp_path, job="9")


def test_job_names_a_log_that_does_not_name_its_job_and_no_other(tmp_path):
    answer = fabricscope.why(hang(tmp_path, "last-night/train.log"), job="4242")
    assert answer.summary.startswith("Job 4242 hung: rank 3")
    with pytest.raises(fabricscope.InputError, match="no job '4242'"):
        fabricscope.why(hang(tmp_path), job="4242")


def test_none_takes_data_that_could_have_shown_a_fault(tmp_path):
    for log in (
        steady(tmp_path, steps=3),
        saved(tmp_path, "quiet.log", BEGIN),
        sacct(tmp_path, (5, "a", "COMPLETED", "gpu0")),
    ):
        answer = fabricscope.why(log)
        assert (answer.verdict, answer.gpu_hours_lost) == ("unknown", None)
        assert answer.missing


@pytest.mark.parametrize(
    ("state", "verdict"), [("COMPLETED", "none"), ("FAILED", "unknown"), ("TIMEOUT", "unknown"), ("NODE_FAIL", "host")]
)
def test_steady_steps_do_not_clear_a_job_that_the_scheduler_saw_fail(tmp_path, state, verdict):
    assert fabricscope.why([steady(tmp_path), sacct(tmp_path, (8, "a", state, "gpu[0-1]"))]).verdict == verdict


def test_a_fault_on_its_host_explains_a_failed_job_that_left_no_log(tmp_path):
    jobs = sacct(tmp_path, (5, "llm", "FAILED", "gpu[0-1]"), (4, "other", "COMPLETED", "gpu[2-3]"))
    paths = [jobs, saved(tmp_path, "k.txt", kernel("gpu1", 880, XID))]
    answer = fabricscope.why(paths, job="llm")
    assert (answer.job, answer.verdict, places(answer)) == ("5", "host", [("gpu1", None, None, ())])
    assert fabricscope.why(paths).job == "5"
    other = fabricscope.why(paths, job="4")
    assert (other.verdict, other.suspects) == ("unknown", [])


def test_a_fault_that_cannot_be_tied_to_the_job_is_only_a_suspect(tmp_path):
    log = saved(tmp_path, "k.txt", flaps("gpu1"))
    assert (fabricscope.why(log).job, fabricscope.why(log).verdict) == (None, "fabric")
    answer = fabricscope.why(log, job="7")
    assert (answer.verdict, places(answer)) == ("unknown", [("gpu1", "eth2", None, ())])


def test_a_false_alarm_is_no_cause(tmp_path):
    store = stores.build(tmp_path)
    assert fabricscope.why(store=tmp_path).verdict == "host"
    add_note(store, store.incidents()[0], "night shift", "false_alarm", "")
    assert fabricscope.why(store=tmp_path).incidents == []


def test_what_ended_the_job_comes_before_what_cost_more(tmp_path):
    store = stores.build(tmp_path)
    stuck = {"kind": "hang", "layer": "compute", "root": Root(job="train", ranks=(1, 2)), "start_ns": stores.at(59)}
    cost = (JobImpact(job="train", gpus=4, gpu_hours_lost=0.001),)
    stores.record(store, stores.storm(id="hang", **stuck, last_seen_ns=stores.at(60), jobs=cost))
    answer = fabricscope.why(store=tmp_path)
    assert places(answer) == [("host1", None, None, (1,)), ("host2", None, None, (2,)), ("host3", "p1", None, (3,))]
    assert (answer.suspects[2].peer_device, answer.gpu_hours_lost) == ("leaf1", pytest.approx(0.021))


@pytest.mark.parametrize(
    ("host", "second", "verdict"), [("host1", 0, "none"), ("elsewhere", 0, "unknown"), ("host1", -HOURS, "unknown")]
)
def test_counters_clear_only_the_hosts_and_the_time_that_they_cover(tmp_path, host, second, verdict):
    """host1 reports nothing itself, and its leaf does."""
    stores.build(tmp_path)
    placed = {"job": "placed", "rank": 0, "host": host, "start_ns": stores.at(second), "end_ns": stores.at(15)}
    stores.append(Store.open(tmp_path), "placement", [placed])
    answer = fabricscope.why(store=tmp_path, job="placed")
    assert (answer.verdict, answer.gpu_hours_lost) == (verdict, None)
    assert any(line.startswith("Network") for line in answer.checked) == (verdict == "none")


@pytest.mark.slow
def test_prometheus_is_asked_for_the_time_of_the_job(tmp_path):
    history = [
        (f'DCGM_FI_DEV_XID_ERRORS{{Hostname="gpu1",gpu="1"}} {79 * (second > 90)}', T0 + second * SECOND)
        for second in range(0, 720, 15)
    ]
    with prometheus(tmp_path / "server", "--storage.tsdb.retention.time=100y", history=history) as url:
        answer = fabricscope.why([hang(tmp_path), url])
        older = fabricscope.why([saved(tmp_path, "slurm-9.out", joined(4, second=-9 * HOURS)), url])
    assert older.verdict == "unknown"
    assert "without Prometheus" in older.notes[-1]
    assert (answer.verdict, places(answer)) == ("host", [("gpu1", None, 1, (3,))])


@pytest.mark.slow
def test_prometheus_is_asked_up_to_the_present_for_a_job_that_is_running(tmp_path):
    now = int(time.time())
    history = [
        (f'DCGM_FI_DEV_XID_ERRORS{{Hostname="gpu1",gpu="1"}} {79 * (second > now - 300)}', second * SECOND)
        for second in range(now - 900, now - 30, 15)
    ]
    (tmp_path / "sacct.txt").write_text(
        f"JobID|Start|End|State|NodeList\n7|{now - 5 * 3600}|Unknown|RUNNING|gpu[0-1]\n"
    )
    with prometheus(tmp_path / "server", history=history) as url:
        answer = fabricscope.why([tmp_path / "sacct.txt", url], job="7")
    assert [place[0] for place in places(answer)] == ["gpu1"]


def test_nothing_to_look_at(tmp_path):
    with pytest.raises(fabricscope.InputError, match="give a job's log"):
        fabricscope.why()
    with pytest.raises(fabricscope.InputError, match="no store here"):
        fabricscope.why(store=tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_small_numbers_have_no_exponent():
    spelled = [format_gpu_time(hours) for hours in (7.96e-05, 0.002, 0.5, 1234.5)]
    assert spelled == ["under 1 GPU-second", "7.2 GPU-seconds", "30 GPU-minutes", "1,234 GPU-hours"]
    assert str(Evidence(what="errors", value=2.5e-07, unit="fraction")) == "errors: 0.000025%"
