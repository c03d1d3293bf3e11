"""Several writers on one table, and writes that fail, in a folder and on a real S3 server."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from deltalake import DeltaTable

from fabricscope.ingest.store import Store
from fabricscope.ingest.store.backends.location import Folder
from fabricscope.ingest.store.delta.commits import Committer, InDoubtError
from fabricscope.ingest.store.delta.table import Change, FencedError, WriterState
from fabricscope.ingest.store.maintenance import compaction
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings, StoreMaintenance
from fabricscope.model.errors import InputError
from fabricscope.model.units import SECOND
from tests.analytics.made_up import links
from tests.environment import REPOSITORY
from tests.ingest.writers import EPOCH, FENCED, merge, samples
from tests.s3_server import proxy
from tests.waiting import eventually


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path)


def table(location, name="queues"):
    return Store.create(location).tables[name]


def seconds(folder, device="a"):
    return sorted((folder.read().filter(device=device)["ts_ns"] - EPOCH) // SECOND)


def data_files(folder):
    return [name for name in folder.location.names(folder.table.name) if name.endswith(".parquet")]


@pytest.fixture
def before_commit(monkeypatch):
    """Runs something once, between the next writer's last look at the table and its commit."""

    def arrange(interruption, owner=Committer, name="commit"):
        waiting, commit = [interruption], getattr(owner, name)

        def interrupted(*arguments):
            if waiting:
                waiting.pop()()
            return commit(*arguments)

        monkeypatch.setattr(owner, name, interrupted)

    return arrange


def tidy(location):
    return StoreMaintenance(Store.open(location), MaintenanceSettings(rollup_period=None), thorough=True).round()


def test_processes_append_merge_and_compact_at_once_until_one_is_fenced(location, monkeypatch):
    rounds = 3
    monkeypatch.setattr(compaction, "SMALL_FILES_ALLOWED", 2)
    with ExitStack() as stack:

        def start(*args):
            command = [sys.executable, "-m", "tests.ingest.writers", location, *map(str, args)]
            process = stack.enter_context(subprocess.Popen(command, cwd=REPOSITORY))
            stack.callback(process.kill)
            return process

        steady, late = start("steady", 20_000), [start(device, rounds, "late") for device in "ab"]
        folder = table(location)
        eventually(lambda: all(folder.committed(f"rounds-{device}") for device in ("steady", "a", "b")))
        maintenance = StoreMaintenance(Store.open(location), MaintenanceSettings(rollup_period=None))
        for _ in range(2):
            eventually(lambda: maintenance.round().get("queues"))
        assert ([process.wait(120) for process in late], steady.poll()) == ([0, 0], None)
        folder.claim(["claim-steady"])
        written = folder.committed("rounds-steady")
        assert steady.wait(60) == FENCED
    stored = folder.read(columns=["device", "ts_ns", "gbps"]).sort("ts_ns")
    assert stored.filter(device="steady")["ts_ns"].to_list() == [EPOCH + 2 * n * SECOND for n in range(written)]
    for device in "ab":
        expected = [(device, EPOCH + n * SECOND, 8 if n else None) for n in range(2 * rounds - 1)]
        assert stored.filter(device=device).rows() == expected


def test_a_claim_raised_after_the_check_still_stops_the_commit(location, before_commit):
    folder, other = table(location), table(location)
    folder.append(samples("a", 0, 2))
    for write in (
        lambda marks: folder.append(samples("a", 3), marks),
        lambda marks: merge(folder, samples("a", 1), marks),
        lambda marks: folder.commit(lambda _: None, marks),
    ):
        claims = folder.claim(["mine", "taken"])
        before_commit(lambda: other.claim(["taken"]))
        with pytest.raises(FencedError):
            write(WriterState(claims, {"offset": 1}))
        assert (seconds(folder), folder.committed("offset"), len(data_files(folder))) == ([0, 2], None, 1)


def test_racing_claims_get_different_numbers(tmp_path, before_commit):
    folder, other, theirs = table(tmp_path), table(tmp_path), {}
    before_commit(lambda: theirs.update(other.claim(["p"])))
    assert (folder.claim(["p"]), theirs) == ({"p": 2}, {"p": 1})


def test_a_late_merge_is_planned_once_however_others_append(tmp_path):
    folder, other, plans = table(tmp_path), table(tmp_path), []
    folder.append(samples("a", 0, 2))
    mine, theirs = (WriterState(folder.claim([name])) for name in "ab")

    def plan(read):
        plans.append(read(None))
        other.append(samples("b", 2), theirs)
        merge(other, samples("b", 1), theirs)
        return Change(samples("a", 1, 2), supersedes=plans[0].tail(1).select(folder.table.keys))

    folder.commit(plan, mine)
    assert (len(plans), seconds(folder), seconds(folder, "b")) == (1, [0, 1, 2], [1, 2])


@pytest.mark.parametrize("first", ["merge", "compaction"])
def test_a_merge_and_a_compaction_of_one_file_do_not_both_commit(tmp_path, before_commit, monkeypatch, first):
    monkeypatch.setattr(compaction, "SMALL_FILES_ALLOWED", 1)
    folder = table(tmp_path)
    for second in (0, 2):
        folder.append(samples("a", second))
    marks = WriterState(folder.claim(["a"]))
    steps = {"merge": lambda: merge(folder, samples("a", 1), marks), "compaction": lambda: tidy(tmp_path)}
    before_commit(steps.pop(first))
    steps.popitem()[1]()
    assert seconds(folder) == [0, 1, 2]


