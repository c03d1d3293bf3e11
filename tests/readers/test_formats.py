"""Each format on a small input of our own."""

import gzip
import json
import pickle

import pytest

from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.readers.metrics.paths import PathMap, built_in_rules, split_path
from fabricscope.model.errors import InputError
from tests.readers import examples
from tests.readers.examples import EXAMPLES, inspector, kineto, recorder, recorder_entry
from tests.readers.harness import SECOND, SNAPSHOT, T0, event, octets, read, ruled, write

GIVEN = SNAPSHOT | {"interface": "eth2"}
SAVED = {
    "as it is": lambda text: text,
    "from Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "compressed": lambda text: gzip.compress(("\ufeff\n" + text).encode()),
}


def example(tmp_path, name, **settings):
    return read(write(tmp_path, name, EXAMPLES[name][1]), **GIVEN | settings)


@pytest.mark.parametrize("name", EXAMPLES)
def test_recognised_by_content_however_saved(tmp_path, name):
    expected, content = EXAMPLES[name]
    clean = example(tmp_path, name)
    assert (clean.report.formats, clean.report.rejected) == ([expected], 0)
    for how in SAVED if isinstance(content, str) else ():
        saved = read(write(tmp_path, name, SAVED[how](content)), **GIVEN)
        assert {n: f.drop("run", strict=False).rows() for n, f in saved.tables.items()} == {
            n: f.drop("run", strict=False).rows() for n, f in clean.tables.items()
        }, how


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("notifications", "queues", {"device": "2001:db8::1", "port": "Ethernet1/1", "queue": 3, "tx_packets": 9}),
        ("metrics", "ports", {"ts_ns": T0, "device": "s", "port": "p", "rx_bytes": 1}),
        ("lines", "ports", {"port": "p 1", "rx_bytes": 1, "up": True}),
        ("trace", "collectives", {"op": "all_gather", "bytes": 40, "start_ns": T0 + 1500, "duration_ns": 2250}),
        ("results", "bandwidth_tests", {"op": "all_gather", "duration_ns": 2500, "bus_gbps": 12, "error": None}),
        ("counters", "queues", {"queue": 3, "tx_packets": 5, "pfc_rx_pause_ns": 7000}),
        ("reply", "queues", {"port": "etp1", "queue": 3, "tx_bytes": 1}),
        ("show_json", "queues", {"queue": 3, "tx_bytes": 1234}),
        ("ethtool", "queues", {"port": "eth2", "queue": 3, "pfc_tx_pause_ns": 25000, "pfc_rx_pause_ns": None}),
        (
            "neighbours",
            "links",
            {"a_device": "leaf1", "a_port": "Ethernet1", "b_device": "spine1", "b_port": "Ethernet7"},
        ),
        ("lldp", "links", {"a_device": "sw", "b_device": "gpu1", "b_port": "ens1f0"}),
        ("lldpctl", "links", {"a_port": "swp1", "b_device": "spine1", "b_port": "swp7"}),
        ("lab", "links", {"a_device": "no", "a_port": "Ethernet4", "b_port": "eth1_1"}),
        ("cables", "links", {"a_port": "swp1", "b_device": "s1", "length_m": 3}),
        ("subnet", "links", {"a_device": "sw1", "b_device": "gpu1 mlx5_0", "speed_gbps": 200}),
        ("config", "links", {"a_device": "tor1", "b_device": "agg1", "speed_gbps": 400, "length_m": 40}),
    ],
)
def test_values(tmp_path, name, table, expected):
    assert expected.items() <= example(tmp_path, name).one(table).items()


@pytest.mark.parametrize(
    "rule", [rule for rule in built_in_rules() if rule.path.startswith("/")], ids=lambda rule: rule.path
)
def test_every_gnmi_rule_is_found_from_gnmic_and_from_telegraf(rule):
    elements, paths = split_path(rule.path), PathMap()
    keys = [(name, key) for name, own in elements for key in own]
    full = "origin:" + "".join(f"/module:{name}" for name, _ in elements)
    assert paths.find(full, [f"{name}_{key}" for name, key in keys]).rule == rule
    bare = [key.replace("-", "_") for _, key in keys]
    assert paths.find(elements[-1][0].replace("-", "_"), bare).rule.column == rule.column


