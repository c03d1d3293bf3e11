"""Every exporter's names and labels lead to the right cell."""

import json
import re
from itertools import pairwise

import pytest

from fabricscope.cli.inspect_report import inspect_inputs
from fabricscope.ingest.readers import open_inputs
from fabricscope.ingest.readers.metrics.paths import built_in_rules, split_path
from fabricscope.ingest.readers.prometheus.exporters import Exporters
from fabricscope.model.errors import InputError
from fabricscope.model.tables import TABLES
from tests.readers.harness import SECOND, T0, read, write

GNMI_RULES = [rule for rule in built_in_rules() if rule.path.startswith("/")]
EXPORTERS = Exporters(())
MS = T0 // 10**6


def flat(text):
    return re.sub(r"\W", "_", text)


def page(folder, *lines, name="page.prom"):
    return write(folder, name, "".join(line if line.endswith("\n") else f"{line} {MS}\n" for line in lines))


def answer(*series, **more):
    result = [
        {"metric": labels, "values": [[T0 // SECOND + at, str(value)] for at, value in values]}
        for labels, values in series
    ]
    return {"status": "success", "data": {"resultType": "matrix", "result": result}, **more}


@pytest.mark.parametrize("collector", ["gnmic", "gnmic with a prefix and modules", "Telegraf"])
def test_every_gnmi_path_has_its_prometheus_name(collector):
    for rule in GNMI_RULES:
        elements = split_path(rule.path)
        names, labels = [name for name, _ in elements], {"source": "leaf1"}
        for depth, (name, keys) in enumerate(elements):
            for key, holds in keys.items():
                telegraf_key = flat("/".join([*names[: depth + 1], key]) if flat(key) in labels else key)
                labels[telegraf_key if collector == "Telegraf" else flat(f"{name}_{key}")] = holds
        if collector == "Telegraf":
            labels |= {"__name__": flat(f"counters_{names[-1]}"), "path": "/" + "/".join(names[:-1])}
        elif collector == "gnmic":
            labels["__name__"] = flat("_".join(names))
        else:
            labels["__name__"] = flat(f"gnmic_sub1_openconfig-x:{names[0]}/arista-intf:{'/'.join(names[1:])}")
        named = EXPORTERS.name(labels)
        assert named, labels
        assert EXPORTERS.wants(labels["__name__"])
        assert (named.target.rule.column, named.target.rule.scale) == (rule.column, rule.scale), labels
        assert named.tags[named.target.port_tag] == "{port}"
        assert "{queue}" not in rule.path or named.tags[named.target.queue_tag] == "{queue}"


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("interfaces_interface_subinterfaces_subinterface_state_counters_in_octets", {"subinterface_index": "0"}),
        ("qos_interfaces_interface_input_queues_queue_state_dropped_pkts", {"queue_name": "3", "interface_id": "e1"}),
        ("interfaces_interface_state_counters_out_queue_red_drop_bytes", {"out_queue_queue_number": "3"}),
        ("node_memory_MemFree_bytes", {}),
    ],
)
def test_a_name_that_only_ends_like_ours_is_left_alone(name, labels):
    assert not EXPORTERS.name({"__name__": name, "source": "leaf1", "interface_name": "e1", **labels})


SWITCH, HOST, SONIC = 'instance="leaf1:9101"', 'instance="gpu1:9100"', 'source="leaf2:8080"'
# A line of a page, and beneath it the column, key and value that it gives.
_CASES = f"""
ifHCInOctets({SWITCH},ifName="Et1",ifIndex="7") 12
    ports.rx_bytes leaf1 Et1 12
ifOperStatus({SWITCH},ifName="Et1") 1
    ports.up leaf1 Et1 true
ifOperStatus({SWITCH},ifName="Et2") 7
    ports.up leaf1 Et2 false
ifHighSpeed({SWITCH},ifDescr="Et3") 400000
    ports.speed_gbps leaf1 Et3 400
sonic_interface_receive_errs_total({SWITCH},device="Ethernet0",type="error") 5
    ports.rx_errors leaf1 Ethernet0 5
sonic_queue_watermark_bytes_total({SWITCH},device="Ethernet0",queue="3",type="periodic",watermark="shared") 9
    queues.peak_bytes leaf1 Ethernet0 3 9
COUNTERS_Ethernet8_SAI_PORT_STAT_PFC_3_RX_PKTS({SONIC}) 4
    queues.pfc_rx_frames leaf2 Ethernet8 3 4
COUNTERS_Ethernet8_Queues_Ethernet8_4_SAI_QUEUE_STAT_BYTES({SONIC}) 6
    queues.tx_bytes leaf2 Ethernet8 4 6
interfaces_interface_state_oper_status(source="[fd00::1]:6030",interface_name="Et1",oper_status="DOWN") 1
    ports.up fd00::1 Et1 false
ifcounters_in_octets(source="leaf3",host="collector",name="Et1") 2.5e+12
    ports.rx_bytes leaf3 Et1 2500000000000
ethtool_rx_prio3_pause(host="gpu2",interface="ens1",instance="gpu2:9273") 8
    queues.pfc_rx_frames gpu2 ens1 3 8
node_amazonefa_retrans_pkts({HOST},device="rdmap16s0",port="1") 3
    ports.retransmits gpu1 rdmap16s0:1 3
node_infiniband_state_id({HOST},device="mlx5_0",port="1") 1
    ports.up gpu1 mlx5_0:1 false
rdma_port_info({HOST},device="mlx5_1",port="1",netdev="ens2",state="ACTIVE") 1
    ports.up gpu1 ens2 true
DCGM_FI_DEV_GPU_TEMP(Hostname="gpu1",gpu="3",pci_bus_id="00000000:3B:00.0") 61
    gpus.temperature_c gpu1 3 61
DCGM_FI_DEV_GPU_TEMP(Hostname="gpu1",gpu="4",pci_bus_id="00000000:4B:00.0") 62
    gpus.pci_address gpu1 4 {0x4B00}
amd_gpu_clock(hostname="mi1",gpu_id="0",clock_type="system",clock_index="0") 2100
    gpus.clock_mhz mi1 0 2100
acme_paused_us({SWITCH},interface="Et9",priority="3") 7
    queues.pfc_rx_pause_ns leaf1 Et9 3 7000
acme_ports_port_classes_class_paused_us(source="leaf4",port_name="Et1",class_id="3") 2
    queues.pfc_tx_pause_ns leaf4 Et1 3 2000
""".translate(str.maketrans("()", "{}")).splitlines()[1:]
LINES = _CASES[::2]
OWN_RULES = [
    {"path": "acme_paused_us", "column": "queues.pfc_rx_pause_ns", "scale": 1000},
    {
        "path": "/acme/ports/port[name={port}]/classes/class[id={queue}]/paused-us",
        "column": "queues.pfc_tx_pause_ns",
        "scale": 1000,
    },
]


def assert_has_every_line(result):
    for line, (signal, *key, value) in zip(LINES, map(str.split, _CASES[1::2]), strict=True):
        table, column = signal.split(".")
        rows = result.rows(table, *TABLES[table].series_keys, column)
        assert [row[-1] for row in rows if list(map(str, row[:-1])) == key] == [json.loads(value)], line


def test_each_exporter_and_a_rule_of_ones_own(tmp_path):
    assert_has_every_line(read(page(tmp_path, *LINES), paths=OWN_RULES))


def test_an_address_takes_the_name_that_its_host_gives(tmp_path):
    lines = (
        'DCGM_FI_DEV_SM_CLOCK{instance="192.0.2.7:9400",gpu="0"} 1980',
        'node_uname_info{instance="192.0.2.7:9100",nodename="gpu07"} 1',
    )
    assert read(page(tmp_path, *lines)).one("gpus", "device") == "gpu07"
    assert read(page(tmp_path, *lines), aliases={"devices": {"192.0.2.7": "mine"}}).one("gpus", "device") == "mine"


def test_infiniband_exporter_gives_the_cabling_that_a_hosts_own_counters_join(tmp_path):
    uplink = 'uplink="gpu1 mlx5_0",uplink_guid="0xb1",uplink_port="1",uplink_type="CA"'
    result = read(
        page(
            tmp_path,
            'infiniband_switch_port_transmit_data_bytes_total{guid="0xa1",port="10",instance="ufm:9315"} 4000',
            f'infiniband_switch_uplink_info{{guid="0xa1",port="10",switch="ib-leaf1",{uplink}}} 1',
            'node_infiniband_link_downed_total{instance="gpu1.example.net:9100",device="mlx5_0",port="1"} 2',
        )
    )
    assert result.ends == [("ib-leaf1", "10", "gpu1 mlx5_0", "1")]
    assert set(result.rows("ports", "device", "port", "tx_bytes", "link_transitions")) == {
        ("ib-leaf1", "10", 4000, None),
        ("gpu1 mlx5_0", "1", None, 4),
    }
    assert result.one("devices", "node", role="host") == "gpu1"


def test_gnmics_lldp_strings_give_links(tmp_path):
    stem, keys = (
        "lldp_interfaces_interface_neighbors_neighbor_state",
        'source="leaf1:6030",interface_name="Et1",neighbor_id="1"',
    )
    lines = f'{stem}_system_name{{{keys},system_name="spine1"}} 1', f'{stem}_port_id{{{keys},port_id="Et7"}} 1'
    assert read(page(tmp_path, *lines)).ends == [("leaf1", "Et1", "spine1", "Et7")]


def test_losses_are_summed_once_and_only_when_all_are_there(tmp_path):
    def series(name, *values):
        return {"__name__": name, "instance": "gpu1", "device": "mlx5_0", "port": "1"}, values

    saved = answer(
        series("rdma_packet_seq_err_total", (0, 1), (16, 2), (30, 3)),
        series("rdma_out_of_sequence_total", (0, 10), (30, 30)),
        series("node_infiniband_packet_sequence_errors_total", (0, 1), (16, 2), (30, 3)),
    )
    assert read(write(tmp_path, "saved.json", saved))["ports"]["retransmits"].to_list() == [11, None, 33]


def octets(values, **labels):
    return {"__name__": "ifHCInOctets", "instance": "leaf1", "ifName": "Et1", **labels}, values


def seconds(result):
    return [(ts_ns - T0) // SECOND for ts_ns in result["ports"]["ts_ns"]]


@pytest.mark.parametrize("offset", [0, 1, 7, 14])
def test_replicas_count_once_and_fill_each_others_gaps(tmp_path, offset):
    first = [(at, at) for at in range(0, 300, 15) if not 100 < at < 200]
    second = [(at, at) for at in range(offset, 300, 15)]
    times = seconds(read(write(tmp_path, "ha.json", answer(octets(first, replica="a"), octets(second, replica="b")))))
    gaps = [after - before for before, after in pairwise(times)]
    assert 13 < min(gaps) <= max(gaps) < 30
    assert len(times) >= 19


def test_a_series_whose_label_changes_loses_no_sample(tmp_path):
    saved = answer(octets([(0, 1), (15, 2), (31, 3)], ifAlias="a"), octets([(46, 4), (61, 5)], ifAlias="b"))
    assert seconds(read(write(tmp_path, "renamed.json", saved))) == [0, 15, 31, 46, 61]


def test_the_repeats_of_query_range_are_no_standstill(tmp_path):
    stepped = [(at, at // 15 * 1000) for at in range(0, 50, 5)]
    result = read(write(tmp_path, "range.json", answer(octets(stepped))))
    assert (seconds(result), "query_range" in result.notes) == ([0, 15, 30, 45], True)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (answer(octets([(0, 1)]), warnings=["store gateway 2 is down"]), "partial: store gateway 2"),
        ({"status": "error", "errorType": "execution", "error": "too many samples"}, "too many samples"),
        (answer(({"instance": "leaf1"}, [(0, 1)])), r"rate\(\)"),
    ],
)
def test_a_saved_answer_that_is_no_use_says_why(tmp_path, saved, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, "saved.json", json.dumps(saved)))


def test_inspect_says_why_an_input_was_refused_and_what_to_switch_on(tmp_path):
    write(tmp_path, "jobs.txt", "JobID|State\n7|RUNNING\n")
    page(tmp_path, *(line for line in LINES if line.startswith(("node_infiniband", "DCGM"))))
    report = inspect_inputs(open_inputs([tmp_path], assume=True))
    assert next(iter(report)) == "refused"
    assert "does not list the jobs' nodes; run sacct" in report["refused"][0]["reason"]
    (step,) = [each for each in report["enable"] if "pause_source" in each["detectors"]]
    assert (step["program"], step["step"]) == ("node_exporter", "start it with --collector.ethtool")
    assert "add DCGM_FI_DEV_ECC_DBE_VOL_TOTAL to the file of --collectors" in [
        each["step"] for each in report["enable"] if each["detectors"] == ["gpu_fault"]
    ]