def test_writers_without_claims_that_bring_the_same_rows_store_them_once(tmp_path, before_commit):
    one, other = Store.create(tmp_path), Store.create(tmp_path)
    before_commit(lambda: other.upsert("links", links()[:8]))
    one.upsert("links", links()[4:])
    before_commit(lambda: merge(other.tables["queues"], samples("a", 1), WriterState()))
    merge(one.tables["queues"], samples("a", 1), WriterState())
    assert (one.read("links").height, seconds(one.tables["queues"])) == (links().height, [1])


def test_a_full_disk_leaves_the_table_as_it_was(tmp_path):
    # The limit on a file's size stands for the disk: first no room for the data, then none for the commit.
    script = """
import resource, sys
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState, UnavailableError
from tests.ingest.writers import samples
folder = Store.create(sys.argv[1]).tables["queues"]
folder.append(samples("a", 0))
for limit in (100, 4000, -1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        folder.append(samples("a", 1), WriterState({}, {f"offset-{n}": limit for n in range(200)}))
    except UnavailableError as error:
        print(error)
print("pandas" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=REPOSITORY, capture_output=True, text=True)
    *errors, imported_pandas = done.stdout.splitlines()
    assert errors == [f"{tmp_path}/queues: File too large"] * 2, done.stderr
    folder = table(tmp_path)
    assert (seconds(folder), folder.committed("offset-0"), len(data_files(folder))) == ([0, 1], -1, 2)
    assert imported_pandas == "False"


def test_a_checkpoint_that_fails_does_not_fail_its_commit(tmp_path):
    folder = table(tmp_path)
    folder.identity()
    for version in (19, 20):
        (tmp_path / f"queues/_delta_log/{version:020}.checkpoint.parquet").mkdir()
    for second in range(22):
        folder.append(samples("a", second))
    assert seconds(folder) == list(range(22))


def is_commit(method, path):
    return method == "PUT" and "_delta_log" in path and path.endswith(".json")


def test_a_commit_whose_answer_is_lost_is_applied_once(s3, s3_endpoint, monkeypatch):
    lost = set()

    def lose_first_answer(method, path, forward):
        answer = forward()
        if is_commit(method, path) and path not in lost:
            lost.add(path)
            return 503, {}, b""
        return answer

    with proxy(s3_endpoint, lose_first_answer) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        folder = table(s3)
        claims = folder.claim(["a"])
        folder.append(samples("a", 0), WriterState(claims, {"offset": 1}))
        folder.append(samples("a", 1))
        folder.commit(lambda _: Change(samples("a", 2)))
        folder.commit(lambda _: Change(samples("a", 3), supersedes=samples("a", 3).select("ts_ns")))
        assert (claims, seconds(folder), folder.version(), len(lost)) == ({"a": 1}, [0, 1, 2, 3], 5, 6)


def test_a_commit_in_doubt_keeps_its_file_and_cannot_be_repeated(s3, s3_endpoint, monkeypatch):
    state = {"server": "up"}

    def fail_after_commit(method, path, forward):
        answer = forward() if state["server"] != "down" else None
        if state["server"] == "failing" and is_commit(method, path):
            state["server"] = "down"
        return (400, {}, b"") if state["server"] == "down" and method != "DELETE" else answer or forward()

    with proxy(s3_endpoint, fail_after_commit) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        folder = table(s3)
        marks = WriterState(folder.claim(["a"]), {"offset": 1})
        state["server"] = "failing"
        with pytest.raises(InDoubtError, match="whole or not at all") as raised:
            folder.append(samples("a", 0), marks)
        assert "127.0.0.1" not in str(raised.value)
        state["server"] = "up"
        with pytest.raises(FencedError, match="in doubt"):
            folder.append(samples("a", 0), marks)
        folder.append(samples("a", 1), WriterState(folder.claim(["a"])))
        assert (seconds(folder), folder.committed("offset")) == ([0, 1], 1)


@pytest.mark.parametrize(
    "instead", [(200, {"ETag": '"1"'}, b""), (400, {}, b"<Error><Code>NotImplemented</Code></Error>")]
)
def test_a_server_without_conditional_writes_is_refused(s3, s3_endpoint, monkeypatch, instead):
    def never_refuse(method, path, forward):
        answer = forward()
        return instead if answer[0] == 412 else answer

    with proxy(s3_endpoint, never_refuse) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(InputError, match="does not honour conditional writes"):
            Store.create(s3)


@pytest.mark.parametrize("frozen", ["before its check", "before its commit", "within its commit"])
def test_a_writer_frozen_for_longer_than_the_log_is_kept_is_still_fenced(tmp_path, before_commit, frozen):
    folder, other = table(tmp_path), table(tmp_path)
    marks = WriterState(folder.claim(["a"]))

    def hours_pass():
        for _ in range(3):
            other.claim(["a"])
        other.maintain(DeltaTable.create_checkpoint)
        for version in range(other.version()):
            (tmp_path / f"queues/_delta_log/{version:020}.json").unlink()

    if frozen == "before its check":
        hours_pass()
    else:
        before_commit(hours_pass, *(() if frozen == "before its commit" else (Folder, "create")))
    with pytest.raises((FencedError, InDoubtError)):
        folder.append(samples("a", 0), marks)
    assert (seconds(table(tmp_path)), folder.committed("a")) == ([], 4)