def test_what_lies_below_or_beside_a_port_is_not_the_port(tmp_path):
    events = [
        octets(1),
        event({"/interfaces/interface/subinterfaces/subinterface/state/counters/in-octets": 5}),
        event({"/components/component/state/oper-status": "DOWN"}, component_name="fan"),
        {
            "name": "x",
            "tags": {"source": "leaf1", "name": "Ethernet1", "index": "0"},
            "fields": {"in_octets": 5},
            "timestamp": T0,
        },
    ]
    result = read(write(tmp_path, "events", events))
    assert result.one("ports", "tx_bytes", "rx_bytes", "up") == (1, None, None)
    assert len(result.report.unmapped) == 3


def test_juniper_pfc_and_link_level_pause_share_leaf_names(tmp_path):
    counters = "/interfaces/interface/ethernet/state/counters"
    events = [
        event(
            {f"{counters}/jnx-pfc-statistics/in-mac-pause-frames": 7},
            interface_name="et-0/0/1",
            jnx__pfc__statistics_priority="3",
        ),
        event({f"{counters}/in-mac-pause-frames": 9}, interface_name="et-0/0/1"),
        event({f"{counters}/in-mac-pause-frames": 0}, interface_name="et-0/0/2"),
    ]
    assert read(write(tmp_path, "events", events)).rows("queues", "queue", "pfc_rx_frames") == [(3, 7), (255, 9)]


def test_list_positions_are_not_queue_numbers(tmp_path):
    queues = "/qos/interfaces/interface/output/queues/queue"
    values = {}
    for position, name in enumerate(("Ethernet1-3", "MC3", "AF1", "gold")):
        values |= {f"{queues}.{position}/name": name, f"{queues}.{position}/state/transmit-pkts": position}
    file = write(tmp_path, "events", [event(values, interface_interface__id="Ethernet1")])
    result = read(file, aliases={"queues": {"gold": 5}})
    assert result.rows("queues", "queue", "tx_packets") == [(3, 0), (11, 1), (5, 3)]
    assert "queue AF1 (give its number in readers.aliases.queues)" in result.report.unmapped


def test_in_telegraf_name_is_the_queue_under_qos(tmp_path):
    line = "q,source=s,interface_id=Ethernet1,name=3,path=/qos/interfaces/interface/output"
    line += f" queues/queue/state/dropped_pkts=4i {T0}\n"
    stuck = f"q,source=s,name=p in_octets={2**63 - 1}i {T0}\n"
    result = read(write(tmp_path, "lines", line + stuck))
    assert result.one("queues", "port", "queue", "dropped_packets") == ("Ethernet1", 3, 4)
    assert "2^63" in result.one("rejects", "reason")


def test_sonic_through_gnmic_names_ports_by_alias_in_the_path(tmp_path):
    values = {
        "/COUNTERS/Ethernet*/Queues/etp1:3/SAI_QUEUE_STAT_BYTES": "10",
        "/COUNTERS/Ethernet*/Queues/Ethernet68/1:3/SAI_QUEUE_STAT_BYTES": "20",
        "/COUNTERS/Ethernet8/SAI_PORT_STAT_PFC_4_TX_PKTS": "30",
    }
    write(tmp_path, "events", [event(values, source="tor1:8080", target="COUNTERS_DB")])
    write(tmp_path, "config_db.json", examples.CONFIG_DB)
    rows = read(tmp_path).rows("queues", "port", "queue", "tx_bytes", "pfc_tx_frames")
    assert rows == [("Ethernet0", 3, 10, None), ("Ethernet68/1", 3, 20, None), ("Ethernet8", 4, None, 30)]


