import polars as pl
import pytest

from fabricscope.model.errors import InputError
from fabricscope.model.keys import ABSENT, NAME
from fabricscope.model.text import plural, rows_by_table, to_csv
from fabricscope.model.topology import Topology
from fabricscope.model.units import format_duration, parse_duration
from fabricscope.synth.hops import hops_to
from tests.analytics.made_up import links


@pytest.mark.parametrize(("text", "ns"), [("100us", 10**5), ("1.5s", 15 * 10**8), ("1h30m", 5400 * 10**9), ("0", 0)])
def test_durations(text, ns):
    assert parse_duration(text) == ns


@pytest.mark.parametrize("text", ["5", "", "-1s", "5 apples", "1e9d"])
def test_what_is_no_duration(text):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(text)


def test_durations_for_people():
    assert [format_duration(ns) for ns in (0, 999_900, 1_250_000, 90 * 10**9)] == ["0 ns", "1 ms", "1.25 ms", "1.5 min"]


def test_roles_come_from_the_graph_when_names_say_nothing():
    named = Topology.build(links())
    nameless = Topology.build(links().with_columns(pl.col("a_device", "b_device").str.reverse()))
    assert nameless.tier.tolist() == named.tier.tolist()
    assert ("names" in named.notes[0], "graph" in nameless.notes[0]) == (True, True)


def test_a_link_listed_from_both_ends_counts_once():
    mirrored = links().rename({"a_device": "b_device", "a_port": "b_port", "b_device": "a_device", "b_port": "a_port"})
    assert Topology.build(pl.concat([links(), mirrored], how="diagonal")).n_ports == 24


def test_links_count_only_while_they_are_valid():
    dated = links().with_columns(valid_to_ns=pl.when(pl.col("b_device") == "spine0").then(100))
    assert [Topology.build(dated, at_ns=at).n_ports for at in (99, 100, None)] == [24, 18, 18]


def test_hosts_do_not_forward():
    cables = {"a_device": ["host0", "host0"], "a_port": ["p1", "p2"], "b_device": ["leaf0", "leaf1"], "b_port": "p1"}
    topology = Topology.build(pl.DataFrame(cables))
    assert hops_to(topology, topology.device_id("leaf0")).tolist() == [1, 0, -1]


def test_text_is_no_formula_in_csv_and_numbers_stay_numbers():
    assert to_csv(["name", "n"], [["=1+1", -2]]) == "name,n\n'=1+1,-2\n"


def test_one_of_something_is_not_plural():
    assert rows_by_table({"events": 1, "priorities": 1, "queues": 2000}) == "1 event, 1 priority, 2,000 queues"
    assert [plural(count, "switch", "have") for count in (1, 2)] == ["1 switch has", "2 switches have"]


@pytest.mark.parametrize("dtype", [pl.String, NAME])
def test_a_port_is_found_only_by_its_own_device_and_name(dtype):
    topology = Topology.build(links())
    known = dict(zip(topology.ports.iter_rows(), range(topology.n_ports), strict=True))
    asked = 2 * [(device, port) for device in (*topology.names, "other") for port in ("p1", "p3", "p4", "p9")]
    ids = topology.port_ids(pl.DataFrame(asked, {"device": dtype, "port": dtype}, orient="row"))
    assert ids.tolist() == [known.get(name, ABSENT) for name in asked]
    assert [topology.find_port(*name) for name in asked] == [known.get(name) for name in asked]
