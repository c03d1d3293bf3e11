"""`send --follow`. Rows are counted as they are read, before a store could merge any that came twice."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import closing

import pytest

from fabricscope.ingest.collectors.follow import files, sending
from fabricscope.ingest.collectors.follow.follower import Follower
from fabricscope.ingest.collectors.follow.positions import Positions
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.wire import Publisher
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.schema import concat
from tests.environment import CLI, cli
from tests.waiting import eventually

START_NS = 1_767_225_600 * 10**9
XID = "2026-01-01T00:00:{:02}+00:00 gpu07 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"


def probes(*numbers):
    return "".join(json.dumps({"ts_ns": START_NS + n, "src": "a", "dst": "b", "rtt_ns": n}) + "\n" for n in numbers)


class Site:
    def __init__(self, folder):
        self.folder, self.positions, self._clock_s = folder / "files", folder / "positions", 1_800_000_000
        self.folder.mkdir()
        self.path, self.follower = self.folder / "app.log", None

    def start(self, *paths, **settings):
        self.close()
        self.follower = Follower(paths or [self.path], ReaderSettings(**settings), Positions(self.positions, "topic"))

    def close(self):
        if self.follower:
            self.follower.close()

    def append(self, text, name="app.log"):
        with (self.folder / name).open("a") as file:
            file.write(text)
        self._clock_s += 1
        os.utime(self.folder / name, (self._clock_s, self._clock_s))

    def rotate(self, how):
        older = self.folder / "app.log.1"
        for suffix in ("", ".gz"):
            if (self.folder / f"app.log.1{suffix}").exists():
                (self.folder / f"app.log.1{suffix}").rename(self.folder / f"app.log.2{suffix}")
        if how.startswith("rename"):
            self.path.rename(older)
        else:
            shutil.copy2(self.path, older)
            os.truncate(self.path, 0)
        if how.endswith("gzip"):
            (packed := self.folder / "app.log.1.gz").write_bytes(gzip.compress(older.read_bytes()))
            shutil.copystat(older, packed)
            older.unlink()

    def rows(self):
        batches = [self.follower.poll(look=True) for _ in range(3)]
        self.follower.confirm()
        return concat(batches)

    def numbers(self):
        rows = self.rows()
        assert "rejects" not in rows
        return rows["probes"]["rtt_ns"].to_list() if rows else []


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as site:
        yield site


def test_a_line_is_sent_when_it_is_whole(site):
    site.start()
    assert site.numbers() == []
    site.append(probes(1) + probes(23)[:-3])
    assert site.numbers() == [1]
    site.append(probes(23)[-3:])
    assert site.numbers() == [23]


@pytest.mark.parametrize("how", ["rename", "copy", "rename, gzip", "copy, gzip"])
@pytest.mark.parametrize("given", ["file", "folder"])
@pytest.mark.parametrize("restart", [False, True])
def test_two_rotations_between_looks_lose_and_double_nothing(site, how, given, restart):
    paths = [site.folder if given == "folder" else site.path]
    site.append(probes(1, 2))
    site.start(*paths)
    assert site.numbers() == [1, 2]
    for number in (3, 4):
        site.append(probes(number))
        site.rotate(how)
    site.append(probes(5, 6, 7))  # beyond the old offset, so its size shows nothing
    if restart:
        site.start(*paths)
    assert site.numbers() == [3, 4, 5, 6, 7]
    site.rotate(how)
    site.append(probes(8))
    assert site.numbers() == [8]
    site.start(*paths)
    assert site.numbers() == []


@pytest.mark.parametrize("how", ["rename", "copy", "rename, gzip", "copy, gzip"])
def test_a_file_that_was_empty_at_the_last_look_is_followed_through_a_rotation(site, how):
    site.append("")
    site.start()
    assert site.numbers() == []
    site.append(probes(1))
    site.rotate(how)
    site.append(probes(2))
    assert site.numbers() == [1, 2]


@pytest.mark.parametrize("first", [[], [1]])
def test_a_copy_that_is_seen_before_the_truncation_is_not_sent(site, first):
    site.append(probes(*first))
    site.start(site.folder)
    assert site.numbers() == first
    site.append(probes(2))
    shutil.copy2(site.path, site.folder / "app.log-20260101")
    assert site.numbers() == [2]
    os.truncate(site.path, 0)
    site.append(probes(3))
    assert site.numbers() == [3]


@pytest.mark.parametrize("name", ["app.log.1", "old.log"])
def test_a_renamed_file_is_read_for_as_long_as_it_is_written(site, name, monkeypatch):
    site.append(probes(1))
    site.start(site.folder)
    assert site.numbers() == [1]
    site.path.rename(site.folder / name)
    site.append(probes(2))
    assert site.numbers() == [2]
    site.append(probes(3) + probes(4).strip(), name)
    assert site.numbers() == [3]
    monkeypatch.setattr(files, "LINGER_S", 0)
    assert site.numbers() == [4]
    assert site.numbers() == []


def test_a_file_that_is_replaced_by_a_longer_copy_goes_on(site):
    site.append(probes(1))
    site.start()
    assert site.numbers() == [1]
    site.append(probes(1, 2), ".draft")
    (site.folder / ".draft").replace(site.path)
    assert site.numbers() == [2]


def test_truncation_under_a_writer_that_does_not_append(site, caplog):
    with site.path.open("wb", buffering=0) as writer:
        writer.write(probes(1, 2).encode())
        site.start()
        assert site.numbers() == [1, 2]
        os.truncate(site.path, 0)
        writer.write(probes(3).encode())
        assert site.numbers() == [3]
    assert "left no copy" in caplog.text


def test_what_was_not_confirmed_is_read_again_after_a_restart(site):
    site.append(probes(1))
    site.start()
    assert site.follower.poll()
    site.start()
    assert site.numbers() == [1]


def test_a_log_gives_its_events_and_nothing_else(site):
    site.append('password=hunter2\n{"loss": 0.5}\n')
    site.start()
    assert site.rows() == {}
    site.append(XID.format(1) + "more\n" + XID.format(1))
    rows = site.rows()
    assert rows.keys() == {"events"}
    assert rows["events"].select("device", "code", "repeat").rows() == [("gpu07", 79, None), ("gpu07", 79, 1)]


def test_csv_keeps_its_header_and_its_line_numbers(site):
    site.append("src,dst,ts_ns,rtt_ns\r\n")
    site.start()
    assert site.numbers() == []
    site.append(f"a,b,{START_NS},1\r\n")
    assert site.numbers() == [1]
    site.rotate("copy")
    site.append(f"a,b,{START_NS + 2},2\n")
    assert site.numbers() == [2]
    site.start()
    site.append(f"a,b,{START_NS + 3},3\na,b,{START_NS + 4},many\n")
    rows = site.rows()
    assert (rows["probes"]["rtt_ns"].to_list(), rows["rejects"]["position"].to_list()) == ([3], ["3"])


def test_a_pipe_with_indented_json_is_sent_before_it_closes(site):
    os.mkfifo(site.path)
    site.start()
    assert (site.rows(), site.follower.ended) == ({}, False)
    event = {"name": "s", "timestamp": START_NS, "tags": {"source": "leaf1", "interface_name": "e1"}}
    event["values"] = {"/interfaces/interface/state/counters/out-octets": 7}
    text = json.dumps([event], indent=2) + "\n"
    with site.path.open("wb", buffering=0) as writer:
        writer.write(text[:40].encode())
        assert site.rows() == {}
        writer.write((text[40:] + probes(1).strip()).encode())
        assert site.rows()["ports"].select("device", "tx_bytes").rows() == [("leaf1", 7)]
    assert (site.numbers(), site.follower.ended) == ([1], True)


def test_bad_and_endless_lines_are_rejected_alone(site):
    site.append(probes(1))
    site.start(limits={"message_bytes": 1000})
    assert site.numbers() == [1]
    site.append('{"ts_ns": \n' + probes(2) + "x" * 5000)
    rows = site.rows()
    site.append("\n" + probes(3))
    assert (rows["probes"]["rtt_ns"].to_list(), rows["rejects"].height, site.numbers()) == ([2], 2, [3])


@pytest.mark.parametrize(
    "content", [gzip.compress(b"a\n", mtime=0) + b"\n", b'graph G {\n"a":"p1" -- "b":"p1";\n}\n'], ids=["gzip", "dot"]
)
def test_what_cannot_be_followed_is_refused_by_name_and_passed_over_in_a_folder(site, content, caplog):
    site.path.write_bytes(content)
    site.append(probes(1), "other")
    site.start(site.folder)
    assert site.numbers() == [1]
    assert "without --follow" in caplog.text
    site.start()
    with pytest.raises(InputError, match="without --follow"):
        site.rows()


def test_a_broker_that_is_down_delays_rows_and_loses_none(site, tmp_path, monkeypatch):
    site.append(probes(1, 2))
    site.start()
    stop, saved = threading.Event(), []

    def flush():
        saved.append(any(site.positions.iterdir()))
        if len(saved) < 3:
            raise UnavailableError("down")
        stop.set()

    monkeypatch.setattr(sending, "_RETRY_S", 0)
    with closing(connect(f"file:{tmp_path / 'log'}")) as transport, closing(Publisher(transport)) as publisher:
        monkeypatch.setattr(publisher, "flush", flush)
        sending.send(site.follower, publisher, lambda rows: rows, stop)
    assert (saved, publisher.rows, any(site.positions.iterdir())) == ([False] * 3, {"probes": 2}, True)


@pytest.mark.slow
def test_the_command_ends_with_its_pipe_or_on_a_signal(site, tmp_path):
    flags = ["--follow", "--kafka", f"file:{tmp_path / 'log'}", "--positions", str(site.positions)]
    assert "2 probes" in cli("send", "-", *flags, input=probes(1, 2)).stdout
    site.append(probes(3))
    with subprocess.Popen([*CLI, "send", site.path, *flags], stdout=subprocess.PIPE, text=True) as sender:
        try:
            eventually(lambda: any(site.positions.glob("*.json")))
            site.append(probes(4, 5))
        finally:
            sender.send_signal(signal.SIGTERM)
        assert ("3 probes" in sender.communicate()[0], sender.returncode) == (True, 0)