def test_two_leaves_for_one_column_do_not_take_turns(tmp_path):
    counters = "/interfaces/interface/state/counters"
    events = [
        event({f"{counters}/{name}": value}, T0 + n)
        for n, (name, value) in enumerate([("in-fcs-errors", 2), ("in-errors", 50)] * 2)
    ]
    assert read(write(tmp_path, "events", events))["ports"]["rx_errors"].to_list() == [50, 50]


def test_names_are_matched_to_the_topology(tmp_path):
    links = "a_device,a_port,b_device,b_port\nleaf-1,e1-1,gpu1 mlx5_0,1\nleaf-1,e1-2,tor,Ethernet0\n"
    write(tmp_path, "links.csv", links)
    spelled = [
        ("clab-my-lab-leaf-1", "ethernet-1/1"),
        ("10.0.0.1", "uplink"),
        ("TOR.example.net", "eth0"),
        ("gpu1", "mlx5_0:1"),
    ]
    write(tmp_path, "events", [octets(1, port=port, source=device) for device, port in spelled])
    result = read(tmp_path, aliases={"devices": {"10.0.0.1": "leaf-1"}, "ports": {"leaf-1:uplink": "e1-2"}})
    assert result.rows("ports", "device", "port") == [
        ("leaf-1", "e1-1"),
        ("leaf-1", "e1-2"),
        ("tor", "eth0"),
        ("gpu1 mlx5_0", "1"),
    ]
    assert "matched to the topology" in result.notes


def test_lldp_leaves_in_separate_messages_and_full_names(tmp_path):
    state = "/lldp/interfaces/interface/neighbors/neighbor/state"
    events = [
        event({f"{state}/{name}": value}, source=device, interface_name=port, neighbor_id="1")
        for device, port, name, value in [
            ("a", "p", "port-id", "q"),
            ("b", "q", "system-name", "a.example.net"),
            ("a", "p", "system-name", "b.example.net"),
            ("b", "q", "port-id", "p"),
        ]
    ]
    assert read(write(tmp_path, "events", events)).ends == [("a", "p", "b", "q"), ("b", "q", "a", "p")]


def test_config_db_settings(tmp_path):
    result = example(tmp_path, "config")
    expected = {"ecn": True, "kmin_bytes": 1000, "pmax": 0.2, "pfc": True, "watchdog": True}
    expected |= {"headroom_bytes": 120000, "buffer_bytes": 50000000, "alpha": 0.125}
    assert expected.items() <= result.one("switch_settings", port="Ethernet0", queue=4).items()
    assert result.one("switch_settings", "watchdog", "ecn", port="Ethernet8", queue=3) == (False, None)
    assert result.rows("devices", "device", "role") == [("tor1", "leaf"), ("agg1", "spine")]


@pytest.mark.parametrize("name", ["config", "results"])
def test_credentials_are_never_kept_even_from_a_damaged_file(tmp_path, name):
    text = EXAMPLES[name][1]
    for damaged in (
        text,
        text[:-20],
        text.replace('"mtu"', '"mtu'),
        text.replace('"size": 8', '"s": 8'),
        text.replace('"40m"', "1"),
    ):
        result = read(write(tmp_path, name, damaged), assume=True)
        assert "hunter2" not in repr([frame.rows() for frame in result.tables.values()]) + repr(result.report)


def test_ptm_leaves_out_comments_and_management(tmp_path):
    result = example(tmp_path, "cabling")
    assert result.ends == [("l1", "swp51", "s1", "swp1"), ("h1", "eth0", "l1", "swp1")]
    assert result.one("devices", "device", "role") == ("s1", "spine")


def test_netbox_import_form_and_default_view(tmp_path):
    header = "side_a_device,side_a_type,side_a_name,side_b_device,side_b_type,side_b_name,length,length_unit\n"
    rows = "a,dcim.interface,p,b,dcim.interface,q,10,ft\na,dcim.interface,r,panel,dcim.frontport,1,,\n"
    result = read(write(tmp_path, "cables.csv", header + rows))
    assert (result.one("links", "length_m"), "patch panels" in result.notes) == (pytest.approx(3.048), True)
    with pytest.raises(InputError, match="All Data"):
        read(write(tmp_path, "cables.csv", "ID,Termination A,Termination B\n1,p,q\n"))


