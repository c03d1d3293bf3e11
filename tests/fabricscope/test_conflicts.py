"""Two captures that say different things of one device, and devices of which nothing is said."""

from contextlib import closing

import polars as pl
import pytest

import fabricscope
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.conflicts import cabling_conflict
from fabricscope.ingest.validation.recabling import published_links
from fabricscope.ingest.wire import Topics
from fabricscope.model.errors import InputError
from fabricscope.model.units import MS, SECOND
from tests.analytics.made_up import STORM, analysis, job, links, queues
from tests.environment import cli
from tests.fabricscope.test_recabling import cables
from tests.fabricscope.test_service import stream
from tests.fabricscope.test_slices import assert_same

MOVED = cables("leaf1:p9-host0:p1")


def capture(folder, kind="csv", **tables):
    folder.mkdir()
    for name, rows in tables.items():
        getattr(rows, f"write_{kind}")(folder / f"{name}.{kind}")
    return folder


def later(rows, by_ns):
    return rows.with_columns(pl.col("ts_ns") + by_ns)


@pytest.mark.parametrize(
    ("given", "conflicts"),
    [
        (MOVED, True),
        (cables("host0:p1-leaf1:p9", valid_from_ns=5), True),
        (cables("leaf0:p1-host0:p1", "host9:p1-leaf0:p9"), False),
        (cables("host0:p1-leaf1:p9", valid_to_ns=5), False),
        (pl.concat([MOVED, cables("host0:p1-leaf0:p1", valid_to_ns=5)]), False),
    ],
    ids=["moved", "moved, with a date", "the same and a new one", "history", "the old one ended"],
)
def test_what_counts_as_a_second_peer(given, conflicts):
    assert bool(cabling_conflict({"old": links(), "new": given})) == conflicts


@pytest.mark.slow
def test_send_refuses_a_second_peer_and_sends_nothing(tmp_path):
    log = "--kafka", f"file:{tmp_path / 'log'}"
    cli("send", capture(tmp_path / "real", links=links()), *log)
    refusal = cli("send", capture(tmp_path / "other", links=MOVED, queues=queues()), *log, status=2).stderr
    said = "host0:p1 is cabled to leaf0:p1 in the published links, and to leaf1:p9 in the input"
    assert (said in " ".join(refusal.split()), "--replace-links" in refusal) == (True, True)
    cli("send", capture(tmp_path / "both", links=pl.concat([links(), MOVED])), *log, "--replace-links", status=2)
    with closing(connect(log[1])) as transport:
        assert published_links(transport, Topics()).equals(links())
    cli("send", tmp_path / "other", *log, "--replace-links")


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"links": MOVED}, "host0:p1 is cabled to leaf0:p1 in .*, and to leaf1:p9 in"),
        ({"queues": queues()}, "tx_bytes of .* so they are not of one device"),
        ({"queues": later(queues(), 300 * MS)}, "tx_bytes of .* so they are not of one device"),
    ],
    ids=["cabling", "counters", "counters between the samples"],
)
def test_captures_that_contradict_each_other_are_refused(tmp_path, other, said):
    first = capture(tmp_path / "first", "parquet", links=links(), queues=queues(STORM))
    second = capture(tmp_path / "second", **other)
    with pytest.raises(InputError, match=said):
        fabricscope.analyze([first, second])
    fabricscope.analyze(first, store=tmp_path / "store")
    versions = {name: one.version() for name, one in Store.open(tmp_path / "store").tables.items()}
    with pytest.raises(InputError, match=said):
        fabricscope.analyze(second, store=tmp_path / "store")
    assert {name: one.version() for name, one in Store.open(tmp_path / "store").tables.items()} == versions


@pytest.mark.parametrize(("by_ns", "noted"), [(0, False), (300 * MS, False), (SECOND, True)])
def test_two_collectors_of_one_device_are_merged(tmp_path, by_ns, noted):
    rows = queues(STORM)
    both = capture(tmp_path / "a", links=links(), queues=rows), capture(tmp_path / "b", queues=later(rows, by_ns))
    assert any("came twice and differed" in note for note in fabricscope.analyze(both).notes) == noted


@pytest.mark.parametrize("together", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_service_says_when_counters_are_overwritten(tmp_path, caplog, together):
    places, captures = (f"file:{tmp_path / 'log'}", tmp_path / "store"), [queues(STORM), queues()]
    for rows in [pl.concat(captures)] if together else captures:
        assert "came again" not in caplog.text
        stream(*places, {"queues": rows})
    assert "came again with other values" in caplog.text


@pytest.mark.parametrize("order", ["a b", "b a", "b ab"])
def test_names_are_matched_to_a_topology_that_comes_apart_from_them(tmp_path, order):
    rows = queues(STORM).with_columns(pl.col("device") + ".example.net", pl.col("port").str.to_uppercase())
    ranks = job(steps=3).with_columns(pl.col("host").str.to_uppercase())
    folders = {
        "a": capture(tmp_path / "a", links=links()),
        "b": capture(tmp_path / "b", queues=rows, collectives=ranks),
    }
    fabricscope.analyze(list(folders.values()), store=tmp_path / "whole")
    for step in order.split():
        fabricscope.analyze([folders[name] for name in step], store=tmp_path / "parts")
    assert_same(parts := Store.open(tmp_path / "parts"), Store.open(tmp_path / "whole"))
    assert [(str(one.root), len(one.victims)) for one in parts.incidents()] == [("host0:p1", 4)]


def test_devices_that_never_reported_are_named():
    def said(**tables):
        return [note for note in analysis(**tables).notes if "never reported" in note]

    (note,) = said(queues=queues(samples=3).filter(~pl.col("device").str.contains("spine1|host[^2]")))
    assert "1 switch (spine1) and 5 hosts (host0, host1, host3, host4 and 1 more) never" in note
    assert said(queues=queues(samples=3)) == said(collectives=job(steps=3)) == []
