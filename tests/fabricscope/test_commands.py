import json
import os
import re
import signal
import subprocess
import urllib.request

import pytest

import fabricscope
from fabricscope.config import load_config
from fabricscope.model.errors import InputError
from tests.environment import CLI, REPOSITORY, cli
from tests.fabricscope import settings_reference

EXAMPLES = REPOSITORY / "examples"


def test_analyze_prints_json_alone_and_its_sql_reproduces_the_evidence(tmp_path):
    done = cli(
        "analyze",
        EXAMPLES / "pause-storm",
        "--store",
        tmp_path,
        "--config",
        EXAMPLES / "config.yaml",
        "--format",
        "json",
    )
    storm, rule = json.loads(done.stdout)["incidents"]
    assert (storm["kind"], storm["root"]["device"], storm["root"]["ranks"], rule["kind"]) == (
        "pause_storm",
        "host6",
        [],
        "rule",
    )
    assert {f"{one['device']}:{one['port']}" for one in storm["victims"]} == {
        "leaf0:p7",
        "spine3:p1",
        "leaf2:p12",
        "host17:p1",
        "host18:p1",
    }
    evidence = fabricscope.connect(tmp_path).sql(storm["sql"]).pl()
    assert evidence.filter(device="host6")["pausing_fraction"].max() == 1


def test_the_headless_demo_covers_its_time_and_its_storm(tmp_path):
    done = cli("demo", "--headless", "--duration", "60s", "--store", tmp_path)
    assert re.search(r"PAGE  pause_storm at (host\d+:p1).*RESOLVED  pause_storm at \1", done.stdout, re.DOTALL)
    with fabricscope.connect(tmp_path) as store:
        assert store.sql("SELECT kind, state FROM incidents").fetchall() == [("pause_storm", "resolved")]
        assert store.sql("SELECT (max(ts_ns) - min(ts_ns)) / 1e9 FROM queues").fetchall() == [(60,)]
        assert store.sql("SELECT job FROM jobs WHERE state = 'RUNNING' EXCEPT SELECT job FROM tails").fetchall() == []
        assert store.sql("SELECT count(DISTINCT job) > 1 FROM tails").fetchall() == [(True,)]


@pytest.mark.slow
def test_the_demos_history_gives_review_and_why_something_to_say(tmp_path):
    cli("demo", "--headless", "--duration", "3s", "--history", "1d", "--store", tmp_path)
    review = fabricscope.review(tmp_path)
    assert review.gpu_hours_lost > 10
    assert review.parts
    with fabricscope.connect(tmp_path) as store:
        [(job,)] = store.sql("SELECT min(job) FROM jobs WHERE state = 'NODE_FAIL'").fetchall()
        assert store.sql("SELECT count(*) FROM incidents WHERE state = 'open'").fetchall() == [(0,)]
    assert fabricscope.why(store=tmp_path, job=job).suspects


def test_ctrl_c_stops_the_demo_and_leaves_nothing_behind(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    with subprocess.Popen([*CLI, "demo", "--port", "0", "--history", "0"], **options) as demo:
        try:
            url = demo.stdout.readline().split()[-1]
            assert urllib.request.urlopen(url).status == 200
            next(line for line in demo.stdout if "Ctrl-C" in line)
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.communicate(timeout=120)[0]
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(url)
    assert not list(tmp_path.glob("fabricscope-demo-*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pipeline: {latenes: 1s}", "pipeline.latenes: unknown key; did you mean lateness"),
        ("pipeline: {lateness: 5}", "pipeline.lateness: '5' is not a duration"),
        ("diagnosis: {rules: [{name: a, sql: SELECT nothing FROM queues}]}", r"rules\[0\].sql: .*nothing"),
        ("diagnosis: {rules: [{name: a, sql: DROP TABLE queues}]}", "one SELECT"),
        ("a: [", "line 1: not valid YAML"),
    ],
)
def test_a_bad_config_names_the_key(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.yaml")


def test_the_configuration_page_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.current_page()


def test_simulate_does_not_write_into_a_users_capture(tmp_path):
    (tmp_path / "queues.csv").touch()
    assert "a folder of its own" in cli("simulate", "healthy", "--out", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["queues.csv"]


def test_columns_that_are_not_read_are_named(tmp_path):
    (tmp_path / "queues.csv").write_text(f"ts_ns,device,port,queue,tx_bytes,paws\n{17 * 10**17},leaf0,p1,3,0,0\n")
    assert any("not read: paws" in note for note in fabricscope.analyze(tmp_path).notes)


@pytest.mark.parametrize("words", [(), ("incidents", "close")])
def test_help_shows_no_value_after_a_flag(words):
    shown = cli(*words, "--help").stdout
    assert "--help" in shown
    assert "<bool>" not in shown