def pfc(frames):
    return ruled("Port Tx|PFC3", f"Ethernet0|{frames}")


def test_snapshots_get_their_device_and_time_or_ask(tmp_path):
    files = [write(tmp_path, f"leaf1/{name}.txt", pfc(n)) for n, name in enumerate(("before", "after"))]
    with pytest.raises(InputError, match=r"before.txt: it does not say which device.*--device"):
        read(*files)
    with pytest.raises(InputError, match=r"which time.*--time"):
        read(*files, device="leaf1")
    with pytest.raises(InputError, match="3 times for 2 paths"):
        read(*files, device=("a", "b", "c"))
    with pytest.raises(InputError, match="'noon' is not a time"):
        read(*files, device="leaf1", time="noon")
    expected, columns = [("leaf1", T0, 0), ("leaf1", T0 + 10 * SECOND, 1)], ("device", "ts_ns", "pfc_tx_frames")
    assert read(*files, device="leaf1", time=("2026-01-01", "1767225610")).rows("queues", *columns) == expected
    assert "two values for one time" in read(*files, **SNAPSHOT).notes
    files[0].rename(files[0].with_name("pfc_20260101_000000.txt"))
    files[1].rename(files[1].with_name("pfc_2026-01-01T00:00:10Z.txt"))
    assert read(tmp_path, path_pattern="{device}/*").rows("queues", *columns) == expected


def test_a_saved_session_names_its_own_devices_and_times(tmp_path):
    session = (
        f"admin@leaf1:~$ date\nThu Jan  1 00:00:00 UTC 2026\nadmin@leaf1:~$ show pfc counters\n{pfc(1)}"
        f"admin@leaf2:~$ date +%s; show pfc counters\n1767225610\n{pfc(2)}admin@leaf2:~$ show lldp table\n"
        f"{EXAMPLES['lldp'][1]}"
    )
    result = read(write(tmp_path, "session", session))
    assert result.rows("queues", "device", "ts_ns", "pfc_tx_frames") == [
        ("leaf1", T0, 1),
        ("leaf2", T0 + 10 * SECOND, 2),
    ]
    assert result.ends == [("leaf2", "Ethernet0", "gpu1", "ens1f0")]
    loop = "".join(f"{1767225600 + n}\nNIC statistics:\n  rx_prio3_pause: {n}\n" for n in range(3))
    rows = read(write(tmp_path, "loop", f"root@gpu1:~# while :; do date +%s; ethtool -S ens1; done\n{loop}"))
    assert rows.rows("queues", "device", "port", "ts_ns", "pfc_rx_frames") == [
        ("gpu1", "ens1", T0 + n * SECOND, n) for n in range(3)
    ]


def test_a_row_cut_inside_a_number_is_not_a_smaller_number(tmp_path):
    result = read(write(tmp_path, "show", ruled("Port Tx|PFC3", "Ethernet0|1", "Ethernet4|123456")[:-3]), **SNAPSHOT)
    assert (result.one("queues", "port"), result["rejects"].height) == ("Ethernet0", 1)


def test_exporters_share_the_rules_of_their_origins(tmp_path):
    page = (
        'node_uname_info{nodename="gpu1"} 1\nnode_time_seconds 1.767225600e+09\n'
        'node_ethtool_transmitted_prio3_pause_duration{device="ens1"} 9007199254740993\n'
        'rdma_roce_pfc_pause_duration_total{device="mlx5_1",port="1",netdev="ens2",direction="rx",priority="3"} 5\n'
        'rdma_np_cnp_sent_total{device="mlx5_1",port="1"} 6\nrdma_port_rcv_errors_total{device="mlx5_1",port="1"} NaN\n'
    )
    result = read(write(tmp_path, "page", page))
    assert result.rows("queues", "device", "ts_ns", "port", "pfc_tx_pause_ns", "pfc_rx_pause_ns") == [
        ("gpu1", T0, "ens1", 9007199254740993000, None),
        ("gpu1", T0, "ens2", None, 5000),
    ]
    assert result.one("ports", "port", "cnp_sent", "rx_errors") == ("ens2", 6, None)


