"""A store on a real S3 server. Its concurrent writers are in test_commits.py."""

import json
import re

import pytest
from typer.testing import CliRunner

import fabricscope
from fabricscope.analytics.capacity.workload.timings import query_window
from fabricscope.analytics.sql.limited import Limits, run_limited
from fabricscope.analytics.sql.window import extent
from fabricscope.analytics.views.period import Period
from fabricscope.cli.main import build_app
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.backends.s3_access import find_access
from fabricscope.ingest.store.maintenance import compaction, expiry
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.errors import FabricscopeError, InputError
from fabricscope.model.status import ServiceStatus
from tests.analytics.made_up import STORM, links, queues
from tests.dashboards.test_pages import shown
from tests.environment import free_port
from tests.ingest.writers import samples
from tests.s3_server import KEY, REGION, SECRET, point_at, proxy
from tests.sql import stores

HIDDEN = f"{KEY}|{SECRET}|{REGION}|127.0.0.1"


def command(*args):
    done = CliRunner().invoke(build_app(args[0]), [*map(str, args)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_commands_write_and_read_it(s3, tmp_path):
    capture, rows = tmp_path, 20 * 24
    links().write_csv(capture / "links.csv")
    queues(STORM, samples=20).write_csv(capture / "queues.csv")
    (incident,) = json.loads(command("analyze", capture, "--store", s3, "--format", "json"))["incidents"]
    count = "SELECT count(*) AS n FROM queues"
    assert json.loads(command("sql", count, "--store", s3, "--format", "json")) == [{"n": rows}]
    assert fabricscope.connect(s3).sql(count).fetchall() == run_limited(s3, count, Limits()).rows.rows() == [(rows,)]
    command("silence", "add", "--incident", incident["id"], "--duration", "1h", "--reason", "cable", "--store", s3)
    assert "cable" in command("silence", "list", "--store", s3, "--format", "json")


def test_a_page_shows_what_it_shows_of_a_folder(s3, tmp_path):
    remote, local = (shown(stores.build(place), "fabric", {"device": "leaf0"}) for place in (s3, tmp_path))
    assert "leaf0" in remote
    assert remote == local


def test_state_documents(s3):
    store = Store.create(s3)
    statuses = [ServiceStatus(worker_id=name, updated_ns=1) for name in ("a", "b/ü %2F#?")]
    assert store.statuses() == []
    for status in statuses:
        store.save_status(status)
    assert Store.open(s3).statuses() == statuses
    for _ in range(2):
        store.forget_status("a")
    assert store.statuses() == statuses[1:]


def test_maintenance_merges_files_and_then_deletes_them(s3, monkeypatch):
    monkeypatch.setattr(compaction, "SMALL_FILES_ALLOWED", 1)
    store = Store.create(s3)
    folder = store.tables["queues"]
    for second in range(3):
        folder.append(samples("a", second))
    folder.write_file(samples("never committed", 0))
    reader = folder.dataset()
    StoreMaintenance(store, MaintenanceSettings(), thorough=True).round()
    assert (folder.files().height, reader.to_table().num_rows, store.read("queue_rollups").height) == (1, 3, 1)
    monkeypatch.setattr(expiry, "UNUSED_FILES_KEPT_HOURS", 0)
    folder.maintain(lambda delta: expiry.vacuum(folder, delta, now_ns=0))
    assert (folder.location.names("queues"), folder.read().height) == (folder.files()["path"].to_list(), 3)


@pytest.mark.parametrize(
    ("variables", "bucket", "reason"),
    [
        ({}, "no-such-bucket", "no such bucket"),
        ({"AWS_SECRET_ACCESS_KEY": SECRET + "x"}, "telemetry", "refused access"),
        ({"AWS_ACCESS_KEY_ID": KEY + "x"}, "telemetry", "refused access"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "telemetry", "no S3 credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, "telemetry", "does not answer"),
        ({"AWS_ENDPOINT_URL": f"http://{KEY}:{SECRET}@127.0.0.1:1"}, "telemetry", "must be http://HOST"),
        ({}, f"{KEY}:{SECRET}@telemetry", "no credentials in it"),
        ({}, "telemetry/..", "s3://BUCKET/PREFIX"),
    ],
)
def test_what_cannot_be_reached_is_explained_without_secrets(s3, monkeypatch, variables, bucket, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=free_port()))
    for action in (Store.open, Store.create):
        with pytest.raises(FabricscopeError, match=reason) as raised:
            action(f"s3://{bucket}/store")
        assert not re.search(HIDDEN, str(raised.value))


def test_a_server_that_fails_later_is_explained_without_secrets(s3, s3_endpoint, monkeypatch):
    failing = []

    def echo(method, path, forward):
        body = f"<Error><Code>Odd</Code><Message>{KEY} {SECRET} {REGION} {endpoint}</Message></Error>"
        return (400, {}, body.encode() * (method != "HEAD")) if failing and failing[-1] in path else forward()

    with proxy(s3_endpoint, echo) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        store = Store.create(s3)
        store.tables["queues"].append(samples("a", 0))
        for part, action in [
            ("part-", lambda: store.read("queues")),
            ("part-", lambda: command("sql", "SELECT sum(tx_bytes) FROM queues", "--store", s3)),
            ("part-", lambda: store.tables["queues"].append(samples("a", 1))),
            ("part-", lambda: query_window(store, "queues", "ts_ns", 0, 2**62, "FROM samples")),
            ("part-", lambda: Period(store, extent(store)).query("FROM queues")),
            ("_delta_log", lambda: store.version("queues")),
            ("state", store.statuses),
        ]:
            failing.append(part)
            with pytest.raises(FabricscopeError) as raised:
                action()
            assert not re.search(HIDDEN, str(raised.value))


def test_other_schemes_are_refused_without_quoting_them():
    for location, reason in [("ftp://me:secret@127.0.0.1/x", "^ftp:// is not supp"), ("s3:/a/b", "two"), ("", "empty")]:
        with pytest.raises(InputError, match=reason) as raised:
            Store.create(location)
        assert "secret" not in str(raised.value)


def test_access_comes_from_variables_and_then_from_the_profile(monkeypatch, tmp_path):
    point_at(monkeypatch, "http://127.0.0.1:1")
    (tmp_path / "config").write_text("[profile lab]\nregion = lab-1\nendpoint_url = http://127.0.0.1:2/\n")
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = k\naws_secret_access_key = s%\naws_session_token = t\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert list(vars(find_access()).values())[:5] == [KEY, SECRET, None, REGION, "http://127.0.0.1:1"]
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    assert list(vars(find_access()).values())[:5] == ["k", "s%", "t", "lab-1", "http://127.0.0.1:2"]
    (tmp_path / "keys").write_text(SECRET)
    with pytest.raises(InputError, match=r"keys: not in the format of an AWS credentials file$"):
        find_access()


@pytest.mark.parametrize(
    ("profile", "key", "reason"),
    [
        ("typo", "", "the profile 'typo' of .*keys, which does not exist"),
        ("role", "", "roles, SSO and credential_process are not followed"),
        ("half", "", "put both in the profile 'half' of .*keys$"),
        ("half", KEY, "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set"),
    ],
)
def test_missing_credentials_are_explained(monkeypatch, tmp_path, profile, key, reason):
    point_at(monkeypatch, "http://127.0.0.1:1")
    (tmp_path / "keys").write_text("[role]\nrole_arn = r\n[half]\naws_access_key_id = k\n")
    given = {"SHARED_CREDENTIALS_FILE": tmp_path / "keys", "PROFILE": profile, "ACCESS_KEY_ID": key}
    for name, value in (given | {"SECRET_ACCESS_KEY": ""}).items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    with pytest.raises(InputError, match=reason):
        find_access()
