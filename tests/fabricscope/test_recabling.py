import gzip
import json
import time
from contextlib import closing

import polars as pl
import pytest

from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.recabling import Recabling
from fabricscope.ingest.wire import Publisher
from fabricscope.model.tables import LINKS
from fabricscope.model.topology import Topology
from tests.analytics.made_up import links, queues
from tests.environment import cli

HEADER = "a_device,a_port,b_device,b_port,speed_gbps\n"


def cables(*named, **columns):
    rows = [dict(zip(LINKS.keys, one.replace("-", ":").split(":"), strict=False), **columns) for one in named]
    return LINKS.complete(pl.DataFrame(rows))


def in_place(rows, at_ns=None):
    topology = Topology.build(rows, at_ns=at_ns)
    names = [":".join(row) for row in topology.ports.iter_rows()]
    return {"-".join(sorted(names[at : at + 2])) for at in range(0, len(names), 2)}


def replace(published, given, now_ns):
    change = Recabling.between(published, given, now_ns)
    return LINKS.merge_duplicates(pl.concat([published, change.rows])), (change.added, change.removed)


def test_every_cabling_holds_for_its_own_time():
    states = [{"a:1-b:1", "a:2-c:1"}, {"a:1-b:1"}, {"a:1-c:1", "a:2-b:1"}, {"a:1-b:1", "a:2-c:1"}]
    published, counts = LINKS.empty(), []
    for number, state in enumerate(states):
        published, counted = replace(published, cables(*state), 100 * number)
        counts.append(counted)
        assert in_place(published) == state
    assert counts == [(2, 0), (0, 1), (2, 1), (2, 2)]
    assert [in_place(published, at_ns) for at_ns in (-5, 100, 250, 300)] == states


def test_a_link_listed_from_its_other_end_is_kept_and_takes_the_new_values():
    published, _ = replace(cables("x:1-y:1"), cables("a:1-b:1", speed_gbps=100, length_m=3), 100)
    after, counted = replace(published, cables("b:1-a:1", "a:1-b:1", speed_gbps=400), 200)
    assert (counted, after.height) == ((0, 0), 2)
    assert Topology.build(after).links.select("valid_from_ns", "speed_gbps", "length_m").rows() == [(100, 400, 3)]


def test_times_that_are_stated_stand():
    published = pl.concat([cables("a:1-b:1", "a:2-c:1"), cables("a:3-d:1", valid_from_ns=500)])
    given = [cables("b:1-a:1", valid_to_ns=50), cables("a:2-c:1", valid_to_ns=300), cables("a:4-e:1", valid_from_ns=70)]
    after, counted = replace(published, pl.concat(given), 100)
    assert counted == (1, 1)
    assert [in_place(after, at_ns) for at_ns in (60, 100, 600)] == [
        {"a:2-c:1"},
        {"a:2-c:1", "a:4-e:1"},
        {"a:3-d:1", "a:4-e:1"},
    ]


def test_the_drain_gate_knows_of_a_removed_spine_on_real_kafka(kafka, kafka_settings, tmp_path):
    (tmp_path / "config.yaml").write_text(f"kafka: {{topic_prefix: {kafka_settings.topic_prefix}}}")
    shared, store, file = ("--kafka", kafka, "--config", tmp_path / "config.yaml"), tmp_path / "store", "links.csv"

    def unreachable_without_spine0(given, *flags):
        given.write_csv(tmp_path / file)
        sent = cli("send", tmp_path / file, *shared, *flags)
        cli("run", *shared, "--store", store, "--until-idle", "200ms", "--metrics", "off")
        answer = cli("whatif", "--store", store, "--load", 0.1, "--fail", "spine0", "--format", "json")
        return sent.stdout.splitlines()[-1], json.loads(answer.stdout)["unreachable_gbps"] > 0

    assert unreachable_without_spine0(links(), "--replace-links") == ("Added 12 links and removed 0.", False)
    began_ns, fewer = time.time_ns(), links().filter(pl.col("b_device") != "spine1")
    assert unreachable_without_spine0(fewer, "--replace-links") == ("Added 0 links and removed 3.", True)
    assert unreachable_without_spine0(links(), "--replace-links") == ("Added 3 links and removed 0.", False)
    assert Store.open(store).topology(began_ns).links.height == 12


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("more.csv", (HEADER + "c,1,d,1,100\nc,2,,,fast\n").encode(), "more.csv: 1 rejected; the first at line 3"),
        ("more.csv.gz", gzip.compress((HEADER + "c,1,d,1,100\n" * 9999).encode())[:-9], "breaks off"),
        ("leaf3.json", b"\x00\x01", "leaf3.json: Passed over"),
    ],
    ids=["a bad row", "cut short", "unknown"],
)
def test_links_that_could_not_be_read_do_not_count_as_removed(tmp_path, name, content, cause):
    (folder := tmp_path / "topology").mkdir()
    (folder / "links.csv").write_text(HEADER + "a,1,b,1,100\n")
    (folder / name).write_bytes(content)
    assert cause in cli("send", folder, "--kafka", f"file:{tmp_path / 'log'}", "--replace-links", status=2).stderr
    assert not (tmp_path / "log").exists()


def test_inputs_without_links_remove_none(tmp_path):
    queues().write_csv(tmp_path / "queues.csv")
    flags = "--kafka", f"file:{tmp_path / 'log'}", "--replace-links"
    assert "hold no links" in cli("send", tmp_path / "queues.csv", *flags, status=2).stderr


def test_the_service_says_once_that_two_links_claim_a_port(tmp_path):
    log = "--kafka", f"file:{tmp_path / 'log'}"
    with closing(connect(log[1])) as transport, closing(Publisher(transport)) as publisher:
        publisher.publish({"links": pl.concat([links(), cables("host0:p1-leaf1:p9")]), "queues": queues()})
        publisher.flush()
    done = cli("run", *log, "--store", tmp_path / "store", "--until-idle", "200ms", "--metrics", "off")
    assert done.stderr.count("More than one link claims host0:p1") == 1