def test_kineto_ranks_are_matched_though_their_clocks_are_apart(tmp_path):
    for rank, offset in enumerate((0, 70_000)):
        write(tmp_path, f"job/{rank}.json", kineto(rank, [(offset + n * n * 30_000, 500) for n in range(1, 5)]))
    rows = read(tmp_path / "job").rows("collectives", "job", "seq", "rank")
    assert sorted(rows) == [("job", seq, rank) for seq in range(4) for rank in range(2)]


def test_kineto_needs_a_rank_and_kernels(tmp_path):
    trace = kineto(0, [(1, 2)], distributedInfo={})
    assert read(write(tmp_path, "rank-5.json", trace)).one("collectives", "rank") == 5
    with pytest.raises(InputError, match="which rank"):
        read(write(tmp_path, "trace.json", trace))
    with pytest.raises(InputError, match="no NCCL kernels"):
        read(write(tmp_path, "trace.json", kineto(0, [])))


def test_an_untimed_collective_that_completed_does_not_look_stuck(tmp_path):
    done = recorder_entry(2, "completed", time_discovered_completed_ns=T0 + 3 * SECOND)
    write(tmp_path, "rank_0", recorder(recorder_entry(1, "completed"), done))
    write(tmp_path, "rank_1", recorder(recorder_entry(1, "completed"), recorder_entry(2, retired=True)))
    rows = read(tmp_path).rows("collectives", "rank", "seq", "duration_ns", "n_ranks", "bytes")
    assert sorted(rows) == [(0, 2, SECOND, 4, 128), (1, 2, None, 4, 128)]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_reads_as_its_json(tmp_path, protocol):
    dump = recorder(recorder_entry(1, "completed", duration_ms=0.25), recorder_entry(2, is_p2p=True, p2p_seq_id=9))
    as_json = read(write(tmp_path, "rank_3.json", json.dumps(dump)))["collectives"]
    assert as_json.select("seq", "duration_ns", "n_ranks").rows() == [(1, 250_000, 4), (9, None, 2)]
    assert read(write(tmp_path, "nccl_trace_rank_3", pickle.dumps(dump, protocol)))["collectives"].equals(as_json)


def test_a_pickle_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="more than plain data"):
        read(write(tmp_path, "rank_0", pickle.dumps(recorder() | {"extra": Trap()}, 2)))
    assert not (tmp_path / "ran").exists()


def test_inspector_ranks_are_those_of_the_job_and_not_the_communicator(tmp_path):
    for rank in range(4):
        own = inspector(rank % 2, 1, op="AllGather", communicator=f"0x{rank // 2}", host=f"gpu{3 - rank}")
        write(tmp_path, f"{rank}.log", [inspector(rank, 1, n_ranks=4, host=f"gpu{3 - rank}"), own])
    rows = read(tmp_path).rows("collectives", "rank", "host", "bytes", communicator="0x1")
    assert sorted(rows) == [(2, "gpu1", 2048), (3, "gpu0", 2048)]


def test_inspector_batches_share_one_header(tmp_path):
    record = inspector(1, 5)
    bare = {"coll_perf": record.pop("coll_perf")}
    result = read(write(tmp_path, "log", [record | {"dump_stats": {"coll_records": 1}}, bare, bare]))
    assert result.one("collectives", "rank", "seq") == (1, 5)
    assert "header line is missing" in result.one("rejects", "reason")


def test_a_rule_must_name_a_real_column():
    with pytest.raises(ValueError, match=r"queues\.tx_bytes"):
        ReaderSettings(paths=[{"path": "/a", "column": "queues.bytes"}])
